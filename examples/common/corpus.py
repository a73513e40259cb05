"""The text that the examples train on, and its windows."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

CONTEXT = 64
LEAST_BYTES = 1290  # The last tenth is held out, and must fill about two windows.
MOST_HELD_OUT_WINDOWS = 256


def read_string(path: Path | None, errors: str) -> str:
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


def printable(text: str) -> str:
    """A model can emit any character, including ones that would command a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def read_text(path: Path | None) -> np.ndarray:
    text = read_string(path, errors="surrogateescape")
    data = np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint8)
    if len(data) < LEAST_BYTES:
        problem = f"is too short: {len(data)} bytes" if len(data) else "is empty"
        raise ValueError(f"{path} {problem}, and training needs at least {LEAST_BYTES} bytes")
    return data


def windows(data: np.ndarray, starts: np.ndarray, length: int = CONTEXT) -> np.ndarray:
    return data[starts[:, None] + np.arange(length + 1)].astype(np.int32)


def hold_out(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first nine tenths, and evenly spaced windows of the rest."""
    training, rest = np.split(data, [len(data) - len(data) // 10])
    count = min(MOST_HELD_OUT_WINDOWS, len(rest) // (CONTEXT + 1))
    return training, windows(rest, np.linspace(0, len(rest) - CONTEXT - 1, count, dtype=int))


def unigram_bits_per_byte(training: np.ndarray, batch: np.ndarray) -> float:
    """The loss of guessing from the training text's byte counts, each raised by one."""
    counts = np.bincount(training, minlength=256) + 1
    return float(-np.log2(counts / counts.sum())[batch[:, 1:]].mean())
