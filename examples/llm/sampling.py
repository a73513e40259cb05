"""How a token is drawn from its scores. Each setting means what it does in transformers."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

import npujax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """Only `top_k` is built into a compiled program."""

    temperature: float = 0.7  # 0 always takes the likeliest token.
    top_k: int = field(default=50, metadata={"static": True})  # 0 means all.
    top_p: float = 0.9
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def sample(scores: jax.Array, sampling: Sampling, seen: Any, keys: jax.Array) -> jax.Array:
    """A token for each row. `seen` is like `scores`, and marks the tokens that a sequence has."""
    penalty = sampling.repetition_penalty
    penalized = jnp.where(scores < 0, scores * penalty, scores / penalty)
    scores = jnp.where(seen, penalized, scores)

    # Drawing from only these saves a random number for each token of the vocabulary.
    vocabulary = scores.shape[1]
    best, tokens = jax.lax.top_k(scores, min(sampling.top_k or vocabulary, vocabulary))
    # With `best[:, :1]` for the maximum, XLA would miss the top k and sort all the scores.
    relative = (best - best.max(1, keepdims=True)) / sampling.temperature
    kept = npujax.top_k_top_p(relative, p=sampling.top_p)
    kept = jnp.where(jnp.exp(relative) < sampling.min_p, -jnp.inf, kept)
    drawn = jnp.where(sampling.temperature > 0, jax.vmap(jax.random.categorical)(keys, kept), 0)
    return jnp.take_along_axis(tokens, drawn[:, None], 1)[:, 0]
