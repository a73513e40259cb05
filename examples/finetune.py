"""Fine-tunes a Llama, Qwen3 or Qwen3-MoE model on a text file, and saves it for transformers."""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from llama import Config, Params
from matplotlib.figure import Figure
from pretrained import Pretrained
from safetensors import SafetensorError
from tqdm import tqdm, trange

import npujax

MOST_STEPS, MOST_READINGS, MOST_HELD_OUT_WINDOWS = 40, 2, 16
PROMPT_TOKENS, SAMPLE_TOKENS, TEMPERATURE = 16, 48, 0.7


def split(tokens: np.ndarray, length: int, source: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and windows of the last tenth, which is held out."""
    window = length + 1
    if len(tokens) < 2 * window:
        raise ValueError(
            f"{source} is too short: {len(tokens)} tokens, and --length {length} needs {2 * window}"
        )
    training, rest = np.split(tokens, [len(tokens) - max(window, len(tokens) // 10)])
    count = min(MOST_HELD_OUT_WINDOWS, len(rest) // window)
    starts = np.linspace(0, len(rest) - window, count, dtype=int)
    return training, corpus.windows(rest, starts, length)


def training_step(config: Config, optimizer: Any) -> Callable[..., Any]:
    """From `(params, state)`, which it uses up, and windows, to the next pair and the loss."""

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, windows: jax.Array) -> Any:
        params, state = carry
        loss, grads = jax.value_and_grad(partial(llama.loss, config))(params, windows)
        return optimizer.step(grads, state, params), loss

    return step


def train(
    config: Config, params: Params, tokens: np.ndarray, args: argparse.Namespace
) -> tuple[Params, list[float]]:
    """The new parameters, for which `params` gives up its memory, and each step's loss."""
    # Past a few readings the model learns its text by heart, and the held-out loss rises.
    for_readings = math.ceil(MOST_READINGS * len(tokens) / (args.batch * args.length))
    steps = args.steps or min(MOST_STEPS, for_readings)
    schedule = optax.warmup_cosine_decay_schedule(args.lr / 10, args.lr, steps // 10, steps + 1)
    # Small updates would be lost in rounding to bfloat16.
    optimizer = npujax.optim.adamw(schedule, compensated=args.dtype == "bfloat16")
    step = training_step(config, optimizer)
    carry, losses = (params, optimizer.init(params)), []
    random = np.random.default_rng(args.seed)
    for _ in (bar := trange(steps, desc="training")):
        starts = random.integers(len(tokens) - args.length, size=args.batch)
        carry, loss = step(carry, corpus.windows(tokens, starts, args.length))
        losses.append(float(loss))
        bar.set_postfix_str(f"loss {losses[-1]:.3f}")
        if not math.isfinite(losses[-1]):
            raise ValueError(f"the loss became {losses[-1]} at step {len(losses)}; lower --lr")
    return carry[0], losses


window_loss = jax.jit(llama.loss, static_argnums=0)


def held_out_loss(config: Config, params: Params, windows: np.ndarray) -> float:
    bar = tqdm(windows, desc="held out", leave=False)
    return float(np.mean([float(window_loss(config, params, window[None])) for window in bar]))


def generate(config: Config, params: Params, prompt: np.ndarray, seed: int) -> list[int]:
    """It has no cache of keys: each token takes a forward pass over the whole sample."""

    @jax.jit
    def with_next(params: Params, tokens: jax.Array, position: jax.Array) -> jax.Array:
        scores = llama.logits(config, params, tokens[None])[0, position - 1].astype(jnp.float32)
        key = jax.random.fold_in(jax.random.key(seed), position)
        return tokens.at[position].set(jax.random.categorical(key, scores / TEMPERATURE))

    tokens = jnp.pad(prompt, (0, SAMPLE_TOKENS))
    for position in trange(len(prompt), len(tokens), desc="sampling", leave=False):
        tokens = with_next(params, tokens, position).block_until_ready()
    return tokens.tolist()


def plot(title: str, losses: list[float], before: float, after: float) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, ".-", linewidth=0.8, label="training batch")
    axes.plot([0, len(losses)], [before, after], "o", label="held out, before and after")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="default: Python's own help topics")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on the hub")
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--steps", type=int, help=f"default: {MOST_STEPS}, or fewer for a short text")
    add("--batch", type=int, default=2, help="windows in a step")
    add("--length", type=int, default=256, help="tokens in a window")
    add("--lr", type=float, default=2e-4, help="the peak learning rate")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("runs/finetune"), help="folder to write to")
    args = parser.parse_args()
    for name in ("steps", "batch", "length", "lr"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name} must be positive, got {value}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    return args


def finetune(args: argparse.Namespace) -> None:
    text, source = corpus.read_string(args.text, errors="strict"), corpus.name_of(args.text)
    model = Pretrained(args.model)
    config, tokenizer = model.config, model.tokenizer()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    training, held_out = split(tokens, args.length, source)
    vocabulary = model.layout["embedding"].shape[0]
    if tokens.max() >= vocabulary:
        raise ValueError(f"the tokenizer gave token {tokens.max()}, and the model has {vocabulary}")
    params = model.load(jnp.dtype(args.dtype))
    (args.out / "model").mkdir(parents=True, exist_ok=True)

    before = held_out_loss(config, params, held_out)
    params, losses = train(config, params, training, args)
    after = held_out_loss(config, params, held_out)
    model.save(params, args.out / "model")

    generated = generate(config, params, held_out[0, :PROMPT_TOKENS], args.seed)
    sample = corpus.printable(tokenizer.decode(generated))
    (args.out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    title = f"{corpus.name_of(Path(args.model))} on {source}"
    plot(title, losses, before, after).savefig(args.out / "loss.png", dpi=120)
    print(f"\n{sample}\n")
    print(f"held-out loss before: {before:.3f} nats per token")
    print(f"held-out loss after:  {after:.3f} nats per token")
    print(f"wrote model, loss.png and sample.txt in {args.out}")


def main() -> None:
    try:
        finetune(parse())
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
