"""The text that the examples train on, and its windows."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def read_string(path: Path | None, errors: str = "strict") -> str:
    if path is None:
        # Topics repeat one another's paragraphs, which would put held-out text in training.
        paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))
    try:
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{path} is not UTF-8, at line {line}: {error}") from None


def name_of(path: Path | None) -> str:
    return path.name.encode(errors="replace").decode() if path else "pydoc_data.topics"


def windows(tokens: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Each has `length` tokens to read, and one more to predict."""
    return tokens[starts[:, None] + np.arange(length + 1)].astype(np.int32)


def spaced_windows(tokens: np.ndarray, length: int, most: int) -> np.ndarray:
    """Evenly spread over the tokens, with no overlap."""
    count = min(most, len(tokens) // (length + 1))
    starts = np.linspace(0, len(tokens) - length - 1, count, dtype=int)
    return windows(tokens, starts, length)
