"""Compiles every operator for an H100, with no card, and checks its route, kernels and temporaries.

Most operators are bound by memory, so the passes over their large arrays predict their time. cuDNN
needs a card to compile, and `test_h100.py` checks its lowered calls. Run with `-s` for the figures.
"""

import math
import re
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax._core.calls import Size
from npujax._ops import example_calls
from tests.case import CALLS
from tests.gpu import h100
from tests.helpers import both_ways

TOKENS, D = 8192, 7168
HEADS = {"heads": 32, "key_heads": 8, "head_width": 128, "value_width": 128}
USUAL = Size("usual", jnp.bfloat16, tokens=TOKENS, width=D, outputs=D, **HEADS)
PLAIN, TOKAMAX, MOSAIC = ("formula for accelerators",), ("tokamax",), ("the Mosaic kernel",)


@dataclass
class Budget:
    call: str  # A row of the table of calls.
    kernels: int  # The most that may touch an array of `TOKENS * D` values.
    mebibytes: int  # The most temporaries. Such an array is 112 in bfloat16.
    gradients: int | None = None  # Of so many of its floats, from the first. None means all.
    forms: tuple = ("formula",)  # Those that `npujax.explain` must name, and no other.
    is_backward_only: bool = False  # For a result like its first array, whose gradient is given.
    loops: int = 0
    donated: int = 0
    size: dict = field(default_factory=dict)  # What differs from `USUAL`.
    without: tuple = ()  # Optional arguments of the row.

    def __str__(self):
        passes = "forward" if self.gradients == 0 else "both ways"
        passes = "backward" if self.is_backward_only else passes
        return f"{self.call}, {passes}" + ", Mosaic" * (self.forms == MOSAIC)


def adam(name):
    return Budget(name, 1, 0, gradients=0, donated=3, size={"width": 4 * D})


def streams(name, kernels, mebibytes, forms, gradients=None):
    """A float32 copy of the streams is 896 MiB."""
    return Budget(name, kernels, mebibytes, gradients, forms, without=("gamma",))


BUDGETS = [
    adam("apply_adam"),
    adam("apply_adam_w"),
    adam("bert_apply_adam"),
    Budget(
        "embedding_renorm, many",
        4,
        64,
        gradients=0,
        forms=PLAIN,
        donated=1,
        size={"tokens": 250_000, "width": 768, "outputs": 16384},
    ),
    Budget("linear", 2, 260, gradients=0),
    streams("mhc_post", 1, 0, PLAIN, gradients=0),
    Budget("mhc_post", 3, 4, forms=PLAIN, is_backward_only=True),
    streams("mhc_pre", 3, 64, PLAIN, gradients=0),
    # The product that goes into `dx` is written out in float32.
    streams("mhc_pre", 7, 1130, PLAIN),
    streams("mhc_head", 3, 64, PLAIN, gradients=0),
    streams("mhc_post", 2, 0, MOSAIC),
    streams("mhc_pre", 2, 16, MOSAIC, gradients=0),
    streams("mhc_pre", 5, 16, MOSAIC),
    streams("mhc_head", 5, 16, MOSAIC),
    Budget("mhc_sinkhorn", 0, 16, forms=PLAIN, size={"dtype": np.float32}, without=("num_iters",)),
    Budget("rms_norm", 3, 4),
    Budget("add_rms_norm", 4, 4, size={"width": D // 2}),
    Budget("swiglu", 2, 32),
    Budget("geglu", 2, 32),
    Budget("clipped_swiglu", 2, 4),
    Budget("fast_gelu", 1, 0),
    Budget("rotary_mul", 2, 4, gradients=1, size={"heads": D // 128, "head_width": 64}),
    Budget("rotary_embedding", 2, 4, gradients=1, size={"heads": D // 128}),
    # One array of all the logits would be 4096 MiB.
    Budget("attention, causal", 0, 1500, forms=PLAIN, loops=8, size={"dtype": np.float32}),
    Budget("packed_attention, causal", 6, 400, forms=TOKAMAX, size={"tokens": 16384, "groups": 12}),
    Budget("scaled_masked_softmax, causal", 3, 4, size={"tokens": 1024, "heads": D // 128}),
    Budget(
        "grouped_matmul, rows left",
        9,
        460,
        forms=TOKAMAX,
        size={"tokens": 65536, "width": 2048, "outputs": 1536, "groups": 64},
    ),
    Budget("delta rule, from a state", 0, 210, loops=3, size={"tokens": 2048, "key_heads": 32}),
    Budget("convolution, from a state", 5, 470),
    Budget("moe_gate", 0, 16, size={"groups": 64}),
    Budget("moe_permute", 4, 4, size={"groups": 16}),
    # Its loop takes no step unless a row is read twice.
    Budget(
        "moe_unpermute", 5, 32, forms=("formula", *PLAIN), loops=1, size={"outputs": 2 * TOKENS}
    ),
    Budget("cross_entropy", 4, 4, without=("weight", "label_smoothing")),
    # All the logits would be 1187 MiB.
    Budget(
        "linear_cross_entropy",
        5,
        286,
        loops=2,
        size={"tokens": 4096, "width": 151_936, "outputs": 1024},
        without=("label_smoothing", "logits_soft_cap"),
    ),
    Budget("write_pages", 1, 0, gradients=0, donated=1, size={"heads": 8}),
    Budget("read_pages", 1, 0, gradients=0, size={"heads": 8}),
    Budget("paged_attention, long", 1, 8, loops=1, gradients=0, size={"heads": 16, "key_heads": 4}),
    Budget("merge_attention", 2, 4),
    Budget("quantize", 3, 230, gradients=0),
    Budget("quantized_matmul", 2, 230, gradients=0),
    Budget("top_k_top_p", 14, 850, loops=2, gradients=0, size={"tokens": 512, "width": 151_935}),
    Budget("index_top_k", 0, 8, gradients=0),
    Budget(
        "sparse_attention",
        0,
        400,
        forms=TOKAMAX,
        size={"tokens": 1024},
        without=("return_residual",),
    ),
]


def test_every_operator_has_a_budget():
    operators = {call.f for call in CALLS.values() if not call.variant}
    assert {CALLS[budget.call].f for budget in BUDGETS} == operators


@cache
def table_at(size):
    return example_calls(size)


def call_of(budget, size):
    """Its options that are arrays become arguments, as they would be in a user's program."""
    call = table_at(size)[budget.call]

    def kept(named):
        return {name: value for name, value in named.items() if name not in budget.without}

    arrays = {name: a for name, a in call.options.items() if isinstance(a, np.ndarray)}
    options = {name: value for name, value in kept(call.options).items() if name not in arrays}
    per_token = call.per_token | {name: lambda _, a=a: a for name, a in arrays.items()}
    return replace(
        call,
        shapes=kept(call.shapes),
        numbers=kept(call.numbers),
        options=options,
        per_token=per_token,
    )


def large_kernels(hlo):
    """The entry computation's kernels that read or write an array of `TOKENS * D` values."""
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


@pytest.mark.slow
@h100.NEEDS_COMPILER
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("budget", BUDGETS, ids=str)
def test_a_build_keeps_to_its_budget(budget):
    size = USUAL._replace(**budget.size)
    call = call_of(budget, size)
    types = [*call.float_types(size), *map(jax.typeof, call.integers(size))]

    def backward(grad, *arrays):
        return both_ways(call)(*arrays, grad=grad)[1:]

    f = call.__call__ if budget.gradients == 0 else both_ways(call, budget.gradients)
    if budget.is_backward_only:
        f, types = backward, [types[0], *types]
    jitted = jax.jit(f, donate_argnums=range(budget.donated))
    with npujax.kernels("mosaic") if budget.forms == MOSAIC else nullcontext():
        lowered, decisions = h100.lower(jitted, *(h100.on_card(a.shape, a.dtype) for a in types))
    compiled = h100.build(lowered)

    forms = tuple(dict.fromkeys(decision.form for decision in decisions))
    kernels, loops = large_kernels(compiled.as_text()), compiled.as_text().count(" while(")
    mebibytes = compiled.memory_analysis().temp_size_in_bytes >> 20
    print(f"{budget}: {kernels} kernels, {mebibytes} MiB, {loops} loops, by {forms}")
    assert forms == budget.forms
    assert kernels <= budget.kernels and mebibytes <= budget.mebibytes and loops <= budget.loops
