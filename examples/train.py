"""Trains a small byte-level transformer, and writes a loss plot and a sample of its text."""

import argparse
import sys
from pathlib import Path

import numpy as np
from byte_model import RESIDUALS, Config
from corpus import CONTEXT, hold_out, read_text, unigram_bits_per_byte
from matplotlib.figure import Figure
from tqdm import trange
from training import BATCH, OPTIMIZERS, Run

DTYPES = "float32", "bfloat16", "float16"


def printable(data: np.ndarray) -> str:
    """The model can emit any byte, including ones that would command a terminal."""
    text = data.astype(np.uint8).tobytes().decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--residual", choices=RESIDUALS, default="mhc")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="of the activations")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--steps", type=int, help="default: 900, or fewer for a short text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/train"), help="folder to write to")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    try:
        data = read_text(args.text)
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"error: {error}")

    training, held_out = hold_out(data)
    # Past about ten readings of its text the model learns it by heart, and the held-out loss rises.
    steps = args.steps or min(900, 20 + 10 * len(training) // (BATCH * CONTEXT))
    run = Run(Config(args.residual, args.dtype), steps, args.seed, args.optimizer)
    held_out_losses = {}
    for step in (bar := trange(1, steps + 1, desc=args.optimizer, unit="step")):
        run.step(training)
        if step % max(1, steps // 6) == 0 or step == steps:
            held_out_losses[step] = run.bits_per_byte(held_out)
            bar.set_postfix_str(f"held out {held_out_losses[step]:.2f} bits/byte")

    unigram = unigram_bits_per_byte(training, held_out)
    sample = printable(run.generate(held_out[0]))
    source = args.text.name.encode(errors="replace").decode() if args.text else "pydoc_data.topics"
    figure = plot(
        f"{args.residual} with {args.optimizer} on {source}", run.losses, held_out_losses, unigram
    )
    figure.savefig(args.out / "loss.png", dpi=120)
    (args.out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    print(f"\n{sample}\n")
    print(f"held-out loss:    {held_out_losses[steps]:.3f} bits per byte")
    print(f"unigram baseline: {unigram:.3f} bits per byte")
    print(f"wrote {args.out / 'loss.png'} and {args.out / 'sample.txt'}")


if __name__ == "__main__":
    main()
