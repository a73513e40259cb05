"""Times one case. Each runs in a process of its own, which imports this module."""

import multiprocessing
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import torch

import npujax
from benchmarks.case import Jitted, Run, on_gpu
from benchmarks.cases import CASES
from npujax._dispatch import switch

# Without these, page faults on fresh outputs take most of everyone's time on the CPU.
ALLOCATOR = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}

Rows = list[dict[str, Any]]  # What a study gives.


def apart(f: Callable[..., Any], *arguments: Any) -> Any:
    """`f(*arguments)` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(f, *arguments).result()


def peak_bytes() -> int:
    """Of this process's memory. `getrusage` would count its parent's too."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def measure(name: str, scale: float, rounds: int) -> dict[str, Any]:
    case = CASES[name](scale)
    ours, plain = case.ours(), case.plain()
    with npujax.kernels(False):
        formula = case.ours()
    runs: dict[str, Run] = {"npujax": ours, "formula": formula, "jax": plain}
    if on_gpu() and name.startswith("mhc"):
        with npujax.kernels("mosaic"):
            runs["mosaic"] = case.ours()
    runs["pytorch"] = case.pytorch()
    check_agreement(runs, 1e-3 if name.endswith("float32") else 2e-2)
    # In place, which is the fastest way to read and write that many bytes.
    runs["copy"] = Jitted(lambda a: [-a[0]], [jnp.ones(case.least_bytes // 8)], donate=True)
    seconds = take_turns(runs, rounds)
    return {
        "name": name,
        "size": case.size,
        "seconds": {contender: statistics.median(times) for contender, times in seconds.items()},
        "speedup": {
            peer: median_ratio(times, seconds["npujax"])
            for peer, times in seconds.items()
            if peer != "npujax"
        },
        "compile_seconds": {"npujax": ours.compile_seconds, "jax": plain.compile_seconds},
        **_memory(ours),
        "formula_temporary_bytes": _memory(formula)["temporary_bytes"],
        "jax_temporary_bytes": _memory(plain)["temporary_bytes"],
    }


def measure_alone(name: str, scale: float, rounds: int) -> dict[str, Any]:
    ours = CASES[name](scale).ours()
    return {
        "name": name,
        "scale": scale,
        "seconds": statistics.median(take_turns({name: ours}, rounds)[name]),
        "compile_seconds": ours.compile_seconds,
        **_memory(ours),
    }


def _memory(run: Jitted) -> dict[str, int]:
    memory: Any = run.f.memory_analysis()
    return {
        "input_bytes": memory.argument_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
    }


def take_turns(runs: dict[str, Run], rounds: int, calls: int = 1) -> dict[str, list[float]]:
    """Each contender's seconds for one call, in each round."""
    seconds: dict[str, list[float]] = {contender: [] for contender in runs}
    for _ in range(rounds):
        for contender, run in runs.items():
            seconds[contender].append(_time(run, calls))
    return seconds


def median_ratio(times: list[float], others: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def study_row(name: str, seconds: dict[str, list[float]], ratio: float) -> dict[str, Any]:
    medians = {contender: statistics.median(times) for contender, times in seconds.items()}
    return {"name": name, "seconds": medians, "ratio": ratio}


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


def _time(run: Run, calls: int) -> float:
    # The untimed call lets the previous contender's threads stop spinning. On a GPU a batch of
    # calls hides the launch, as a training loop does.
    _finish(run())
    calls = calls if jax.default_backend() == "cpu" else max(calls, 20)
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
        "kernels": switch.current().instruction_set,
        "threads": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            **{package: version(package) for package in ("jax", "jaxlib", "optax", "torch")},
        },
    }
