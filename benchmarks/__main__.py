"""Times npujax beside plain JAX, PyTorch and a copy, prints a table and writes JSON."""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES
from benchmarks.measure import describe_machine, measure

FORMAT = 1

# Without the first three, page faults on fresh outputs take most of everyone's time on the CPU.
# The last leaves PyTorch room on a GPU.
ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

HEADER = (
    f"{'':34}{'time in ms':^38}{'speed-up over':^20}\n"
    f"{'case':34}{'npujax':>9}{'JAX':>9}{'PyTorch':>9}{'copy':>9}{'JAX':>9}{'PyTorch':>9}"
    f"{'temporaries':>14}"
)


def row(result: dict[str, Any]) -> str:
    times = "".join(f"{seconds * 1e3:9.3f}" for seconds in result["seconds"].values())
    speedups = "".join(f"{result['speedup'][peer]:9.2f}" for peer in ("jax", "pytorch"))
    share = result["temporary_bytes"] / result["input_bytes"]
    return f"{result['name']:34}{times}{speedups}{share:14.1%}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="run only cases whose names hold one of these")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every case's size")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each contender")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"), help="file to write")
    args = parser.parse_args()
    for part in args.cases:
        if not any(part in name for name in CASES):
            parser.error(f"no case matches {part!r}; the cases are {', '.join(CASES)}")
    if not (args.scale > 0 and args.rounds > 0):
        parser.error("--scale and --rounds must be positive")
    if args.json.is_dir():
        parser.error(f"--json must name a file, and {args.json} is a folder")
    args.json.parent.mkdir(parents=True, exist_ok=True)

    os.environ.update(ENVIRONMENT)
    print(HEADER, flush=True)
    results = []
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in CASES:
            if not args.cases or any(part in name for part in args.cases):
                results.append(pool.submit(measure, name, args.scale, args.rounds).result())
                print(row(results[-1]), flush=True)
    report = {"format": FORMAT, "machine": describe_machine(), "cases": results}
    args.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{report['machine']}\nWrote {args.json}")


if __name__ == "__main__":
    main()
