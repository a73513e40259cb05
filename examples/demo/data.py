"""A text as bytes, and the part of it that is held out."""

from pathlib import Path

import numpy as np

from common import corpus

CONTEXT = 64
LEAST_BYTES = 1290  # The last tenth is held out, and must fill about two windows.
MOST_HELD_OUT_WINDOWS = 256


def read_text(path: Path | None) -> np.ndarray:
    text = corpus.read_string(path, errors="surrogateescape")
    data = np.frombuffer(text.encode("utf-8", "surrogateescape"), np.uint8)
    if len(data) < LEAST_BYTES:
        problem = f"is too short: {len(data)} bytes" if len(data) else "is empty"
        raise ValueError(f"{path} {problem}, and training needs at least {LEAST_BYTES} bytes")
    return data


def hold_out(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first nine tenths, and evenly spaced windows of the rest."""
    training, rest = np.split(data, [len(data) - len(data) // 10])
    return training, corpus.spaced_windows(rest, CONTEXT, MOST_HELD_OUT_WINDOWS)


def unigram_bits_per_byte(training: np.ndarray, batch: np.ndarray) -> float:
    """The loss of guessing from the training text's byte counts, each raised by one."""
    counts = np.bincount(training, minlength=256) + 1
    return float(-np.log2(counts / counts.sum())[batch[:, 1:]].mean())
