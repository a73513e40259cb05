"""`compat` on NumPy's memory, which the stand-in uses too, over the jitted and donated call."""

import itertools
from functools import partial

import numpy as np

from benchmarks.case import Run, count, normal
from benchmarks.cases import CASES
from benchmarks.measure import Rows, median_ratio, study_row, take_turns
from npujax import compat


def study(scale: float, rounds: int) -> Rows:
    def adam(dtype: str) -> Run:
        var, m, grad = (np.array(normal((count(scale, 2**25, 2**25),), dtype)) for _ in range(3))
        step = partial(compat.npu_bert_apply_adam, 0.1, 0.9, 0.999, 1e-4, grad, -1, 0, 0.01)
        return partial(step, out=(var, m, 1 + m * m))

    def renorm(dtype: str) -> Run:
        table = np.array(normal((count(scale, 250_000, 250_000), 768), dtype))
        ids = np.random.default_rng(0).integers(len(table), size=count(scale, 16384, 16384))
        limits = (20 * 0.98**call for call in itertools.count())
        return lambda: compat.embedding_renorm_(table, ids, next(limits), 2)

    rows = []
    for operator, on_numpy in {"bert_apply_adam": adam, "embedding_renorm": renorm}.items():
        for dtype in ("float32", "bfloat16"):
            name = f"{operator}/{dtype}"
            seconds = take_turns(
                {"numpy": on_numpy(dtype), "jit": CASES[name](scale).ours()}, rounds
            )
            rows.append(study_row(f"numpy_out/{name}", seconds, median_ratio(*seconds.values())))
    return rows
