"""Tokenizes a long text in pieces. In one call, a tokenizer takes 170 bytes for each byte."""

from typing import Any

import numpy as np
from tqdm import tqdm

PIECE = 100_000  # Characters.
REACH = 1000  # How far a character is taken to have an effect on the tokens around it.


def tokenized(tokenizer: Any, text: str) -> np.ndarray:
    """The tokens of `tokenizer.encode(text)`."""

    def tokens_of(start: int, stop: int) -> list[int]:
        return tokenizer.encode(text[start:stop], add_special_tokens=False, verbose=False)

    def is_between_tokens(place: int) -> bool:
        before = tokens_of(place - REACH, place)
        return tokens_of(place - REACH, place + REACH)[: len(before)] == before

    opening, closing = _special_tokens(tokenizer)
    pieces, start = [opening], 0
    with tqdm(desc="reading", total=len(text), unit_scale=True, leave=False, delay=1) as bar:
        while start < len(text):
            stop = next(filter(is_between_tokens, range(start + PIECE, len(text))), len(text))
            # Some tokenizers put a space before a text, so a piece is read after its context.
            context = max(0, start - REACH)
            tokens = tokens_of(context, stop)[len(tokens_of(context, start)) :]
            pieces.append(np.array(tokens, np.int32))
            bar.update(stop - start)
            start = stop
    return np.concatenate([*pieces, closing])


def _special_tokens(tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those that it puts before any text, and after it."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    tokens = np.array(encoding["input_ids"], np.int32)
    (own,) = np.nonzero(np.array(encoding["special_tokens_mask"]) == 0)
    return tokens[: own[0]], tokens[own[-1] + 1 :]
