"""Times npujax beside plain JAX, PyTorch and a copy. Prints a table, writes JSON and a chart."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks import report
from benchmarks.cases import CASES
from benchmarks.measure import ALLOCATOR, apart, describe_machine, measure, measure_alone
from benchmarks.studies import STUDIES, run_study

FORMAT = 1
# A growth run makes no larger inputs. It needs about four times as much memory.
MOST_INPUT_BYTES = 4e9


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="run only cases whose names hold one of these")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every case's size")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender")
    parser.add_argument("--growth", action="store_true", help="time npujax alone at three sizes")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"), help="file to write")
    args = parser.parse_args()
    names = [*CASES] if args.growth else [*CASES, *STUDIES]
    for part in args.cases:
        if not any(part in name for name in names):
            parser.error(f"no case matches {part!r}; the cases are {', '.join(names)}")
    args.cases = [name for name in names if any(part in name for part in args.cases or [""])]
    if not (0 < args.scale < float("inf") and args.rounds > 0):
        parser.error("--scale and --rounds must be positive")
    if args.json.is_dir() or args.json.suffix == ".png":
        parser.error(f"--json must name a file for the JSON, got {args.json}")
    args.json.parent.mkdir(parents=True, exist_ok=True)
    return args


def main() -> None:
    args = parse()
    os.environ.update(
        ALLOCATOR, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )  # Room for PyTorch on a GPU.
    results: dict[str, Any] = {"format": FORMAT, "machine": apart(describe_machine)}
    results |= {"cases": [], "studies": [], "growth": []}
    print(results["machine"])
    if args.cases[0] in CASES:
        print(report.GROWTH_HEADER if args.growth else report.CASE_HEADER, flush=True)

    def record(kind: str, line: Callable[[Any], str], result: dict[str, Any]) -> None:
        results[kind].append(result)
        tqdm.write(line(result))
        args.json.write_text(json.dumps(results, indent=2) + "\n")

    for name in (bar := tqdm(args.cases, unit="case", leave=False)):
        bar.set_description(name)
        if name in STUDIES:
            for row in apart(run_study, name, args.scale, args.rounds):
                record("studies", report.study_line, row)
        elif args.growth:
            for factor in (0.1, 1, 10):
                if factor > 1:
                    fits = MOST_INPUT_BYTES // results["growth"][-1]["input_bytes"]
                    factor = max(1, min(factor, fits))
                result = apart(measure_alone, name, factor * args.scale, args.rounds)
                record("growth", report.growth_line, result)
        else:
            record("cases", report.case_line, apart(measure, name, args.scale, args.rounds))
    print(f"Wrote {args.json}")
    if results["cases"]:
        report.chart(results).savefig(args.json.with_suffix(".png"), dpi=110)
        print(f"Wrote {args.json.with_suffix('.png')}")


if __name__ == "__main__":
    main()
