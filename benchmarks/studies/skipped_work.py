"""Both passes where little is to be computed, over the same arrays where all is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import npujax
from benchmarks.case import Jitted, Run, count, normal
from benchmarks.measure import Rows, median_ratio, study_row, take_turns


def study(scale: float, rounds: int) -> Rows:
    tokens = 64 * count(scale, 64, 256)
    heads = [normal((tokens, 4, 64), "float32") for _ in range(3)]
    lhs = normal((2 * tokens, 256), "float32")

    def both_ways(f: Callable[..., jax.Array], *arrays: jax.Array) -> Run:
        return Jitted(jax.value_and_grad(lambda arrays: f(*arrays).sum()), arrays)

    def attention(**options: Any) -> Run:
        return both_ways(partial(npujax.attention, **options), *heads)

    def packed(sequences: int) -> Run:
        lengths = [tokens // sequences] * sequences
        return both_ways(partial(npujax.packed_attention, query_lengths=lengths), *heads)

    def grouped(groups: int) -> Run:
        f = partial(npujax.grouped_matmul, group_sizes=[len(lhs) // groups] * groups)
        return both_ways(f, lhs, normal((groups, 256, 256), "float32"))

    pairs = {
        "causal": (attention(is_causal=True), attention()),
        "window_of_a_sixteenth": (attention(local_window_size=(tokens // 16, 0)), attention()),
        "16_packed_sequences": (packed(16), packed(1)),
        "64_groups": (grouped(64), grouped(1)),
    }
    rows = []
    for name, (part, whole) in pairs.items():
        seconds = take_turns({"part": part, "whole": whole}, rounds)
        rows.append(study_row(f"skipped_work/{name}", seconds, median_ratio(*seconds.values())))
    return rows
