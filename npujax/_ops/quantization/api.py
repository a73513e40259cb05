"""`quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.quantization import passes
from npujax._ops.quantization.blocks import Block, checked_block, scale_shape
from npujax._ops.quantization.formula import LARGEST

QUANTIZED_NAMES = "int8, float8_e4m3fn or float8_e5m2"


@takes_wrapped_arrays
def quantize(
    x: Array,
    dtype: Any,
    *,
    block: Sequence[int | None],
    scale: Array | None = None,
    scale_rule: str = "max",
) -> tuple[jax.Array, jax.Array]:
    """`x` in 8 bits, with a scale for each block of it, so that `x` is about `q * scale`.

    `q` is `x / scale`, rounded to nearest with ties to even, and clamped to what `dtype` holds. If
    `a` is a block's largest magnitude and `MAX` is the largest value of `dtype`, the scale is:

        "max":   a / MAX
        "floor": 2 ** (floor(log2(a)) - floor(log2(MAX)))    # The largest values may be clamped.
        "ceil":  2 ** ceil(log2(a / MAX))

    A block of zeros gives zeros, and a scale of 0. A block with an infinity or a NaN gets a scale
    that is not finite. Only the scale has a gradient.

    Args:
        x: An array of any shape.
        dtype: `jnp.int8`, `jnp.float8_e4m3fn` or `jnp.float8_e5m2`.
        block: The block's size on each axis, or None for the whole axis. So `(1, None)` gives each
            row of a matrix a scale. The last block on an axis may be short.
        scale: Scales to use, in the shape of those that would be found. None finds them.
        scale_rule: "max", "floor" or "ceil".

    Returns:
        `(q, scale)`. `q` has the shape of `x`. `scale` has the rank of `x` and a value for each
        block, in at least float32.

    Raises:
        ValueError: `block`, `scale_rule` or the shape of `scale` is wrong.
        TypeError: `x` or `scale` is not an array of floats, or `dtype` is none of the three.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*quantize(jnp.array([254.0, 5.0, -127.0]), jnp.int8, block=[None]))
        [127   2 -64] [2.]
    """
    checks.floats(x=x)
    dtype = dtype_among("dtype", dtype, LARGEST, QUANTIZED_NAMES)
    sizes = checked_block("block", block, "x", x)
    if scale is not None:
        checks.floats(scale=scale)
        checks.shape(
            "scale", scale, scale_shape(x.shape, sizes), f"one for each block {sizes}", x=x
        )
    rule = checks.choice("scale_rule", scale_rule, "max", "floor", "ceil")
    return _jitted_quantize(x, scale, dtype, sizes, rule)


def dtype_among(name: str, value: Any, allowed: Any, names: str) -> np.dtype:
    is_a_dtype = isinstance(value, str | type | np.dtype)
    try:
        if is_a_dtype and np.dtype(value) in allowed:
            return np.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be {names}, got {value!r}")


@partial(jax.jit, static_argnums=(2, 3, 4))
def _jitted_quantize(
    x: jax.Array, scale: jax.Array | None, dtype: np.dtype, block: Block, rule: str
) -> tuple[jax.Array, jax.Array]:
    spec = spec_of(x)
    scale_spec = [axis if size == 1 else None for axis, size in zip(spec, block, strict=True)]
    specs = PartitionSpec(*spec), PartitionSpec(*scale_spec)
    run = partial(passes.quantize, dtype=dtype, block=block, rule=rule)
    return automatically_sharded(run, specs, *vary_alike((x, scale)))
