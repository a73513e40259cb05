"""Compiles every operator for an H100, with no card, and checks its route, kernels and temporaries.

Most operators are bound by memory, so the passes over their large arrays predict their time. cuDNN
needs a card to compile, and `tests/gpu/test_h100.py` checks its lowered calls.
"""

import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax

import npujax
from benchmarks import h100
from benchmarks.h100 import both_ways

TOKENS, N, D = 8192, 4, 7168
STREAMS, HIDDEN = ((TOKENS, N, D), "bfloat16"), ((TOKENS, D), "bfloat16")
MATRICES = (TOKENS, N, N), "float32"
POST = [STREAMS, MATRICES, HIDDEN, ((TOKENS, N), "float32")]
PRE = [STREAMS, ((24, N * D), "float32"), ((3,), "float32"), ((24,), "float32")]
HEAD = [STREAMS, ((N, N * D), "float32"), ((1,), "float32"), ((N,), "float32")]
GAMMA, LABELS = ((D,), "bfloat16"), ((TOKENS,), "int32")
HEADS, TABLE = ((TOKENS, D // 128, 128), "bfloat16"), ((TOKENS, 1, 128), "float32")
SCORES = (D // 128, 1024, 1024), "bfloat16"
COPIES = (2 * TOKENS, D), "bfloat16"
PROBS, PICKS = ((TOKENS, 2), "float32"), ((TOKENS, 2), "int32")
PACKED = [*(((16384, heads, 128), "bfloat16") for heads in (32, 8, 8)), ((12,), "int32")]
DENSE = [((2, 4096, heads, 128), "float32") for heads in (32, 8, 8)]
GROUPS = [((65536, 2048), "bfloat16"), ((64, 2048, 1536), "bfloat16"), ((64,), "int32")]
PLAIN, TOKAMAX, MOSAIC = ("formula for accelerators",), ("tokamax",), ("the Mosaic kernel",)
POWERS: dict[str, Any] = {"lr": 0.1, "beta1_power": 0.5, "beta2_power": 0.5}


COLUMNS = "{:32}{:>10}{:>14}{:>8}  {}"


class Check(NamedTuple):
    f: Callable[..., Any]
    arrays: Sequence[tuple[tuple[int, ...], str]]
    kernels: int  # The most that may touch an array as large as `HIDDEN`.
    mebibytes: int  # The most temporaries. A float32 copy of the streams is 896.
    donated: int = 0
    loops: int = 0
    forms: tuple[str, ...] = ("formula",)  # Those that `npujax.explain` must name, and no other.


def backward(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda grad, *arrays: jax.vjp(f, *arrays)[1](grad)


def causal(f: Callable[..., Any]) -> Callable[..., Any]:
    return partial(f, is_causal=True)


def permuted(tokens: jax.Array, expert_ids: jax.Array) -> jax.Array:
    return npujax.moe_permute(tokens, expert_ids, 16)[0]


def unpermuted(copies: jax.Array, probs: jax.Array, positions: jax.Array) -> jax.Array:
    return npujax.moe_unpermute(copies, positions, probs)


CHECKS = {
    "apply_adam": Check(partial(npujax.apply_adam, **POWERS), [STREAMS] * 4, 1, 0, donated=3),
    "apply_adam_w": Check(partial(npujax.apply_adam_w, **POWERS), [STREAMS] * 4, 1, 0, donated=3),
    "bert_apply_adam": Check(partial(npujax.bert_apply_adam, lr=0.1), [STREAMS] * 4, 1, 0, 3),
    "embedding_renorm": Check(
        partial(npujax.embedding_renorm, max_norm=1),
        [((250_000, 768), "bfloat16"), ((16384,), "int32")],
        kernels=4,
        mebibytes=64,
        donated=1,
        forms=PLAIN,
    ),
    "linear": Check(npujax.linear, [HIDDEN, ((D, D), "bfloat16"), ((D,), "bfloat16")], 2, 260),
    "mhc_post": Check(npujax.mhc_post, POST, 1, 0, forms=PLAIN),
    "mhc_post, backward": Check(backward(npujax.mhc_post), [STREAMS, *POST], 3, 4, forms=PLAIN),
    "mhc_pre": Check(npujax.mhc_pre, PRE, 3, 64, forms=PLAIN),
    # The product that goes into `dx` is written out in float32.
    "mhc_pre, both ways": Check(both_ways(npujax.mhc_pre), PRE, 7, 1130, forms=PLAIN),
    "mhc_head": Check(npujax.mhc_head, HEAD, 3, 64, forms=PLAIN),
    "mhc_post, both ways, Mosaic": Check(both_ways(npujax.mhc_post), POST, 2, 0, forms=MOSAIC),
    "mhc_pre, Mosaic": Check(npujax.mhc_pre, PRE, 2, 16, forms=MOSAIC),
    "mhc_pre, both ways, Mosaic": Check(both_ways(npujax.mhc_pre), PRE, 5, 16, forms=MOSAIC),
    "mhc_head, both ways, Mosaic": Check(both_ways(npujax.mhc_head), HEAD, 5, 16, forms=MOSAIC),
    "mhc_sinkhorn, both ways": Check(
        both_ways(npujax.mhc_sinkhorn), [MATRICES], 0, 16, forms=PLAIN
    ),
    "rms_norm, both ways": Check(both_ways(npujax.rms_norm), [HIDDEN, GAMMA], 3, 4),
    "add_rms_norm, both ways": Check(both_ways(npujax.add_rms_norm), [HIDDEN, HIDDEN, GAMMA], 4, 4),
    "swiglu, both ways": Check(both_ways(npujax.swiglu), [HIDDEN], 2, 32),
    "geglu, both ways": Check(both_ways(npujax.geglu), [HIDDEN], 2, 32),
    "fast_gelu, both ways": Check(both_ways(npujax.fast_gelu), [HIDDEN], 1, 0),
    "rotary_mul, both ways": Check(both_ways(npujax.rotary_mul, 1), [HEADS, TABLE, TABLE], 2, 4),
    # One array of all the logits would be 4096 MiB.
    "attention, both ways, float32": Check(
        both_ways(causal(npujax.attention)), DENSE, 0, 1500, loops=8, forms=PLAIN
    ),
    "packed_attention, both ways": Check(
        both_ways(causal(npujax.packed_attention), 3), PACKED, 6, 400, forms=TOKAMAX
    ),
    "softmax, both ways": Check(both_ways(causal(npujax.scaled_masked_softmax)), [SCORES], 3, 4),
    "grouped_matmul, both ways": Check(
        both_ways(npujax.grouped_matmul, 2), GROUPS, 9, 460, forms=TOKAMAX
    ),
    "moe_permute, both ways": Check(both_ways(permuted, 1), [HIDDEN, PICKS], 4, 4),
    # Its loop takes no step unless a row is read twice.
    "moe_unpermute, both ways": Check(
        both_ways(unpermuted, 2), [COPIES, PROBS, PICKS], 5, 32, loops=1, forms=("formula", *PLAIN)
    ),
    "cross_entropy, both ways": Check(both_ways(npujax.cross_entropy, 1), [HIDDEN, LABELS], 4, 4),
}


def large_kernels(hlo: str) -> int:
    """The entry computation's kernels that read or write an array as large as `HIDDEN`."""
    large, kernels = set(), 0
    for line in hlo.partition("\nENTRY")[2].splitlines():
        if found := re.search(r"(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", line):
            name, types, kind, operands = found.groups()
            shapes = re.findall(r"\[([\d,]+)\]", types)
            if any(math.prod(map(int, shape.split(","))) >= TOKENS * D for shape in shapes):
                large.add(name)
            touches = large.intersection([name, *re.findall(r"%[\w.-]+", operands)])
            free = kind in ("parameter", "bitcast", "tuple", "get-tuple-element")
            kernels += bool(touches) and not free
    return kernels


def passes(name: str, check: Check) -> bool:
    arrays = [h100.on_card(*array) for array in check.arrays]
    with npujax.kernels("mosaic") if check.forms == MOSAIC else nullcontext():
        lowered, decisions = h100.lower(
            jax.jit(check.f, donate_argnums=range(check.donated)), *arrays
        )
    compiled = h100.build(lowered)
    hlo, temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
    forms = tuple(dict.fromkeys(decision.form for decision in decisions))
    pairs = [
        (large_kernels(hlo), check.kernels),
        (temporaries >> 20, check.mebibytes),
        (hlo.count(" while("), check.loops),
    ]
    figures = (f"{found} / {allowed}" for found, allowed in pairs)
    print(COLUMNS.format(name, *figures, ", ".join(forms)), flush=True)
    return forms == check.forms and all(found <= allowed for found, allowed in pairs)


def main() -> None:
    print(COLUMNS.format("found / allowed", "kernels", "MiB", "loops", "route"))
    if failed := [name for name, check in CHECKS.items() if not passes(name, check)]:
        sys.exit(f"over the limit, or by another route: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
