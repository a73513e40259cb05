"""The benchmark's results as lines of text, and as a chart."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

CASE_HEADER = (
    f"{'':36}{'time in ms':^45}{'speed-up over':^18}{'temporaries':^24}{'compile, s':>14}\n"
    f"{'case':36}{'npujax':>9}{'formula':>9}{'JAX':>9}{'PyTorch':>9}{'copy':>9}"
    f"{'JAX':>9}{'PyTorch':>9}{'npujax':>8}{'formula':>8}{'JAX':>8}{'npujax':>8}{'JAX':>6}"
)
_CONTENDERS = "npujax", "formula", "jax", "pytorch", "copy"
GROWTH_HEADER = f"{'case':36}{'scale':>7}{'ms':>10}{'temporaries':>13}{'compile, s':>12}"


def case_line(result: dict[str, Any]) -> str:
    seconds = result["seconds"]
    times = "".join(f"{seconds[name] * 1e3:9.3f}" for name in _CONTENDERS)
    mosaic = f"  with Mosaic: {seconds['mosaic'] * 1e3:.3f} ms" if "mosaic" in seconds else ""
    speedups = "".join(f"{result['speedup'][peer]:9.2f}" for peer in ("jax", "pytorch"))
    shares = "".join(f"{_share(result, prefix):8.1%}" for prefix in ("", "formula_", "jax_"))
    ours, plain = result["compile_seconds"].values()
    return f"{result['name']:36}{times}{speedups}{shares}{ours:8.2f}{plain:6.2f}{mosaic}"


def growth_line(result: dict[str, Any]) -> str:
    return (
        f"{result['name']:36}{result['scale']:7g}{result['seconds'] * 1e3:10.2f}"
        f"{_share(result):13.1%}{result['compile_seconds']:12.2f}"
    )


def study_line(result: dict[str, Any]) -> str:
    parts = [f"{name} {seconds * 1e3:.5g} ms" for name, seconds in result["seconds"].items()]
    parts += [f"{name}'s overhead {x:.1%}" for name, x in result.get("overhead", {}).items()]
    firsts = result.get("first_step_seconds", {})
    parts += [f"{name}'s first step {seconds:.3g} s" for name, seconds in firsts.items()]
    for key, what in {"peak_bytes": "peak", "temporary_bytes": "temporaries"}.items():
        parts += [f"{name}'s {what} {x / 1e9:.2f} GB" for name, x in result.get(key, {}).items()]
    return f"{result['name']:48}ratio {result['ratio']:.2f}: {', '.join(parts)}"


def _share(result: dict[str, Any], prefix: str = "") -> float:
    return result[f"{prefix}temporary_bytes"] / result["input_bytes"]


def chart(report: dict[str, Any]) -> Figure:
    cases, machine = report["cases"], report["machine"]
    figure = Figure(figsize=(8, 1.3 + 0.36 * len(cases)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(cases))
    for offset, peer, label in [(-0.2, "jax", "over plain JAX"), (0.2, "pytorch", "over PyTorch")]:
        speedups = np.array([case["speedup"][peer] for case in cases])
        bars = axes.barh(rows + offset, speedups - 1, height=0.38, left=1, label=label)
        axes.bar_label(bars, [f"{x:.2f}" for x in speedups], padding=3, size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.set_yticks(rows, [case["name"] for case in cases], size=9)
    axes.set(xlabel="speed-up (left of 1, npujax is the slower)", ylim=(len(cases) - 0.4, -0.6))
    cpu = f"{machine['cpu']}, {machine['threads']} threads"
    where = cpu if machine["device"] == "cpu" else machine["device"]
    axes.set_title(f"{where}, JAX {machine['versions']['jax']}", size=10, parse_math=False)
    figure.legend(loc="outside upper right", ncols=2)
    return figure
