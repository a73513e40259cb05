"""Kahan summation for updates that are too small for their parameter's dtype."""

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._core.checks import Array
from npujax._ops.adam.formula import lost_in_rounding, rounded_to


def compensation_dtype(param: Array) -> np.dtype:
    """The parameter's own, except that what float16 loses is too small for float16."""
    return checks.compute_dtype(param) if param.dtype == np.float16 else checks.dtype_of(param)


def compensate(
    param: jax.Array, update: jax.Array, compensation: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """An update in `dtype`, and the compensation once `optax.apply_updates` has added it."""
    start = param.astype(update.dtype)
    wanted = update + compensation.astype(update.dtype)
    # An update that lands on a value of the parameter's dtype, so that it matters little whether
    # XLA rounds the sum.
    target = rounded_to(start + wanted, param.dtype)
    given = rounded_to(jnp.where(jnp.isinf(start), wanted, target - start), dtype)
    reached = rounded_to(start + given, param.dtype)
    lost = lost_in_rounding(start, wanted, reached)
    return given.astype(dtype), lost.astype(compensation.dtype)
