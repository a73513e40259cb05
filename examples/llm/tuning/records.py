"""Reads a file to train on: a plain text, or JSON records of texts or of conversations."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import corpus

SUFFIXES = ".jsonl", ".ndjson", ".json"
CONVERSATION_KEYS = "messages", "conversations", "completion"
_SPACE = re.compile(r"\s*")
_OPENS_AN_OBJECT = re.compile(r'\s*\[?\s*\{\s*"')
_KNOWN_KEY = re.compile(r'"(messages|conversations|prompt|instruction|text)"\s*:')

Record = dict[str, Any]


class File:
    """With no path, it is the default text."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.content = path, corpus.read_string(path)
        # A name such as chats.jsonl.txt must not have its JSON learned as a text.
        looks_like_records = _OPENS_AN_OBJECT.match(self.content) and _KNOWN_KEY.search(
            self.content
        )
        self.has_records = bool(path and (path.suffix.lower() in SUFFIXES or looks_like_records))
        self.has_conversations = False
        if self.has_records:
            _, first = next(self.records(), ("", {}))
            is_a_conversation = any(key in first for key in CONVERSATION_KEYS)
            self.has_conversations = is_a_conversation or "text" not in first

    def digest(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()[:16]

    def text(self) -> str:
        """A blank line separates the records' texts."""
        if not self.has_records:
            return self.content
        texts = []
        for place, record in self.records():
            if not isinstance(record.get("text"), str):
                raise ValueError(f'{place}: it must have a "text", as the first record has')
            texts.append(record["text"].replace("\r\n", "\n"))
        return "\n\n".join(texts)

    def records(self) -> Iterator[tuple[str, Record]]:
        """Each after the words that say where it is."""
        for line, value in self._values():
            is_list = isinstance(value, list)
            for number, item in enumerate(value if is_list else [value], 1):
                place = f"{self.path}, line {line}" + f", item {number} of the list" * is_list
                with at(place):
                    if not isinstance(item, dict):
                        raise ValueError("a record must be a JSON object")
                    json.dumps(item, ensure_ascii=False).encode()  # JSON can spell non-characters.
                yield place, without_nulls(item)

    def _values(self) -> Iterator[tuple[int, Any]]:
        """The JSON values, one after another, each with the line on which it starts."""
        decoder, content = json.JSONDecoder(), self.content
        line, start, end = 1, 0, 0
        while (space := _SPACE.match(content, end)) and space.end() < len(content):
            line += content.count("\n", start, space.end())
            start = space.end()
            try:
                value, end = decoder.raw_decode(content, start)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"{self.path}, line {line}: it is not JSON: {error}") from None
            yield line, value


def without_nulls(record: Record) -> Record:
    """Tables that are saved as JSON have a null for each key that only other rows use."""
    return {key: value for key, value in record.items() if value is not None}


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where an error is."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
