"""Trains a small byte-level language model, and writes a loss plot and a sample of its text."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import byte_model
import jax
import jax.numpy as jnp
import numpy as np
import optax
from byte_model import Params
from matplotlib.figure import Figure
from tqdm import trange

import npujax

CONTEXT, BATCH = 128, 16
MAX_NORM = 4.0  # Of an embedding row.
LEAST_BYTES = 10 * (CONTEXT + 1)  # The last tenth is held out, and must fill one window.
MOST_HELD_OUT_WINDOWS = 128

# BERT-Adam has no bias correction, so its first steps are several times its learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "adam": (npujax.optim.adam, 1e-2),
    "adamw": (npujax.optim.adamw, 1e-2),
    "bert_adam": (npujax.optim.bert_adam, 4e-3),
}


def read_text(path: Path | None) -> np.ndarray:
    if path is None:
        # Topics repeat one another's paragraphs, which would put held-out text in training.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        text = "\n\n".join(dict.fromkeys(paragraphs))
    else:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    data = np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint8)
    if len(data) < LEAST_BYTES:
        problem = f"is too short: {len(data)} bytes" if len(data) else "is empty"
        raise ValueError(f"{path} {problem}, and training needs at least {LEAST_BYTES} bytes")
    return data


def windows(data: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return data[starts[:, None] + np.arange(CONTEXT + 1)].astype(np.int32)


def bits_per_byte(params: Params, batch: jax.Array) -> jax.Array:
    logits = byte_model.logits(params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean() / np.log(2)


def unigram_bits_per_byte(training: np.ndarray, batch: np.ndarray) -> float:
    """The loss of guessing from the training text's byte counts, each raised by one."""
    counts = np.bincount(training, minlength=256) + 1
    return float(-np.log2(counts / counts.sum())[batch[:, 1:]].mean())


def renormed(params: Params, text: jax.Array) -> Params:
    """As `torch.nn.Embedding(max_norm=...)` does, limits the rows about to be looked up."""
    return {**params, "embedding": npujax.embedding_renorm(params["embedding"], text, MAX_NORM)}


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def train_step(optimizer: Any, params: Params, state: Any, batch: jax.Array) -> Any:
    params = renormed(params, batch[:, :-1])
    loss, grads = jax.value_and_grad(bits_per_byte)(params, batch)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


@jax.jit
def evaluate(params: Params, batch: jax.Array) -> jax.Array:
    return bits_per_byte(renormed(params, batch[:, :-1]), batch)


def train(
    training: np.ndarray, held_out: np.ndarray, name: str, steps: int, seed: int
) -> tuple[Params, list[float], dict[int, float]]:
    """The parameters, the training loss at each step, and the held-out loss at some."""
    make, peak = OPTIMIZERS[name]
    optimizer = make(optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps))
    params = byte_model.init(jax.random.key(seed))
    state = optimizer.init(params)
    rng = np.random.default_rng(seed)
    losses, held_out_losses = [], {}
    for step in (bar := trange(1, steps + 1, desc=name, unit="step")):
        batch = windows(training, rng.integers(len(training) - CONTEXT, size=BATCH))
        params, state, loss = train_step(optimizer, params, state, batch)
        losses.append(float(loss))
        if step % max(1, steps // 10) == 0 or step == steps:
            held_out_losses[step] = float(evaluate(params, held_out))
            bar.set_postfix_str(f"held out {held_out_losses[step]:.2f} bits/byte")
    return params, losses, held_out_losses


@jax.jit
def generate(params: Params, prompt: jax.Array, key: jax.Array) -> jax.Array:
    params = renormed(params, jnp.arange(byte_model.BYTES))

    def extend(text: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        byte = jax.random.categorical(key, byte_model.logits(params, text[None])[0, -1] / 0.7)
        return jnp.append(text[1:], byte), byte

    return jax.lax.scan(extend, prompt, jax.random.split(key, 400))[1]


def printable(data: jax.Array) -> str:
    """The model can emit any byte, including ones that would command a terminal."""
    text = np.asarray(data, np.uint8).tobytes().decode(errors="replace")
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
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--steps", type=int, help="default: 700, or fewer for a short text")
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

    training, rest = np.split(data, [len(data) - len(data) // 10])
    count = min(MOST_HELD_OUT_WINDOWS, len(rest) // (CONTEXT + 1))
    held_out = windows(rest, np.linspace(0, len(rest) - CONTEXT - 1, count, dtype=int))
    # Past about ten readings of its text the model learns it by heart, and the held-out loss rises.
    steps = args.steps or min(700, 20 + 10 * len(training) // (BATCH * CONTEXT))
    params, losses, held_out_losses = train(training, held_out, args.optimizer, steps, args.seed)

    unigram = unigram_bits_per_byte(training, held_out)
    sample = printable(generate(params, held_out[0], jax.random.key(args.seed)))
    source = args.text.name.encode(errors="replace").decode() if args.text else "pydoc_data.topics"
    figure = plot(f"{args.optimizer} on {source}", losses, held_out_losses, unigram)
    figure.savefig(args.out / "loss.png", dpi=120)
    (args.out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    print(f"\n{sample}\n")
    print(f"held-out loss:    {held_out_losses[steps]:.3f} bits per byte")
    print(f"unigram baseline: {unigram:.3f} bits per byte")
    print(f"wrote {args.out / 'loss.png'} and {args.out / 'sample.txt'}")


if __name__ == "__main__":
    main()
