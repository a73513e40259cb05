"""What `finetune.py` trains on: windows of a text, or packs of conversations."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from common import corpus
from llm.llama import Pack
from llm.pretrained import Pretrained
from llm.tuning import conversations, texts
from llm.tuning.records import File

MOST_HELD_OUT_BATCHES, PROMPT_TOKENS = 16, 16

Batch = np.ndarray | Pack  # The first is windows.


class Data(NamedTuple):
    batches: Callable[[], Iterator[Batch]]  # They have no end, and are the same at each call.
    batches_in_a_reading: float
    held_out: list[Batch]
    prompt: np.ndarray  # From what is held out.


def of_text(file: File, model: Pretrained, batch: int, length: int, seed: int) -> Data:
    tokens, window = texts.tokenized(model.tokenizer, file.text()), length + 1
    if len(tokens) < 2 * window:
        raise ValueError(
            f"{corpus.name_of(file.path)} is too short: {len(tokens)} tokens,"
            f" and --length {length} needs {2 * window}"
        )
    model.check_token(tokens.max())
    training, rest = np.split(tokens, [len(tokens) - max(window, len(tokens) // 10)])
    held_out = corpus.spaced_windows(rest, length, MOST_HELD_OUT_BATCHES)

    def batches() -> Iterator[Batch]:
        random = np.random.default_rng(seed)
        while True:
            starts = random.integers(len(training) - length, size=batch)
            yield corpus.windows(training, starts, length)

    in_a_reading = len(training) / (batch * length)
    return Data(batches, in_a_reading, list(held_out[:, None]), held_out[0, :PROMPT_TOKENS])


def of_conversations(file: File, model: Pretrained, batch: int, length: int, seed: int) -> Data:
    if not model.tokenizer.chat_template:
        raise ValueError(f"{model.source} has no chat template, which conversations need")
    kept = conversations.read(file, model.tokenizer, length)
    if len(kept) < 2:
        raise ValueError(
            f"{file.path} has {len(kept)} conversations with an answer to learn within --length"
            f" {length}, and needs 2, since one is held out"
        )
    model.check_token(max(conversation.tokens.max() for conversation in kept))
    count = max(1, len(kept) // 10)
    training, rest = kept[:-count], kept[-count:]
    held_out = itertools.islice(conversations.packs(rest, length), MOST_HELD_OUT_BATCHES)

    def batches() -> Iterator[Batch]:
        random = np.random.default_rng(seed)
        while True:  # Each reading has an order of its own.
            shuffled = (training[index] for index in random.permutation(len(training)))
            yield from conversations.packs(shuffled, batch * length)

    in_a_reading = sum(len(conversation.tokens) for conversation in training) / (batch * length)
    return Data(batches, max(1, in_a_reading), list(held_out), rest[0].prompt())
