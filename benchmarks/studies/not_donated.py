"""The updates with their state kept. The ratio is npujax's time over plain JAX's."""

from benchmarks.cases import CASES
from benchmarks.measure import Rows, median_ratio, study_row, take_turns


def study(scale: float, rounds: int) -> Rows:
    rows = []
    for name in CASES:
        if name.startswith(("bert_apply_adam", "embedding_renorm")):
            case = CASES[name](scale)
            runs = {"npujax": case.ours().not_donating(), "jax": case.plain().not_donating()}
            seconds = take_turns(runs, rounds)
            rows.append(study_row(f"not_donated/{name}", seconds, median_ratio(*seconds.values())))
    return rows
