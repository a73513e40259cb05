"""Trains any causal model of transformers in JAX, unedited, and saves it for transformers."""

import argparse
import itertools
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import npujax
from common import corpus
from common.command import COUNT, POSITIVE, blaming, plain_exits
from llm.tuning.texts import tokenized
from npujax.torch import load_from_jax, to_jax


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default Python's help topics")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a folder, or a hub's name"
    )
    parser.add_argument("--steps", type=COUNT, default=20)
    parser.add_argument("--batch", type=COUNT, default=2)
    parser.add_argument("--length", type=COUNT, default=128, help="tokens in each row of a batch")
    parser.add_argument("--lr", type=POSITIVE, default=1e-4)
    parser.add_argument(
        "--out", type=Path, help="a new folder; by default runs/port or runs/port-2"
    )
    return parser.parse_args()


def train(model: Any, tokens: np.ndarray, settings: argparse.Namespace) -> None:
    apply, params, buffers = to_jax(model.train())
    optimizer = npujax.optim.adamw(settings.lr, weight_decay=0)

    def loss_of(params: Any, buffers: Any, ids: jax.Array, key: jax.Array) -> Any:
        output, buffers = apply(params, buffers, ids, labels=ids, use_cache=False, key=key)
        return output.loss, buffers

    @partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(params: Any, state: Any, buffers: Any, ids: jax.Array, key: jax.Array) -> Any:
        (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(
            params, buffers, ids, key
        )
        return *optimizer.step(grads, state, params), buffers, loss

    state, rng = optimizer.init(params), np.random.default_rng(0)
    for number in range(1, settings.steps + 1):
        starts = rng.integers(len(tokens) - settings.length + 1, size=settings.batch)
        ids = corpus.windows(tokens, starts, settings.length - 1)
        with blaming(f"{settings.model} cannot be trained"):
            params, state, buffers, loss = step(params, state, buffers, ids, jax.random.key(number))
        print(f"step {number:3}  loss {loss:.3f}", flush=True)
        if not math.isfinite(loss):
            raise ValueError("the loss is not finite, so nothing is saved; lower --lr or --length")
    load_from_jax(model, params, buffers)


@plain_exits()
def main() -> None:
    settings = parse()
    usual = (Path("runs/port" if n == 1 else f"runs/port-{n}") for n in itertools.count(1))
    out = settings.out or next(folder for folder in usual if not folder.exists())
    if out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty, and stays as it is; use another --out")
    text = corpus.read_string(settings.text)
    with blaming(f"{settings.model} cannot be loaded"):
        tokenizer: Any = AutoTokenizer.from_pretrained(settings.model)
        model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    tokens = tokenized(tokenizer, text)
    longest = min(len(tokens), getattr(model.config, "max_position_embeddings", None) or math.inf)
    if not 2 <= settings.length <= longest:
        raise ValueError(f"--length must be from 2 to {longest}, for this text and this model")

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:  # So that `out` appears whole.
        train(model, tokens, settings)
        for part in model, tokenizer:
            part.save_pretrained(Path(scratch, "model"))
        Path(scratch, "model").rename(out)
    print(f"saved {out}")


if __name__ == "__main__":
    main()
