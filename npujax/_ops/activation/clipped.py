"""`clipped_swiglu`, in plain JAX."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.dispatch import Pass
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.activation.api import halved_axis


@takes_wrapped_arrays
def clipped_swiglu(
    x: Array,
    axis: int = -1,
    *,
    alpha: Number = 1.702,
    limit: Number = 7.0,
    bias: Number = 1.0,
    interleaved: bool = False,
) -> jax.Array:
    """The activation of GPT-OSS, on the first half `a` and the second half `b` of `x`.

        a = min(a, limit)
        y = a * sigmoid(alpha * a) * (clip(b, -limit, limit) + bias)

    Args:
        x: Any shape.
        axis: The one to halve. It is static.
        alpha: The sigmoid's slope.
        limit: The upper limit of `a`, and both limits of `b`.
        bias: What is added to `b`.
        interleaved: `a` is the even elements along the axis, and `b` the odd ones.

    Returns:
        An array like `x`, with that axis halved.

    Raises:
        ValueError: The axis is out of range, or its size is odd.
        TypeError: `x` is not an array of floats, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{clipped_swiglu(jnp.array([1.0, 2.0]))[0]:.5f}")
        2.53739
    """
    axis = halved_axis("axis", axis, "x", x)
    numbers = [
        checks.number("alpha", alpha),
        checks.number("limit", limit),
        checks.number("bias", bias),
    ]
    packed = checks.pack(numbers, checks.compute_dtype(x))
    return _jitted_clipped_swiglu(x, packed, axis, checks.flag("interleaved", interleaved))


def clipped(x: jax.Array, numbers: jax.Array, *, axis: int, interleaved: bool) -> jax.Array:
    alpha, limit, bias = numbers
    wide = x.astype(numbers.dtype)
    if interleaved:
        length = x.shape[axis]
        a, b = (lax.slice_in_dim(wide, min(first, length), None, 2, axis) for first in (0, 1))
    else:
        a, b = jnp.split(wide, 2, axis)
    a = jnp.minimum(a, limit)
    return (a * jax.nn.sigmoid(alpha * a) * (jnp.clip(b, -limit, limit) + bias)).astype(x.dtype)


_clipped = Pass(clipped, name="clipped_swiglu")


@partial(jax.jit, static_argnums=(2, 3))
def _jitted_clipped_swiglu(x: jax.Array, numbers: jax.Array, axis: int, interleaved: bool) -> Any:
    run = partial(_clipped, axis=axis, interleaved=interleaved)
    return automatically_sharded(run, PartitionSpec(*spec_of(x)), *vary_alike((x, numbers)))
