"""Matrix products that accumulate in at least float32."""

import jax
from jax import lax

from npujax._core import checks
from npujax._core.sharding import explicit_out_sharding

Axes = tuple[tuple[int, ...], tuple[int, ...]]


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
