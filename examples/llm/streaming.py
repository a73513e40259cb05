"""Prints answers as their tokens come."""

from collections.abc import Iterable
from typing import Any

from common.command import printable
from llm.decoding import Event


class Text:
    """A token may be part of a character, and its text may depend on the token before it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._latest: list[int] = []  # The last tokens whose text was given out.
        self._waiting: list[int] = []
        self.whole = ""

    def add(self, token: int | None) -> str:
        """The text that is now certain. After None, that is all the rest."""
        if token is not None:
            self._waiting.append(token)
        before, together = self._decoded(self._latest), self._decoded(self._latest + self._waiting)
        # In some tokenizers a stray byte spoils the characters before it, which are printed by now.
        new = (
            together[len(before) :] if together.startswith(before) else self._decoded(self._waiting)
        )
        if token is not None and (not new or new.endswith("\ufffd")):
            return ""
        self._latest, self._waiting = self._waiting, []
        self.whole += new
        return new

    def _decoded(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return self._tokenizer.decode(tokens, **options)


def stream(events: Iterable[Event], tokenizer: Any, headings: list[str]) -> list[str]:
    """Prints the first answer as it comes, and each later one once those before it have ended."""
    texts = [Text(tokenizer) for _ in headings]
    unprinted, has_ended, current = list(headings), [False] * len(headings), 0
    for sequence, token in events:
        has_ended[sequence] = token is None
        unprinted[sequence] += texts[sequence].add(token) + "\n" * has_ended[sequence]
        while current < len(headings):
            print(printable(unprinted[current]), end="", flush=True)
            unprinted[current] = ""
            if not has_ended[current]:
                break
            current += 1
    return [text.whole for text in texts]
