"""Trains a small byte-level transformer, and writes a loss plot and a sample of its text."""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import trange

from common import command
from common.checkpoints import Checkpoints
from common.corpus import name_of
from demo import launch
from demo.data import CONTEXT, hold_out, read_text, unigram_bits_per_byte
from demo.model import RESIDUALS, Config
from demo.training import BATCH, OPTIMIZERS, Recipe, Run

DTYPES = "float32", "bfloat16", "float16"


@dataclass(frozen=True)
class Settings(launch.Devices):
    text: Path | None
    residual: str
    dtype: str
    param_dtype: str
    optimizer: str
    compensated: bool
    steps: int | None
    seed: int
    out: Path
    checkpoints: Path | None
    save_every: int


def parse(argv: list[str] | None) -> Settings:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="default: Python's own help topics")
    add("--residual", choices=RESIDUALS, default="mhc")
    add("--dtype", choices=DTYPES, default="float32", help="of the activations")
    add("--param-dtype", choices=DTYPES, default="float32")
    add("--optimizer", choices=OPTIMIZERS, default="adamw")
    add("--compensated", action="store_true", help="carry what rounding takes from the updates")
    add("--steps", type=command.COUNT, help="default: 900, or fewer for a short text")
    add("--seed", type=command.SEED, default=0)
    add("--out", type=Path, default=Path("runs/train"), help="folder to write to")
    add("--checkpoints", type=Path, help="folder to save to, and to resume from")
    add("--save-every", type=command.COUNT, default=100, metavar="STEPS")
    launch.add_arguments(parser)
    return Settings(**vars(parser.parse_args(argv)))


def plot(title: str, losses: list[float], held_out: dict[int, float], unigram: float) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.8, label="training batch")
    axes.plot(list(held_out), list(held_out.values()), "o-", label="held out")
    axes.axhline(unigram, color="gray", linestyle="--", label="unigram baseline, held out")
    axes.set(xlabel="step", ylabel="loss (bits per byte)", ylim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure


def train(
    run: Run, text: np.ndarray, held_out: np.ndarray, checkpoints: Checkpoints | None, every: int
) -> None:
    steps, done = run.recipe.steps, len(run.losses)
    is_quiet = jax.process_index() > 0
    with trange(done + 1, steps + 1, initial=done, total=steps, disable=is_quiet) as bar:
        for step in bar:
            run.step(text)
            if step % max(1, steps // 6) == 0 or step == steps:
                bar.set_postfix_str(f"held out {run.evaluate(held_out):.2f} bits/byte")
            if checkpoints and (step % every == 0 or step == steps):
                checkpoints.save(step, run.saved())


def report(run: Run, text: np.ndarray, held_out: np.ndarray, path: Path | None, out: Path) -> None:
    unigram = unigram_bits_per_byte(text, held_out)
    generated = run.generate(held_out[0]).astype(np.uint8).tobytes()
    sample = command.printable(generated.decode(errors="replace"))
    title = f"{run.recipe.model.residual} with {run.recipe.optimizer} on {name_of(path)}"
    plot(title, run.losses, run.held_out_losses, unigram).savefig(out / "loss.png", dpi=120)
    (out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    print(f"\n{sample}\n")
    print(f"held-out loss:    {run.held_out_losses[run.recipe.steps]:.3f} bits per byte")
    print(f"unigram baseline: {unigram:.3f} bits per byte")
    print(f"wrote {out / 'loss.png'} and {out / 'sample.txt'}")


@command.plain_exits()
def main(argv: list[str] | None = None) -> None:
    settings = parse(argv)
    data = read_text(settings.text)
    text, held_out = hold_out(data)
    # Past about ten readings the model learns its text by heart, and the held-out loss rises.
    steps = settings.steps or min(900, 20 + 10 * len(text) // (BATCH * CONTEXT))
    model = Config(settings.residual, settings.dtype, settings.param_dtype)
    recipe = Recipe(model, steps, settings.seed, settings.optimizer, settings.compensated)
    run = Run(recipe, launch.start(settings, BATCH))

    with ExitStack() as stack:
        checkpoints = None
        if settings.checkpoints:
            checkpoints = Checkpoints(settings.checkpoints, recipe.settings(data))
            stack.enter_context(checkpoints)
        if checkpoints and checkpoints.newest:
            run.resume(checkpoints.restore(run.saved().arrays))
            command.note(f"resuming after step {len(run.losses)}")
        settings.out.mkdir(parents=True, exist_ok=True)
        train(run, text, held_out, checkpoints, settings.save_every)
    if jax.process_index() == 0:
        report(run, text, held_out, settings.text, settings.out)


if __name__ == "__main__":
    main()
