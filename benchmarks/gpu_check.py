"""Compiles every operator for an H100, with no card, and checks its kernels and temporaries.

The operators are bound by memory, so the passes over their large arrays predict their time.
"""

import math
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

import npujax

TOKENS, N, D = 8192, 4, 7168
STREAMS, HIDDEN = ((TOKENS, N, D), "bfloat16"), ((TOKENS, D), "bfloat16")
MATRICES = (TOKENS, N, N), "float32"
POST = [STREAMS, MATRICES, HIDDEN, ((TOKENS, N), "float32")]
PRE = [STREAMS, ((24, N * D), "float32"), ((3,), "float32"), ((24,), "float32")]
HEAD = [STREAMS, ((N, N * D), "float32"), ((1,), "float32"), ((N,), "float32")]
GAMMA, LABELS = ((D,), "bfloat16"), ((TOKENS,), "int32")
HEADS, TABLE = ((TOKENS, D // 128, 128), "bfloat16"), ((TOKENS, 1, 128), "float32")
SCORES = (D // 128, 1024, 1024), "bfloat16"
EXPERTS, SIZES = ((16, D, 1024), "bfloat16"), ((16,), "int32")
COPIES = (2 * TOKENS, D), "bfloat16"
PROBS, PICKS = ((TOKENS, 2), "float32"), ((TOKENS, 2), "int32")
POWERS: dict[str, Any] = {"lr": 0.1, "beta1_power": 0.5, "beta2_power": 0.5}


class Check(NamedTuple):
    f: Callable[..., Any]
    arrays: list[tuple[tuple[int, ...], str]]
    kernels: int  # The most that may touch an array as large as `HIDDEN`.
    mebibytes: int  # The most temporaries. A float32 copy of the streams is 896.
    donated: int = 0
    loops: int = 0


def backward(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda grad, *arrays: jax.vjp(f, *arrays)[1](grad)


def both_ways(f: Callable[..., Any], gradients: int | None = None) -> Callable[..., Any]:
    """The results, and the gradients of that many of the arguments, from the first, or of all."""

    def results_and_gradients(*arrays: jax.Array) -> Any:
        moving = arrays[:gradients]
        results, pull = jax.vjp(lambda *moving: f(*moving, *arrays[len(moving) :]), *moving)
        return results, pull(results)

    return results_and_gradients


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
    ),
    "linear": Check(npujax.linear, [HIDDEN, ((D, D), "bfloat16"), ((D,), "bfloat16")], 2, 260),
    "mhc_post": Check(npujax.mhc_post, POST, 1, 0),
    "mhc_post, backward": Check(backward(npujax.mhc_post), [STREAMS, *POST], 3, 4),
    "mhc_pre": Check(npujax.mhc_pre, PRE, 3, 64),
    # The product that goes into `dx` is written out in float32.
    "mhc_pre, both ways": Check(both_ways(npujax.mhc_pre), PRE, 7, 1130),
    "mhc_head": Check(npujax.mhc_head, HEAD, 3, 64),
    "mhc_sinkhorn, backward": Check(backward(npujax.mhc_sinkhorn), [MATRICES] * 2, 0, 16, loops=2),
    "rms_norm, both ways": Check(both_ways(npujax.rms_norm), [HIDDEN, GAMMA], 3, 4),
    "add_rms_norm, both ways": Check(both_ways(npujax.add_rms_norm), [HIDDEN, HIDDEN, GAMMA], 4, 4),
    "swiglu, both ways": Check(both_ways(npujax.swiglu), [HIDDEN], 2, 32),
    "geglu, both ways": Check(both_ways(npujax.geglu), [HIDDEN], 2, 32),
    "fast_gelu, both ways": Check(both_ways(npujax.fast_gelu), [HIDDEN], 1, 0),
    "rotary_mul, both ways": Check(both_ways(npujax.rotary_mul, 1), [HEADS, TABLE, TABLE], 2, 4),
    # One float32 array of all the logits would be 14336 MiB.
    "attention, both ways": Check(
        both_ways(causal(npujax.attention)), [HEADS] * 3, 11, 3300, loops=2
    ),
    "packed_attention, both ways": Check(
        both_ways(causal(npujax.packed_attention), 3), [*[HEADS] * 3, SIZES], 11, 3300, loops=2
    ),
    "softmax, both ways": Check(both_ways(causal(npujax.scaled_masked_softmax)), [SCORES], 3, 4),
    "grouped_matmul, both ways": Check(
        both_ways(npujax.grouped_matmul, 2), [HIDDEN, EXPERTS, SIZES], 9, 1400
    ),
    "moe_permute, both ways": Check(both_ways(permuted, 1), [HIDDEN, PICKS], 4, 4),
    "moe_unpermute, both ways": Check(both_ways(unpermuted, 2), [COPIES, PROBS, PICKS], 5, 460),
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


def main() -> None:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    card = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x1")
    on_card = jax.sharding.SingleDeviceSharding(card.devices[0])
    print(f"{'found / allowed':30}{'kernels':>10}{'MiB':>14}{'loops':>10}")
    failed = []
    for name, check in CHECKS.items():
        arrays = [jax.ShapeDtypeStruct(*array, sharding=on_card) for array in check.arrays]
        lowered: Any = jax.jit(check.f, donate_argnums=range(check.donated)).lower(*arrays)
        compiled = lowered.compile({"xla_gpu_autotune_level": 0})
        hlo, temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
        pairs = [
            (large_kernels(hlo), check.kernels),
            (temporaries >> 20, check.mebibytes),
            (hlo.count(" while("), check.loops),
        ]
        print("{:30}{:>10}{:>14}{:>10}".format(name, *(f"{a} / {b}" for a, b in pairs)), flush=True)
        if any(found > allowed for found, allowed in pairs):
            failed.append(name)
    if failed:
        sys.exit(f"over the limit: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
