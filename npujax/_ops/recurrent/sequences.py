"""The two ways in which an array holds sequences: as `[B, L]`, or packed as `[T]` with lengths."""

from typing import Any

from npujax._core import checks
from npujax._core.checks import Array


def checked_lengths(lengths: Any, name: str, array: Array, *own_axes: str) -> Array | None:
    """`own_axes` names the axes of `array` that follow the tokens'."""
    if lengths is None:
        checks.rank(f"without lengths, {name}", array, "B", "L", *own_axes)
        return None
    checks.rank(f"with lengths, {name}", array, "T", *own_axes)
    return checks.lengths("lengths", lengths, array.shape[0], name)


def count_of(array: Array, lengths: Array | None) -> int:
    return array.shape[0] if lengths is None else lengths.shape[0]
