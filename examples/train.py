"""Trains a small byte-level transformer, and writes a loss plot and a sample of its text."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
from common.checkpoints import Checkpoints, SaveError, hide_background_tracebacks
from common.corpus import CONTEXT, hold_out, name_of, printable, read_text, unigram_bits_per_byte
from demo import launch
from demo.model import RESIDUALS, Config
from demo.training import BATCH, OPTIMIZERS, Recipe, Run
from matplotlib.figure import Figure
from tqdm import trange

DTYPES = "float32", "bfloat16", "float16"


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
                checkpoints.save()


def report(run: Run, text: np.ndarray, held_out: np.ndarray, path: Path | None, out: Path) -> None:
    unigram = unigram_bits_per_byte(text, held_out)
    sample = printable(
        run.generate(held_out[0]).astype(np.uint8).tobytes().decode(errors="replace")
    )
    title = f"{run.recipe.model.residual} with {run.recipe.optimizer} on {name_of(path)}"
    plot(title, run.losses, run.held_out_losses, unigram).savefig(out / "loss.png", dpi=120)
    (out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    print(f"\n{sample}\n")
    print(f"held-out loss:    {run.held_out_losses[run.recipe.steps]:.3f} bits per byte")
    print(f"unigram baseline: {unigram:.3f} bits per byte")
    print(f"wrote {out / 'loss.png'} and {out / 'sample.txt'}")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="default: Python's own help topics")
    add("--residual", choices=RESIDUALS, default="mhc")
    add("--dtype", choices=DTYPES, default="float32", help="of the activations")
    add("--param-dtype", choices=DTYPES, default="float32")
    add("--optimizer", choices=OPTIMIZERS, default="adamw")
    add("--compensated", action="store_true", help="carry what rounding takes from the updates")
    add("--steps", type=int, help="default: 900, or fewer for a short text")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("runs/train"), help="folder to write to")
    add("--checkpoints", type=Path, help="folder to save to, and to resume from")
    add("--save-every", type=int, default=100, metavar="STEPS")
    launch.add_arguments(parser)
    args = parser.parse_args(argv)
    for name in ("steps", "save_every", "devices", "processes"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, got {value}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        data = read_text(args.text)
        text, held_out = hold_out(data)
        # Past about ten readings the model learns its text by heart, and the held-out loss rises.
        steps = args.steps or min(900, 20 + 10 * len(text) // (BATCH * CONTEXT))
        model = Config(args.residual, args.dtype, args.param_dtype)
        devices = launch.start(args, BATCH)
        run = Run(Recipe(model, steps, args.seed, args.optimizer, args.compensated), devices)
        checkpoints = args.checkpoints and Checkpoints(args.checkpoints, run, data)
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"error: {error}")

    if run.losses:
        print(f"resuming after step {len(run.losses)}", file=sys.stderr)
    hide_background_tracebacks()
    try:
        train(run, text, held_out, checkpoints, args.save_every)
        if checkpoints:
            checkpoints.close()
        if jax.process_index() == 0:
            report(run, text, held_out, args.text, args.out)
    except SaveError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename or args.out}: {error.strerror}")


if __name__ == "__main__":
    main()
