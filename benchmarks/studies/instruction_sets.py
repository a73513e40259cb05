"""One case of each family on each set. The ratio is the widest's time over the formula's."""

import npujax
from benchmarks.case import Run
from benchmarks.cases import CASES
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns
from npujax._cpu import native
from npujax._dispatch import switch


def study(scale: float, rounds: int) -> Rows:
    if not switch.current().instruction_set:
        return []
    rows = []
    for name in (
        "bert_apply_adam/bfloat16",
        "embedding_renorm/bfloat16",
        "mhc_post+backward/bfloat16",
        "mhc_pre/bfloat16",
        "mhc_sinkhorn+backward/float32",
    ):
        case, supported = CASES[name](scale), native.instruction_sets()
        with npujax.kernels(False):
            runs: dict[str, Run] = {"formula": case.ours()}
        for instruction_set in supported:
            with npujax.kernels(instruction_set):
                runs[instruction_set] = case.ours()
        check_agreement(runs, 2e-2)
        seconds = take_turns(runs, rounds)
        ratio = median_ratio(seconds[supported[-1]], seconds["formula"])
        rows.append(study_row(f"instruction_sets/{name}", seconds, ratio))
    return rows
