"""`clipped_swiglu`, in plain JAX."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.passes import Pass
from npujax._ops.activation.api import (
    LAST_AXIS,
    Gated,
    checked_pair,
    halved_axis,
    is_pair,
    split_alike,
)
from npujax._ops.activation.formula import Input


@takes_wrapped_arrays
def clipped_swiglu(
    x: Gated,
    axis: int = LAST_AXIS,
    *,
    alpha: Number = 1.702,
    limit: Number = 7.0,
    bias: Number = 1.0,
    interleaved: bool | None = None,
) -> jax.Array:
    """The activation of GPT-OSS.

        gate = min(gate, limit)
        y    = gate * sigmoid(alpha * gate) * (clip(up, -limit, limit) + bias)

    Args:
        x: The pair `(gate, up)`, of one shape and dtype, or one array that holds both.
        axis: For one array, the axis to halve. It is static.
        alpha: The sigmoid's slope.
        limit: The upper limit of `gate`, and both limits of `up`.
        bias: What is added to `up`.
        interleaved: One array requires it. If it is true, `gate` is the even elements and `up` the
            odd ones, as in GPT-OSS's `gate_up`. Otherwise they are the first and second halves.

    Returns:
        An array like `gate`.

    Raises:
        ValueError: The axis is out of range or has an odd size, or a pair comes with `axis` or
            `interleaved`.
        TypeError: An array does not hold floats, one array comes without `interleaved`, or a static
            argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{clipped_swiglu(jnp.array([1.0, 2.0]), interleaved=True)[0]:.5f}")
        2.53739
    """
    if is_pair(x):
        x, halved = checked_pair(x, axis=axis, interleaved=interleaved), None
    else:
        halved = halved_axis("axis", axis, "x", x)
        if interleaved is None:
            raise TypeError(
                "interleaved is required for one array: True if gate and up alternate, as in"
                " GPT-OSS, or False if they are its two halves"
            )
    numbers = [
        checks.number("alpha", alpha),
        checks.number("limit", limit),
        checks.number("bias", bias),
    ]
    packed = checks.pack(numbers, checks.compute_dtype(jax.tree.leaves(x)[0]))
    return _jitted_clipped_swiglu(
        x, packed, halved, interleaved is not None and checks.flag("interleaved", interleaved)
    )


def _gate_and_up(x: Input, axis: Any, interleaved: bool) -> list[jax.Array]:
    if isinstance(x, tuple):
        return list(x)
    if not interleaved:
        return jnp.split(x, 2, axis)
    return [lax.slice_in_dim(x, min(first, x.shape[axis]), None, 2, axis) for first in (0, 1)]


def clipped(x: Input, numbers: jax.Array, *, axis: int | None, interleaved: bool) -> jax.Array:
    alpha, limit, bias = numbers
    gate, up = _gate_and_up(x, axis, interleaved)
    dtype = gate.dtype
    gate = jnp.minimum(gate.astype(numbers.dtype), limit)
    up = jnp.clip(up.astype(numbers.dtype), -limit, limit)
    return (gate * jax.nn.sigmoid(alpha * gate) * (up + bias)).astype(dtype)


_clipped = Pass(clipped, name="clipped_swiglu")


@partial(jax.jit, static_argnums=(2, 3))
def _jitted_clipped_swiglu(x: Input, numbers: jax.Array, axis: Any, interleaved: bool) -> Any:
    x = split_alike(x)
    run = partial(_clipped, axis=axis, interleaved=interleaved)
    spec = PartitionSpec(*spec_of(jax.tree.leaves(x)[0]))
    return automatically_sharded(run, spec, *vary_alike((x, numbers)))
