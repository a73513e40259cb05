"""Times one case. Each runs in a process of its own, which imports this module."""

import platform
import re
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks.cases import CASES, Jitted, Run


def measure(name: str, scale: float, rounds: int) -> dict[str, Any]:
    case = CASES[name](scale)
    runs: dict[str, Run] = {"npujax": case.ours, "jax": case.plain, "pytorch": case.pytorch}
    check_agreement(runs, 1e-3 if name.endswith("float32") else 2e-2)
    # In place, which is the fastest way to read and write that many bytes.
    runs["copy"] = Jitted(lambda a: [-a[0]], [jnp.ones(case.least_bytes // 8)], donate=True)

    seconds: dict[str, list[float]] = {contender: [] for contender in runs}
    for _ in range(rounds):
        for contender, run in runs.items():
            seconds[contender].append(_time(run))
    memory: Any = case.ours.f.memory_analysis()
    return {
        "name": name,
        "size": case.size,
        "seconds": {contender: statistics.median(times) for contender, times in seconds.items()},
        "speedup": {
            peer: statistics.median(t / o for t, o in zip(times, seconds["npujax"], strict=True))
            for peer, times in seconds.items()
            if peer != "npujax"
        },
        "input_bytes": memory.argument_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
    }


def check_agreement(runs: dict[str, Run], tolerance: float) -> None:
    """Each peer's first results must be within `tolerance` of ours, relative to their norm."""
    (_, ours), *peers = ((name, jax.tree.leaves(_finish(run()))) for name, run in runs.items())
    for peer, results in peers:
        for pair in zip(ours, results, strict=True):
            mine, theirs = (
                (a.detach() if torch.is_tensor(a) else torch.from_dlpack(a)).float() for a in pair
            )
            error = float(torch.dist(mine, theirs) / theirs.norm())
            if not error <= tolerance:
                raise AssertionError(f"npujax and {peer} disagree: relative error {error:.2g}")


def _finish(result: Any) -> Any:
    if jax.default_backend() == "gpu":
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


def _time(run: Run) -> float:
    # The untimed call lets the previous contender's threads stop spinning. On a GPU a batch of
    # calls hides the launch, as a training loop does.
    _finish(run())
    calls = 1 if jax.default_backend() == "cpu" else 20
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    _finish(result)
    return (time.perf_counter() - start) / calls


def describe_machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": model[1] if model else platform.processor(),
        "threads": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            **{package: version(package) for package in ("jax", "jaxlib", "optax", "torch")},
        },
    }
