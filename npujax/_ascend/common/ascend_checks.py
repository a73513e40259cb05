"""Checks of arguments that only Ascend's names have. `_core/checks.py` has the others."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from npujax._core.checks import (
    Array,
    flag,
    is_traced,
    lengths,
    naturals,
    rank,
    require_array,
    whole,
)

_ZERO = np.float32(0)


def is_staging() -> bool:
    """Whether JAX is recording a program to run later, as `jit` does and `grad` does not."""
    # This operation compiles nothing. Its result is traced only if that of every operation is.
    return is_traced(checkpoint_name(_ZERO, "probe"))


def require_dtype(name: str, value: Any, *dtypes: str) -> None:
    require_array(name, value)
    if value.dtype.name not in dtypes or not value.dtype.isnative:
        raise TypeError(f"{name} must have dtype {' or '.join(dtypes)}, got {value.dtype}")


def require_mode(name: str, value: Any, *implemented: int) -> int:
    """One of Ascend's modes, of which npujax has only some."""
    mode = whole(name, value)
    if mode not in implemented:
        modes = " and ".join(map(str, implemented))
        raise NotImplementedError(f"{name}={mode} is not implemented, only {modes}")
    return mode


def none_if_empty(value: Any) -> Any:
    """Ascend's operators take an empty list for an absent one."""
    return None if isinstance(value, list | tuple) and not value else value


def out_of_scope(**arguments: Any) -> None:
    """Arguments of Ascend's that must be left as None."""
    for name, value in arguments.items():
        if none_if_empty(value) is not None:
            raise NotImplementedError(f"{name} is not implemented in npujax, and must be None")


def required(**arguments: Any) -> None:
    """Arguments that Ascend's signature lets be None, and its operator does not."""
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} is required, and must not be None")


def are_both_given(**pair: Any) -> bool:
    """Of two optional arguments that go together. One without the other is an error."""
    first, second = (value is not None for value in pair.values())
    if first != second:
        raise ValueError(f"{' and '.join(pair)} must both be given, or neither")
    return first


def optional_flag(name: str, value: Any) -> bool:
    """Upstream's flags may be None, which is false."""
    return value is not None and flag(name, value)


def between_ends(name: str, ends: Array) -> Array:
    """The lengths of consecutive runs, from their cumulative ends. Concrete ends must not fall."""
    if is_traced(ends):
        return jnp.diff(ends, prepend=np.int32(0))
    counts = np.diff(ends, prepend=np.int32(0))
    if (counts < 0).any():
        raise ValueError(f"{name} holds cumulative ends, which must not fall, got {ends}")
    return counts


def as_counts(name: str, value: Any, are_ends: bool) -> Array:
    """The sizes of groups, from their cumulative ends or from their counts."""
    entries = naturals(name, value)
    rank(name, entries, "G")
    return between_ends(name, entries) if are_ends else entries


def group_sizes(name: str, value: Any, are_ends: bool, rows: int, of: str) -> Array:
    """The same, where there must be a group, and they must fit in `rows`."""
    counts = as_counts(name, value, are_ends)
    if counts.size == 0:
        raise ValueError(f"{name} must have at least one group")
    return lengths(name, counts, rows, of)


def between_starts(name: str, value: Any) -> Array:
    """The same from running totals that begin with 0. A traced one that does not gives all -1."""
    starts = naturals(name, value)
    rank(name, starts, "B + 1")
    if starts.size == 0 or (not is_traced(starts) and starts[0] != 0):
        raise ValueError(f"{name} holds running totals, and must start with 0, got {starts}")
    counts = between_ends(name, starts[1:])
    return jnp.where(starts[0] == 0, counts, -1) if is_traced(starts) else counts
