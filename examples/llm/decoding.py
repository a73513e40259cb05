"""Runs `llama.py` on several sequences at once, a token at a time, with a paged cache.

A size of cache needs two programs: one that reads a chunk of the prompts, and one for the steps.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax
from llm import llama
from llm.llama import Config, Weights
from llm.sampling import Sampling, sample

PAGE_SIZE, CHUNK = 16, 256
LEAST_PAGES = 64  # So that most runs have one size of cache, and find their programs compiled.
# JAX takes a millisecond to start a program with so many arrays. A small model takes several steps
# in each call, which together read at most so many bytes of weights, so that its text still flows.
MOST_STEPS, MOST_BYTES_IN_A_CALL = 8, 2**31

Cache = list[tuple[jax.Array, jax.Array]]  # Each layer's pages of keys and of values.
Event = tuple[int, int | None]  # A sequence's number, and its new token or None at its end.


class Batch(NamedTuple):
    """The sequences' new tokens, end to end, and then padding."""

    tokens: Any
    positions: Any
    slots: Any
    page_table: Any
    key_lengths: Any
    query_lengths: Any
    seen: Any  # `[sequences, vocabulary]`: whether a sequence has that token.


def forward(
    config: Config, weights: Weights, cache: Cache, batch: Batch
) -> tuple[Cache, jax.Array]:
    """The cache with the new tokens in it, and the scores for each sequence's next token."""
    written: Cache = []

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        key_pages, value_pages = cache[len(written)]
        key_pages = npujax.write_pages(key_pages, key[0], batch.slots)
        value_pages = npujax.write_pages(value_pages, value[0], batch.slots)
        written.append((key_pages, value_pages))
        where = batch.page_table, batch.key_lengths, batch.query_lengths
        return npujax.paged_attention(query[0], key_pages, value_pages, *where, **options)

    x = llama.hidden(config, weights, batch.tokens[None], llama.Context(batch.positions, attend))
    last_tokens = jnp.cumsum(batch.query_lengths) - 1
    return written, llama.head(config, weights, x[0, last_tokens]).astype(jnp.float32)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def step(
    config: Config, weights: Weights, cache: Cache, batch: Batch, sampling: Sampling, seed: Any
) -> tuple[Cache, jax.Array]:
    def key_of(sequence: jax.Array, length: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), sequence), length)

    cache, scores = forward(config, weights, cache, batch)
    keys = jax.vmap(key_of)(jnp.arange(len(scores)), batch.key_lengths)
    return cache, sample(scores, sampling, batch.seen, keys)


def following(batch: Batch, drawn: jax.Array) -> Batch:
    """After a batch of single tokens, the one in which its sequences read what they drew."""
    is_active = batch.query_lengths > 0
    owners = jnp.argsort(~is_active, stable=True)  # The sequence of each token.
    positions = batch.key_lengths[owners]
    pages = batch.page_table[owners, positions // PAGE_SIZE]
    return batch._replace(
        tokens=drawn[owners],
        positions=positions,
        slots=jnp.where(is_active[owners], pages * PAGE_SIZE + positions % PAGE_SIZE, -1),
        key_lengths=batch.key_lengths + batch.query_lengths,
        seen=batch.seen.at[jnp.arange(len(drawn)), drawn].max(is_active),
    )


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def steps(
    config: Config, weights: Weights, cache: Cache, batch: Batch, count: Any, *drawing: Any
) -> tuple[Cache, jax.Array]:
    """`count` of `step` in a row. Each sequence's tokens are the first of its `MOST_STEPS`."""

    def one_step(number: jax.Array, carry: tuple) -> tuple:
        cache, batch, all_drawn = carry
        # Otherwise XLA would widen the whole embedding before the loop, to look up a few rows.
        embedding, batch = jax.lax.optimization_barrier((weights.embedding, batch))
        cache, drawn = step(config, weights._replace(embedding=embedding), cache, batch, *drawing)
        return cache, following(batch, drawn), all_drawn.at[:, number].set(drawn)

    nothing = jnp.zeros((len(batch.tokens), MOST_STEPS), jnp.int32)
    cache, _, all_drawn = jax.lax.fori_loop(0, count, one_step, (cache, batch, nothing))
    return cache, all_drawn


def _pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


def _rounded_up(pages: int) -> int:
    return max(LEAST_PAGES, 1 << (pages - 1).bit_length())


class Sequences:
    """The cache, and for each sequence the tokens that are in it and the pages that they fill."""

    def __init__(self, config: Config, weights: Weights, count: int) -> None:
        self.config, self.weights = config, weights
        self.tokens: list[list[int]] = [[] for _ in range(count)]
        self.seen = np.zeros((count, len(weights.embedding)), bool)
        self.page_table = np.zeros((count, 0), np.int32)
        self.free_pages: list[int] = []
        shape, dtype = (0, PAGE_SIZE, config.key_heads, config.head_dim), weights.embedding.dtype
        self.cache: Cache = [(jnp.zeros(shape, dtype),) * 2 for _ in weights.layers]
        size = sum(array.nbytes for array in jax.tree.leaves(weights))
        self.most_steps = min(max(MOST_BYTES_IN_A_CALL // size, 1), MOST_STEPS)

    def make_room(self, lengths: Sequence[int]) -> None:
        """The cache and the table grow by powers of two, until sequences so long would fit."""
        needed, pages = list(map(_pages_for, lengths)), len(self.cache[0][0])
        if sum(needed) > pages:
            more = _rounded_up(sum(needed)) - pages
            self.free_pages[:0] = reversed(range(pages, pages + more))
            for layer, pair in enumerate(self.cache):
                keys, values = (jnp.pad(old, [(0, more), *[(0, 0)] * 3]) for old in pair)
                self.cache[layer] = keys, values
        if max(needed) > (width := self.page_table.shape[1]):
            more = _rounded_up(max(needed)) - width
            self.page_table = np.pad(self.page_table, [(0, 0), (0, more)])

    def cut(self, sequence: int, length: int) -> None:
        """It keeps its first `length` tokens, and gives back the pages of the others."""
        tokens = self.tokens[sequence]
        unused = self.page_table[sequence, _pages_for(length) : _pages_for(len(tokens))]
        self.free_pages += reversed(unused.tolist())
        del tokens[length:]
        self.seen[sequence] = False
        self.seen[sequence, tokens] = True

    def extended(self, new_tokens: Sequence[Sequence[int]], size: int) -> Batch:
        """Finds slots for each sequence's new tokens. The batch is padded to `size` tokens."""
        counts = np.array([len(own) for own in new_tokens], np.int32)
        lengths = counts + np.array([len(own) for own in self.tokens], np.int32)
        self.make_room(lengths.tolist())
        tokens, positions = np.zeros((2, size), np.int32)
        slots = np.full(size, -1, np.int32)
        index = 0
        for sequence, own in enumerate(new_tokens):
            for position, token in enumerate(own, len(self.tokens[sequence])):
                entry, row = divmod(position, PAGE_SIZE)
                if row == 0:
                    self.page_table[sequence, entry] = self.free_pages.pop()
                tokens[index], positions[index] = token, position
                slots[index] = self.page_table[sequence, entry] * PAGE_SIZE + row
                self.tokens[sequence].append(token)
                self.seen[sequence, token] = True
                index += 1
        table, seen = self.page_table.copy(), self.seen.copy()
        return Batch(tokens, positions, slots, table, lengths, counts, seen)

    def advance(self, batch: Batch, sampling: Sampling, seed: int = 0) -> list[int]:
        """Puts the batch in the cache, and draws each sequence's next token."""
        arguments = self.cache, batch, sampling, np.uint32(seed)
        self.cache, drawn = step(self.config, self.weights, *arguments)
        return drawn.tolist()

    def run_on(
        self, batch: Batch, count: int, sampling: Sampling, seed: int = 0
    ) -> list[list[int]]:
        """The same for a batch of single tokens, after which each sequence draws `count`."""
        # The tokens to come are not known yet, but their pages must be in the table.
        unknown = [[0] * (count - 1) * int(length) for length in batch.query_lengths]
        table = self.extended(unknown, count * len(unknown)).page_table
        arguments = batch._replace(page_table=table), np.int32(count), sampling, np.uint32(seed)
        self.cache, drawn = steps(self.config, self.weights, self.cache, *arguments)
        answers = np.asarray(drawn)[:, :count].tolist()
        for sequence in np.flatnonzero(batch.query_lengths).tolist():
            tokens = self.tokens[sequence]
            tokens[len(tokens) - (count - 1) :] = answers[sequence][:-1]
            self.cut(sequence, len(tokens))  # It notes which tokens the sequence has.
        return answers


class Rules(NamedTuple):
    """An answer ends before a stop token, at `most_new_tokens`, or when it fills the `context`."""

    sampling: Sampling
    seed: int
    stop_tokens: Collection[int]
    most_new_tokens: int
    context: int


def generate(
    sequences: Sequences, prompts: Sequence[Sequence[int]], rules: Rules, keeps_pages: bool = False
) -> Iterator[Event]:
    """Answers a prompt in each sequence. What the cache holds of a prompt is not read again.

    A sequence gives its pages back as it ends, unless it `keeps_pages` for a later turn.
    """
    unread = []
    for sequence, prompt in enumerate(prompts):
        # The last token is read in any case, for its scores.
        known = len(os.path.commonprefix([sequences.tokens[sequence], list(prompt[:-1])]))  # noqa: RUF071
        sequences.cut(sequence, known)
        unread.append(list(prompt[known:]))
    longest = [min(len(prompt) + rules.most_new_tokens, rules.context) for prompt in prompts]
    # Growing later would compile again, but a high limit is no reason to take its memory now.
    likely = [min(len(prompt) + CHUNK, most) for prompt, most in zip(prompts, longest, strict=True)]
    sequences.make_room(likely)

    while any(unread):
        is_reading = max(map(len, unread)) > 1
        size = CHUNK if is_reading else len(prompts)
        new_tokens, room = [], size
        for tokens in unread:
            new_tokens.append(tokens[:room])
            room -= len(new_tokens[-1])
            del tokens[: len(new_tokens[-1])]
        batch = sequences.extended(new_tokens, size)
        if is_reading:
            drawn = [[token] for token in sequences.advance(batch, rules.sampling, rules.seed)]
        else:
            remaining = (longest - batch.key_lengths)[batch.query_lengths > 0]
            count = int(remaining.min().clip(1, sequences.most_steps))
            drawn = sequences.run_on(batch, count, rules.sampling, rules.seed)

        for sequence, tokens in enumerate(drawn):
            if unread[sequence] or not new_tokens[sequence]:
                continue
            answer = list(takewhile(lambda token: token not in rules.stop_tokens, tokens))
            yield from ((sequence, token) for token in answer)
            if answer == tokens and len(sequences.tokens[sequence]) + 1 < longest[sequence]:
                unread[sequence].append(tokens[-1])
                continue
            if not keeps_pages:
                sequences.cut(sequence, 0)
            yield sequence, None
