"""`RMSNorm`, which takes the place of Flax's own, with its arguments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._ops.norm.api import rms_norm


class RMSNorm(nnx.RMSNorm):
    """Flax's layer, computed by `npujax.rms_norm`. Its one parameter is `scale`, as in Flax.

    Flax's own code runs instead for a call with a `mask`, for an `axis_name`, and for axes other
    than the last.

    Args:
        num_features: The size of the input's last axis.
        epsilon: Added to the mean square.
        dtype: Of the result. None is the one that the input and `scale` promote to.
        param_dtype: Of `scale`.
        use_scale: Without it, `scale` is None.
        rngs: Flax's random streams.
        **options: The other arguments of `flax.nnx.RMSNorm`, such as `scale_init`.

    Raises:
        ValueError: `num_features` is below 1.
        TypeError: A dtype is not a float's.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> print(RMSNorm(2, epsilon=0, rngs=nnx.Rngs(0))(jnp.array([3.0, -3.0])).round(4))
        [ 1. -1.]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(
            checks.count("num_features", num_features),
            epsilon=checks.static_number("epsilon", epsilon),
            dtype=None if dtype is None else checks.float_dtype("dtype", dtype),
            param_dtype=checks.float_dtype("param_dtype", param_dtype),
            use_scale=checks.flag("use_scale", use_scale),
            rngs=rngs,
            **options,
        )

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        """An array in the shape of `x`. Another last axis than `scale`'s is a `ValueError`."""
        with jax.numpy_dtype_promotion("standard"):
            scale = None if self.scale is None else self.scale[...]
            x, scale = self.promote_dtype((x, scale), dtype=self.dtype)
        is_plain = mask is None and self.axis_name is None and x.dtype in checks.FLOATS
        if not (is_plain and _is_last(self.reduction_axes, x) and _is_last(self.feature_axes, x)):
            return super().__call__(x, mask)
        if scale is None:
            scale = jnp.ones(x.shape[-1], x.dtype)
        checks.shape("x", x, (*x.shape[:-1], *scale.shape), "[..., num_features]")
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(x, scale) if self.dtype is None else self.dtype
            wide = jnp.result_type(x, dtype)
        return rms_norm(x.astype(wide), scale, epsilon=self.epsilon).astype(dtype)


def _is_last(axes: Any, x: jax.Array) -> bool:
    return jax.tree.leaves(axes) in ([-1], [x.ndim - 1])
