"""Matrix products that accumulate in at least float32."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax

from npujax._core import checks
from npujax._core.sharding import explicit_out_sharding

Axes = tuple[tuple[int, ...], tuple[int, ...]]


def resolve_precision(precision: Any) -> lax.PrecisionLike:
    """Read at the call, so that a backward pass traced later has the same precision."""
    if precision is None:
        return jax.default_matmul_precision.value or "highest"
    parts = tuple(precision) if isinstance(precision, list | tuple) else None
    if not all(isinstance(part, Hashable) for part in parts or [precision]):
        raise TypeError(f"precision must be a lax.Precision, its name or a pair, got {precision!r}")
    return precision if parts is None else parts


def product(
    a: jax.Array,
    b: jax.Array,
    summed: Axes,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    *,
    spec: tuple,
) -> jax.Array:
    """The product of arrays of one dtype over the `summed` axes, sharded as `spec` says."""
    return lax.dot_general(
        a,
        b,
        (summed, ((), ())),
        precision,
        preferred_element_type=checks.compute_dtype(a),
        out_sharding=explicit_out_sharding(spec, a, b),
    )
