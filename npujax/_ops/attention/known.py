"""What is known of an attention call when it compiles, so that a form may skip work or decline."""

import math
from typing import Any, NamedTuple

import jax
from jax import lax

from npujax._core import checks
from npujax._core.products import resolve_precision
from npujax._core.soft_cap import checked_cap
from npujax._dispatch import gpu


class Band(NamedTuple):
    """How far a query sees before and after its diagonal, as the caller says. None is no limit."""

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False


class Window(NamedTuple):
    """Query `i` sees no key before `i - left` or after `i + right`. None is no limit."""

    left: int | None = None
    right: int | None = None
    is_exact: bool = False  # Whether it sees every key in between that the mask and bias allow.


class Known(NamedTuple):
    precision: lax.PrecisionLike
    window: Window
    scale: float | None  # It is None on a CPU, so that another value compiles nothing there.
    soft_cap: float | None


def known_of(window: Window, scale: Any, logits_soft_cap: Any = None) -> Known:
    """`scale` is a checked number, and `logits_soft_cap` is as the user gave it."""
    # A library's scale is static. A traced one costs a pass over the query, and a rounding of it.
    is_static = not isinstance(scale, jax.Array) and 0 < scale < math.inf
    static_scale = float(scale) if is_static and gpu.compute_capability() else None
    return Known(resolve_precision(None), window, static_scale, checked_cap(logits_soft_cap))


def dense_window(band: Band, queries: Any, keys: Any) -> Window:
    """For sequences that fill their arrays."""
    if not checks.is_static(queries, keys):
        return Window()
    shift = keys - queries if band.bottom_right else 0
    left = None if band.left is None else band.left - shift
    right = None if band.right is None else band.right + shift
    # A limit that hides nothing is left out, so that all such calls share one program.
    if left is not None and left >= queries - 1:
        left = None
    if right is not None and right >= keys - 1:
        right = None
    return Window(left, right, is_exact=True)
