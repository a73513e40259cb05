"""Reads a JSONL file of conversations, and packs them for training."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import corpus
from tokenizers import Tokenizer
from tqdm import tqdm

from llm.llama import Pack
from llm.tuning.answers import Messages, Template

SUFFIXES = ".jsonl", ".ndjson", ".json"
IGNORED = -100
_OPEN_PACKS = 16  # A conversation goes into the first of so many packs that has room for it.


class Conversation(NamedTuple):
    tokens: np.ndarray
    is_answer: np.ndarray  # For each token.

    def prompt(self) -> np.ndarray:
        """The tokens before the first answer."""
        return self.tokens[: self.is_answer.argmax()]


def read(path: Path, template: Template, tokenizer: Tokenizer) -> list[Conversation]:
    # `splitlines` would also split at characters that a JSON string may hold.
    lines = corpus.read_string(path, errors="strict").split("\n")
    conversations = []
    for number, line in enumerate(tqdm(lines, "reading", leave=False, delay=1), 1):
        try:
            if line.strip():
                conversations.append(_tokenized(line, template, tokenizer))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return conversations


def _tokenized(line: str, template: Template, tokenizer: Tokenizer) -> Conversation:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}, at column {error.colno}") from None
    json.dumps(record, ensure_ascii=False).encode()  # JSON can spell what is not a character.
    messages, tools = _messages(record), record.get("tools") or None
    if isinstance(tools, str):  # As tables hold them.
        tools = json.loads(tools)
    text, answers = template.with_answers(messages, tools)

    encoding = tokenizer.encode(text, add_special_tokens=False)
    # A token belongs where it ends, since an answer's first may begin with the prompt's last space.
    ends = np.array([end for _, end in encoding.offsets], int)
    is_answer = np.zeros(len(ends), bool)
    for start, stop in answers:
        is_answer |= (start < ends) & (ends <= stop)
    is_answer[:1] = False  # Nothing predicts the first token.
    if not is_answer.any():
        raise ValueError("the chat template gives the assistant no token")
    return Conversation(np.array(encoding.ids, np.int32), is_answer)


def _messages(record: Any) -> Messages:
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError('it must be an object with a list of "messages"')
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise ValueError(f'message {number} must be an object with a "role"')
        only_calls_tools = message.get("content") is None and message.get("tool_calls")
        if not (isinstance(message.get("content"), str) or only_calls_tools):
            raise ValueError(f'message {number} must have text as its "content"')
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError('no message has the role "assistant", so there is nothing to learn')
    # Tables that are saved as JSON have a null for each key that only other rows use.
    given = [{k: v for k, v in message.items() if v is not None} for message in messages]
    return [{"content": ""} | message for message in given]


def cut(conversations: list[Conversation], length: int) -> list[Conversation]:
    """Each one's first `length + 1` tokens. Those that then have no answer are left out."""
    shortened = (
        Conversation(c.tokens[: length + 1], c.is_answer[: length + 1]) for c in conversations
    )
    return [conversation for conversation in shortened if conversation.is_answer.any()]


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
