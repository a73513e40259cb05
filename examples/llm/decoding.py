"""Runs `llama.py` on several sequences at once, a token at a time, with a paged cache.

A run compiles two programs: one that reads a chunk of the prompts, and one that takes a step.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from llm import llama
from llm.llama import Config, Params

PAGE_SIZE, CHUNK = 16, 256

Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's pages of keys and of values.


class Sampling(NamedTuple):
    temperature: float = 0.7  # 0 always takes the likeliest token.
    top_k: int = 50
    top_p: float = 0.9
    seed: int = 0


class Batch(NamedTuple):
    """The sequences' new tokens, end to end, and then padding."""

    tokens: Any
    positions: Any
    slots: Any
    page_table: Any
    key_lengths: Any
    query_lengths: Any


def forward(config: Config, params: Params, cache: Cache, batch: Batch) -> tuple[Cache, jax.Array]:
    """The cache with the new tokens in it, and the scores for each sequence's next token."""
    written: Cache = []

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        key_pages, value_pages = cache[len(written)]
        key_pages = npujax.write_pages(key_pages, key[0], batch.slots)
        value_pages = npujax.write_pages(value_pages, value[0], batch.slots)
        written.append((key_pages, value_pages))
        where = batch.page_table, batch.key_lengths, batch.query_lengths
        return npujax.paged_attention(query[0], key_pages, value_pages, *where, **options)

    x = llama.hidden(config, params, batch.tokens[None], llama.Context(batch.positions, attend))
    last_tokens = jnp.cumsum(batch.query_lengths) - 1
    return written, llama.head(config, params, x[0, last_tokens]).astype(jnp.float32)


def sample(scores: jax.Array, sampling: Sampling, lengths: jax.Array) -> jax.Array:
    if sampling.temperature == 0:
        return jax.lax.top_k(scores, 1)[1][:, 0]
    # Drawing from only these saves a random number for each token of the vocabulary.
    best, tokens = jax.lax.top_k(scores, min(sampling.top_k, scores.shape[1]))
    kept = npujax.top_k_top_p(best / sampling.temperature, p=sampling.top_p)

    def draw(sequence: jax.Array, length: jax.Array, kept: jax.Array, tokens: jax.Array) -> Any:
        key = jax.random.fold_in(
            jax.random.fold_in(jax.random.key(sampling.seed), sequence), length
        )
        return tokens[jax.random.categorical(key, kept)]

    return jax.vmap(draw)(jnp.arange(len(scores)), lengths, kept, tokens)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def step(config: Config, sampling: Sampling, params: Params, cache: Cache, batch: Batch) -> Any:
    cache, scores = forward(config, params, cache, batch)
    return cache, sample(scores, sampling, batch.key_lengths)


class Sequences:
    """The cache, and which of its pages each sequence has taken as it grew."""

    def __init__(self, config: Config, params: Params, longest: Sequence[int]) -> None:
        # Powers of two, so that other lengths mostly find their programs compiled.
        needed = [-(-length // PAGE_SIZE) for length in longest]
        pages, table_width = (1 << (count - 1).bit_length() for count in (sum(needed), max(needed)))
        self.page_table = np.zeros((len(longest), table_width), np.int32)
        self.lengths = np.zeros(len(longest), np.int32)
        self.pages_taken = 0

        dtype, layer = params["embedding"].dtype, params["layers"][0]["attention"]["k"]
        x = jax.ShapeDtypeStruct((1, params["embedding"].shape[1]), dtype)
        key_heads = jax.eval_shape(llama.linear, layer, x).shape[1] // config.head_dim
        empty = partial(jnp.zeros, (pages, PAGE_SIZE, key_heads, config.head_dim), dtype)
        self.cache: Cache = [(empty(), empty()) for _ in params["layers"]]

    def extended(self, new_tokens: Sequence[Sequence[int]], size: int) -> Batch:
        """Finds slots for each sequence's new tokens. The batch is padded to `size` tokens."""
        tokens, positions = np.zeros((2, size), np.int32)
        slots = np.full(size, -1, np.int32)
        index = 0
        for sequence, its_tokens in enumerate(new_tokens):
            for token in its_tokens:
                entry, row = divmod(self.lengths[sequence], PAGE_SIZE)
                if row == 0:
                    self.page_table[sequence, entry] = self.pages_taken
                    self.pages_taken += 1
                tokens[index], positions[index] = token, self.lengths[sequence]
                slots[index] = self.page_table[sequence, entry] * PAGE_SIZE + row
                self.lengths[sequence] += 1
                index += 1
        counts = np.array([len(its_tokens) for its_tokens in new_tokens], np.int32)
        return Batch(tokens, positions, slots, self.page_table.copy(), self.lengths.copy(), counts)


def generate(
    config: Config,
    params: Params,
    prompts: Sequence[Sequence[int]],
    longest: Sequence[int],
    sampling: Sampling,
    stop_tokens: Collection[int] = (),
) -> Iterator[tuple[int, int | None]]:
    """Yields a sequence's number with each of its new tokens, and with None when it has ended.

    A sequence ends before a stop token, or when it has `longest` tokens with its prompt.
    """
    sequences = Sequences(config, params, longest)
    unread = [list(prompt) for prompt in prompts]
    while any(unread):
        size = CHUNK if max(map(len, unread)) > 1 else len(prompts)
        new_tokens, room = [], size
        for tokens in unread:
            new_tokens.append(tokens[:room])
            room -= len(new_tokens[-1])
            del tokens[: len(new_tokens[-1])]
        batch = sequences.extended(new_tokens, size)
        sequences.cache, drawn = step(config, sampling, params, sequences.cache, batch)

        for sequence, token in enumerate(drawn.tolist()):
            if unread[sequence] or not new_tokens[sequence]:
                continue
            if token not in stop_tokens:
                yield sequence, token
            if token in stop_tokens or sequences.lengths[sequence] + 1 >= longest[sequence]:
                yield sequence, None
            else:
                unread[sequence].append(token)
