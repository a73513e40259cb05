"""What `finetune.py` trains on: windows of a text, or packs of conversations."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import corpus
from tokenizers import Tokenizer

from llm.pretrained import Pretrained
from llm.tuning import answers as chat
from llm.tuning import conversations
from llm.tuning.conversations import Conversation

MOST_HELD_OUT_BATCHES, PROMPT_TOKENS = 16, 16

Training = np.ndarray | list[Conversation]  # The first is a text's tokens.


class Data(NamedTuple):
    training: Training
    held_out: Any  # Windows, or packs.
    prompt: np.ndarray  # From what is held out.
    largest_token: int


def holds_conversations(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in conversations.SUFFIXES


def read(args: argparse.Namespace, model: Pretrained, tokenizer: Tokenizer) -> Data:
    if holds_conversations(args.text):
        return _conversations(args, model, tokenizer)
    text = corpus.read_string(args.text, errors="strict")
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    training, held_out = split(tokens, args.length, corpus.name_of(args.text))
    return Data(training, held_out, held_out[0, :PROMPT_TOKENS], tokens.max())


def split(tokens: np.ndarray, length: int, source: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens to train on, and windows of the last tenth, which is held out."""
    window = length + 1
    if len(tokens) < 2 * window:
        raise ValueError(
            f"{source} is too short: {len(tokens)} tokens, and --length {length} needs {2 * window}"
        )
    training, rest = np.split(tokens, [len(tokens) - max(window, len(tokens) // 10)])
    count = min(MOST_HELD_OUT_BATCHES, len(rest) // window)
    starts = np.linspace(0, len(rest) - window, count, dtype=int)
    return training, corpus.windows(rest, starts, length)


def _conversations(args: argparse.Namespace, model: Pretrained, tokenizer: Tokenizer) -> Data:
    template = chat.template_of(model)
    if template is None:
        raise ValueError(f"{model.source} has no chat template, which conversations need")
    whole = conversations.read(args.text, template, tokenizer)
    kept = conversations.cut(whole, args.length)
    if len(kept) < 2:
        raise ValueError(
            f"{args.text} has {len(kept)} conversations with an answer within --length"
            f" {args.length}, and needs 2, since one is held out"
        )
    if too_long := sum(len(conversation.tokens) > args.length + 1 for conversation in whole):
        print(
            f"{too_long} of {len(whole)} conversations are cut to --length {args.length}."
            f" {len(whole) - len(kept)} of those then have no answer, and are left out.",
            file=sys.stderr,
        )
    count = max(1, len(kept) // 10)
    training, rest = kept[:-count], kept[-count:]
    held_out = list(itertools.islice(conversations.packs(rest, args.length), MOST_HELD_OUT_BATCHES))
    largest_token = max(conversation.tokens.max() for conversation in kept)
    return Data(training, held_out, rest[0].prompt(), largest_token)


def batches_in_a_reading(training: Training, args: argparse.Namespace) -> float:
    size = args.batch * args.length
    if isinstance(training, list):
        return max(1, sum(len(conversation.tokens) for conversation in training) / size)
    return len(training) / size


def batches(training: Training, args: argparse.Namespace) -> Iterator[Any]:
    """Without end. Each reading of the conversations has an order of its own."""
    random = np.random.default_rng(args.seed)
    while True:
        if isinstance(training, list):
            shuffled = (training[index] for index in random.permutation(len(training)))
            yield from conversations.packs(shuffled, args.batch * args.length)
        else:
            starts = random.integers(len(training) - args.length, size=args.batch)
            yield corpus.windows(training, starts, args.length)
