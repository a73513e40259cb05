"""Tokenizes a file's conversations, and packs them for training."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from common.command import note
from llm.llama import Pack
from llm.tuning import answers
from llm.tuning.messages import ROLES, dialogue_of
from llm.tuning.records import File, at

IGNORED = -100
_OPEN_PACKS = 16  # A conversation goes into the first of so many packs that has room for it.


class Conversation(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray  # For each token.

    def prompt(self) -> np.ndarray:
        """The tokens before the first answer."""
        return self.tokens[: self.is_answer.argmax()]


def read(file: File, tokenizer: Any, length: int) -> list[Conversation]:
    """Each one's first `length + 1` tokens. Those that then have no answer are left out."""
    kept, count, too_long = [], 0, 0
    roles: set[str] = set()
    for place, record in tqdm(file.records(), "reading", leave=False, delay=1):
        with at(place):
            dialogue = dialogue_of(record)
            tokens, is_answer = answers.tokenized(tokenizer, dialogue, length + 2)
            is_answer[:1] = False  # Nothing predicts the first token.
            is_cut = len(tokens) > length + 1
            if dialogue.learned and not is_cut and not is_answer.any():
                raise ValueError("the model's chat template gives the assistant no token")
        conversation = Conversation(tokens[: length + 1], is_answer[: length + 1])
        if conversation.is_answer.any():
            kept.append(conversation)
        roles.update(message["role"] for message in dialogue.messages)
        count, too_long = count + 1, too_long + is_cut

    if too_long:
        note(f"{too_long} of {count} conversations are cut to --length {length}.")
    if left_out := count - len(kept):
        note(f"{left_out} of {count} conversations have no answer to learn, and are left out.")
    if others := sorted(roles - ROLES):
        note(f"These roles are not the assistant's, and are not learned: {others[:10]}")
    return kept


def packs(conversations: Iterable[Conversation], size: int) -> Iterator[Pack]:
    """Each has room for `size` tokens. A conversation's last token is only a label."""

    def used(group: list[Conversation]) -> int:
        return sum(len(conversation.tokens) - 1 for conversation in group)

    groups: list[list[Conversation]] = []
    for conversation in conversations:
        group = next((g for g in groups if used([*g, conversation]) <= size), None)
        if group is None:
            groups.append([conversation])
        else:
            group.append(conversation)
        if len(groups) > _OPEN_PACKS:
            yield _pack(groups.pop(0), size)
    for group in groups:
        yield _pack(group, size)


def _pack(conversations: list[Conversation], size: int) -> Pack:
    tokens, positions, lengths = np.zeros((3, size), np.int32)
    labels, start = np.full(size, IGNORED, np.int32), 0
    for index, (own, is_answer) in enumerate(conversations):
        lengths[index] = length = len(own) - 1
        place = slice(start, start + length)
        tokens[place], positions[place] = own[:-1], np.arange(length)
        labels[place] = np.where(is_answer[1:], own[1:], IGNORED)
        start += length
    return Pack(tokens, labels, positions, lengths)
