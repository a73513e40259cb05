"""Kahan summation for updates that are too small for their parameter's dtype."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Array


def compensation_dtype(param: Array) -> np.dtype:
    """The parameter's own, except that what float16 loses is too small for float16."""
    return _checks.wide_dtype(param) if param.dtype == np.float16 else _checks.dtype_of(param)


@partial(jax.jit, static_argnums=3)
def compensate(
    param: jax.Array, update: jax.Array, owed: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """An update in `dtype`, and what is still `owed` once `optax.apply_updates` has added it."""
    start, wanted = param.astype(update.dtype), update + owed.astype(update.dtype)
    # A step that lands on a value of the parameter's dtype, so that it matters little whether XLA
    # rounds the sum.
    given = _rounded(_rounded(start + wanted, param.dtype) - start, dtype)
    moved = _rounded(start + given, param.dtype) - start
    return given.astype(dtype), (wanted - moved).astype(owed.dtype)


def _rounded(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """`value.astype(dtype).astype(value.dtype)`, which XLA would be free to leave out."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(value, info.nexp, info.nmant)
    if dtype != np.float16:
        return normal
    unit = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(value) < float(info.tiny), jnp.round(value / unit) * unit, normal)
