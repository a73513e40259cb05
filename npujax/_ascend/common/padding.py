"""How a family says that an operator may be padded, so that new lengths share a compilation.

A padded call, with its results cut back, must give the plain call's results and gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Varying:
    """Neighbouring axes of these `sizes`, which become one axis of at least the length `least`."""

    sizes: Sequence[int]
    least: int = 128


class Flat(NamedTuple):
    """One axis that is `[outer, varying, inner]`, flattened."""

    outer: int
    varying: Varying
    inner: int


# An array's axes from the first. None, and each axis past the end, is left alone. So is an axis of
# 1 where a longer one would be padded: it broadcasts.
Layout = tuple[Varying | Flat | None, ...]


@dataclass(frozen=True)
class Padding:
    """One call's padding. What has no layout is not padded.

    Attributes:
        arguments: The layouts of arguments by name, and for a list of arrays a list of layouts.
        results: The same for the results, by their names in `Schema.results`.
        fills: What is appended to an argument or a named result, where that is not 0.
        changes: Other values for arguments. An array among them is padded like the one it replaces.
    """

    arguments: Mapping[str, Layout | list[Layout]]
    results: Mapping[str, Layout | list[Layout]]
    fills: Mapping[str, float] = field(default_factory=dict)
    changes: Mapping[str, Any] = field(default_factory=dict)


def by_token(
    token_shape: Sequence[int],
    *,
    arguments: Sequence[str],
    results: Sequence[str],
    fills: Mapping[str, float] | None = None,
) -> Padding:
    """For a call in which the `arguments` and `results` with these names begin with the tokens."""
    rows: Layout = (Varying(token_shape),)
    return Padding(dict.fromkeys(arguments, rows), dict.fromkeys(results, rows), fills or {})
