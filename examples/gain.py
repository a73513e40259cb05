"""Trains deep models with each residual, and compares their gain, loss and step time."""

import argparse
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

from common import command
from demo.data import hold_out, read_text
from demo.model import RESIDUALS, Config
from demo.training import Recipe, Run


class Result(NamedTuple):
    gains: np.ndarray  # After each sublayer.
    loss: float
    step_seconds: float


def gain(h_res: np.ndarray) -> np.ndarray:
    """After each sublayer, the largest absolute row or column sum of the maps' product so far.

    It is how much the residual path alone can amplify a signal or a gradient. `h_res` is
    `[sublayers, ..., n, n]`, and the result is a mean over the tokens.
    """
    product, gains = np.eye(h_res.shape[-1]), []
    for matrix in h_res:
        product = product @ matrix
        sums = np.concatenate([product.sum(-1), product.sum(-2)], axis=-1)
        gains.append(np.abs(sums).max(-1).mean())
    return np.array(gains)


def compare(depth: int, steps: int, seed: int) -> dict[str, Result]:
    """The residuals take their steps in turns, so that their times can be compared."""
    training, held_out = hold_out(read_text(None))
    runs = {name: Run(Recipe(Config(name, depth=depth), steps, seed)) for name in RESIDUALS}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in trange(steps, desc=f"seed {seed}", unit="step"):
        for name, run in runs.items():
            start = time.perf_counter()
            run.step(training)
            seconds[name].append(time.perf_counter() - start)
    return {
        name: Result(gain(run.h_res(held_out[:32])), run.evaluate(held_out), median(seconds[name]))
        for name, run in runs.items()
    }


def plot(results: list[dict[str, Result]]) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = {"hc": "C3-", "mhc": "C0-", "plain": "k:"}
    for seed, result in enumerate(results):
        for name, style in styles.items():
            gains = result[name].gains
            axes.semilogy(range(1, len(gains) + 1), gains, style, label=None if seed else name)
    axes.set(xlabel="sublayers", ylabel="gain of the stacked residual maps")
    axes.legend(title="one line for each seed")
    return figure


def report(depth: int, steps: int, seeds: int, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    results = [compare(depth, steps, seed) for seed in range(seeds)]
    print(f"{'residual':10}{'seed':>5}{'gain':>12}{'held-out loss':>15}{'step, ms':>10}")
    for name in RESIDUALS:
        for seed, result in enumerate(results):
            gains, loss, seconds = result[name]
            print(f"{name:10}{seed:5}{gains[-1]:12.3f}{loss:15.3f}{1e3 * seconds:10.0f}")
    plot(results).savefig(out / "gain.png", dpi=120)
    print(f"wrote {out / 'gain.png'}")


@command.plain_exits()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--depth", type=command.COUNT, default=12, help="blocks, of two sublayers each")
    add("--steps", type=command.COUNT, default=400)
    add("--seeds", type=command.COUNT, default=3)
    add("--out", type=Path, default=Path("runs/gain"), help="folder to write to")
    report(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
