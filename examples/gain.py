"""Trains deep models with each residual, and compares their gain, loss and step time."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from common.corpus import hold_out, read_text
from demo.model import RESIDUALS, Config
from demo.training import Recipe, Run
from matplotlib.figure import Figure
from tqdm import trange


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


def compare(depth: int, steps: int, seed: int) -> dict[str, dict[str, Any]]:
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
        name: {
            "gain": gain(run.h_res(held_out[:32])),
            "loss": run.evaluate(held_out),
            "ms": 1e3 * np.median(seconds[name]),
        }
        for name, run in runs.items()
    }


def plot(results: list[dict[str, dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    styles = {"hc": "C3-", "mhc": "C0-", "plain": "k:"}
    for seed, result in enumerate(results):
        for name, style in styles.items():
            gains = result[name]["gain"]
            axes.semilogy(range(1, len(gains) + 1), gains, style, label=None if seed else name)
    axes.set(xlabel="sublayers", ylabel="gain of the stacked residual maps")
    axes.legend(title="one line for each seed")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=12, help="blocks, of two sublayers each")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/gain"), help="folder to write to")
    args = parser.parse_args()
    if min(args.depth, args.steps, args.seeds) < 1:
        parser.error("--depth, --steps and --seeds must be at least 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(1, f"error: {error.filename}: {error.strerror}\n")

    results = [compare(args.depth, args.steps, seed) for seed in range(args.seeds)]
    print(f"{'residual':10}{'seed':>5}{'gain':>12}{'held-out loss':>15}{'step, ms':>10}")
    for name in RESIDUALS:
        for seed, result in enumerate(results):
            gains, loss, ms = result[name].values()
            print(f"{name:10}{seed:5}{gains[-1]:12.3f}{loss:15.3f}{ms:10.0f}")
    plot(results).savefig(args.out / "gain.png", dpi=120)
    print(f"wrote {args.out / 'gain.png'}")


if __name__ == "__main__":
    main()
