"""Tiny arrays outside `jit`, beside the same call under `jax.jit`, which checks nothing."""

from functools import partial

import jax

from benchmarks.case import Run, count
from benchmarks.measure import Rows, median_ratio, study_row, take_turns
from npujax._core.calls import TINY
from npujax._ops import example_calls


def study(scale: float, rounds: int) -> Rows:
    rows = []
    for name, call in example_calls(TINY).items():
        if call.variant:
            continue
        arrays = call.arrays(TINY)
        named = dict(zip([*call.shapes, *call.per_token], arrays, strict=True)) | {**call.numbers}
        f = partial(call.f, **call.options)
        runs: dict[str, Run] = {"npujax": partial(f, **named), "jit": partial(jax.jit(f), **named)}
        seconds = take_turns(runs, 2 * rounds, calls=count(scale, 200, 200))
        rows.append(study_row(f"small_calls/{name}", seconds, median_ratio(*seconds.values())))
    return rows
