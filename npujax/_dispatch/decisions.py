"""`explain`: which form each pass of a program takes, and why the faster ones declined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from npujax._dispatch.derivatives import of_leaves

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref


class Decision(NamedTuple):
    operator: str
    form: str
    reasons: tuple[str, ...]  # A sentence for each faster form that declined.

    def __str__(self) -> str:
        because = f", because {'; '.join(self.reasons)}" if self.reasons else ""
        return f"{self.operator}: {self.form}{because}"


class Record:
    """A lowering adds to it. Each new one is a new key in `jit`'s cache, so nothing is skipped."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []

    def add(self, decision: Decision) -> None:
        if decision not in self.decisions:
            self.decisions.append(decision)


recording: Any = jax.make_user_context(None)


def lower_and_record(
    f: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Any, list[Decision]]:
    record = Record()
    with recording(record):
        if isinstance(f, jax.stages.Wrapped):
            return f.lower(*args, **kwargs), record.decisions
        return _lower_with_static_options(f, args, kwargs), record.decisions


def _lower_with_static_options(f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Only the arrays are traced. `f` gets the rest as it would in a plain call."""
    leaves = jax.tree.leaves((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]
    of_arrays, arrays = of_leaves(lambda args, kwargs: f(*args, **kwargs), (args, kwargs), places)
    return jax.jit(of_arrays).lower(*arrays)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Decision]:
    """Prints how each operator that `f` calls would be computed, and why not in a faster way.

    It traces and lowers `f` for the arguments' devices, and neither compiles nor runs it. A
    backward pass has a line of its own. Calls that come to the same line share one.

    Args:
        f: An operator, or a function that calls some. A jitted one keeps its own static arguments.
        *args: Its arguments. A `jax.ShapeDtypeStruct` may stand for an array. The arrays are
            traced, and whatever else there is, such as a flag or a Python number, is static.
        **kwargs: Its keyword arguments, which are treated alike.

    Returns:
        A named tuple for each line, with the `operator`, the `form` that would run, and the
        `reasons` of the faster forms that declined.

    Raises:
        TypeError: `f` cannot be traced with these arguments. Any error of `f` passes through.

    Examples:
        >>> import jax.numpy as jnp, npujax
        >>> with npujax.kernels(False):
        ...     (decision,) = explain(npujax.rms_norm, jnp.ones((2, 4)), jnp.ones(4))
        rms_norm: formula, because the CPU's kernel is switched off
        >>> decision.form
        'formula'
    """
    _, decisions = lower_and_record(f, *args, **kwargs)
    for decision in decisions:
        print(decision)
    return decisions
