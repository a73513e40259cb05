"""Fine-tunes a Llama, Mistral, Qwen or Gemma 3 model on a text or on conversations."""

import argparse
import math
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import corpus
from llm import decoding, llama, lora
from llm.llama import Config, Pack, Params
from llm.pretrained import Pretrained
from llm.tuning import data as tuning_data
from llm.tuning.data import Training
from llm.tuning.data import split as split  # Programs call it as `finetune.split`.
from matplotlib.figure import Figure
from safetensors import SafetensorError
from tqdm import tqdm, trange

import npujax

MOST_STEPS, MOST_READINGS = 40, 2
SAMPLE_TOKENS, TEMPERATURE = 48, 0.7
FOR_TEXT = {"model": "HuggingFaceTB/SmolLM2-135M", "batch": 2, "length": 256}
FOR_CONVERSATIONS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "batch": 1, "length": 1024}

# From the arrays that are trained to the model's parameters. It is a tree of the frozen ones, so
# that `jit` takes those as arguments and does not build them into the program.
Assemble = jax.tree_util.Partial
WHOLE_MODEL = Assemble(lambda params: params)


def with_adapters(layout: Params, frozen: Params, rank: int, seed: int) -> tuple[Any, Assemble]:
    assemble = Assemble(lambda frozen, adapters: lora.attached(layout, frozen, adapters), frozen)
    return lora.initial(layout, rank, seed), assemble


def batch_loss(config: Config, params: Params, batch: jax.Array | Pack) -> jax.Array:
    if isinstance(batch, Pack):
        return llama.packed_loss(config, params, batch)
    return llama.loss(config, params, batch)


def training_step(config: Config, optimizer: Any) -> Callable[..., Any]:
    """From `(trained, state)`, which it uses up, and a batch, to the next pair and the loss."""

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, batch: Any, assemble: Assemble = WHOLE_MODEL) -> Any:
        trained, state = carry
        loss, grads = jax.value_and_grad(lambda t: batch_loss(config, assemble(t), batch))(trained)
        return optimizer.step(grads, state, trained), loss

    return step


def train(
    config: Config,
    params: Params,
    tokens: Training,
    args: argparse.Namespace,
    assemble: Assemble = WHOLE_MODEL,
) -> tuple[Params, list[float]]:
    """The new parameters, for which `params` gives up its memory, and each step's loss."""
    # Past a few readings the model learns its text by heart, and the held-out loss rises.
    for_readings = math.ceil(MOST_READINGS * tuning_data.batches_in_a_reading(tokens, args))
    steps = args.steps or min(MOST_STEPS, for_readings)
    schedule = optax.warmup_cosine_decay_schedule(args.lr / 10, args.lr, steps // 10, steps + 1)
    # Small updates would be lost in rounding to bfloat16.
    is_narrow = jax.tree.leaves(params)[0].dtype == jnp.bfloat16
    optimizer = npujax.optim.adamw(schedule, compensated=is_narrow)
    step, batches = training_step(config, optimizer), tuning_data.batches(tokens, args)
    carry, losses = (params, optimizer.init(params)), []
    for _ in (bar := trange(steps, desc="training")):
        carry, loss = step(carry, next(batches), assemble)
        losses.append(float(loss))
        bar.set_postfix_str(f"loss {losses[-1]:.3f}")
        if not math.isfinite(losses[-1]):
            raise ValueError(f"the loss became {losses[-1]} at step {len(losses)}; lower --lr")
    return carry[0], losses


window_loss = jax.jit(batch_loss, static_argnums=0)


def held_out_loss(config: Config, params: Params, windows: np.ndarray | list[Pack]) -> float:
    """The mean over all the tokens that count."""
    losses, counts = [], []
    for held_out in tqdm(windows, desc="held out", leave=False):
        is_pack = isinstance(held_out, Pack)
        losses.append(float(window_loss(config, params, held_out if is_pack else held_out[None])))
        counts.append(np.sum(held_out.labels >= 0) if is_pack else len(held_out))
    return float(np.average(losses, weights=counts))


def generate(
    config: Config, params: Params, prompt: np.ndarray, seed: int, stop_tokens: Collection[int] = ()
) -> list[int]:
    """The prompt, and what the model adds to it."""
    tokens, sampling = np.asarray(prompt).tolist(), decoding.Sampling(TEMPERATURE, seed=seed)
    longest = [len(tokens) + SAMPLE_TOKENS]
    events = decoding.generate(config, params, [tokens], longest, sampling, stop_tokens)
    return tokens + [token for _, token in events if token is not None]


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
    add(
        "text",
        nargs="?",
        type=Path,
        help="a text, or a .jsonl file of conversations; default: Python's own help topics",
    )
    add(
        "--model",
        help="a folder, or a hub's name; default: SmolLM2-135M or its Instruct model",
    )
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--steps", type=int, help=f"default: {MOST_STEPS}, or fewer for a short file")
    add(
        "--batch",
        type=int,
        help="a step has this times --length tokens; default: 2, or 1 for conversations",
    )
    add("--length", type=int, help="tokens in a window (256), or the most in a conversation (1024)")
    add("--lora-rank", type=int, help="train adapters of this rank, and freeze the model")
    add("--lr", type=float, help="the peak learning rate; default: 2e-4, or 1e-3 for adapters")
    add("--seed", type=int, default=0)
    add("--out", type=Path, default=Path("runs/finetune"), help="folder to write to")
    args = parser.parse_args()
    usual = FOR_CONVERSATIONS if tuning_data.holds_conversations(args.text) else FOR_TEXT
    parser.set_defaults(**usual, lr=1e-3 if args.lora_rank else 2e-4)
    args = parser.parse_args()
    for name in ("steps", "batch", "length", "lr", "lora_rank"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}, got {args.seed}")
    return args


def finetune(args: argparse.Namespace) -> None:
    if args.text:
        args.text.stat()  # A missing file should not wait for a download.
    model, folder = Pretrained(args.model), args.out / "model"
    lora_rank = getattr(args, "lora_rank", None)
    if lora_rank and (model.adapter_settings or model.folder.resolve() == folder.resolve()):
        raise ValueError(f"--lora-rank needs a --model that is whole, and is not {folder}")
    config, tokenizer = model.config, model.tokenizer()
    data, vocabulary = tuning_data.read(args, model, tokenizer), model.layout["embedding"].shape[0]
    if data.largest_token >= vocabulary:
        raise ValueError(
            f"the tokenizer gave token {data.largest_token}, and the model has {vocabulary}"
        )
    trained, assemble = model.load(jnp.dtype(args.dtype)), WHOLE_MODEL
    if lora_rank:
        trained, assemble = with_adapters(model.layout, trained, lora_rank, args.seed)
    folder.mkdir(parents=True, exist_ok=True)

    before = held_out_loss(config, assemble(trained), data.held_out)
    trained, losses = train(config, trained, data.training, args, assemble)
    after = held_out_loss(config, assemble(trained), data.held_out)
    (model.save_adapters if lora_rank else model.save)(trained, folder)

    generated = generate(config, assemble(trained), data.prompt, args.seed, model.stop_tokens())
    sample = corpus.printable(tokenizer.decode(generated))
    (args.out / "sample.txt").write_text(sample + "\n", encoding="utf-8")
    title = f"{corpus.name_of(Path(args.model))} on {corpus.name_of(args.text)}"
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
