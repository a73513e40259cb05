"""The rotary embedding in plain JAX."""

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.sharding import broadcast_param_like, gradient_of


def _turned(x: jax.Array, interleaved: bool) -> jax.Array:
    """Each pair `(a, b)` as `(-b, a)`. Its transpose is its negative."""
    if not interleaved:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([-second, first], axis=-1)
    return jnp.stack([-x[..., 1::2], x[..., ::2]], axis=-1).reshape(x.shape)


def rotary(
    x: jax.Array, cos: jax.Array, sin: jax.Array, *, interleaved: bool, transposed: bool
) -> jax.Array:
    """The map is linear in `x`, so its transpose is the backward pass."""
    dtype = checks.compute_dtype(x, cos, sin)
    wide = x.astype(dtype)
    cos, sin = (broadcast_param_like(table.astype(dtype), x) for table in (cos, sin))
    if transposed:
        sin = _swapped(sin, interleaved)
    return (wide * cos + _turned(x, interleaved).astype(dtype) * sin).astype(x.dtype)


def _swapped(sin: jax.Array, interleaved: bool) -> jax.Array:
    """The `s` for which `-turn(x * sin)` is `turn(x) * s`: each pair `(a, b)` as `(-b, -a)`."""
    return _turned(sin, interleaved) * -_turned(jnp.ones_like(sin), interleaved)


def table_gradients(
    grad: jax.Array, x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool
) -> tuple[jax.Array, jax.Array]:
    dtype = checks.compute_dtype(x, cos, sin)
    grad, x = grad.astype(dtype), x.astype(dtype)
    return gradient_of(cos, grad * x), gradient_of(sin, grad * _turned(x, interleaved))
