"""`mhc_sinkhorn` as Ascend has it."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._core.checks import Number, optional_flag
from npujax._ops.mhc.sinkhorn import mhc_sinkhorn, mhc_sinkhorn_steps


@ascend_operator
def npu_mhc_sinkhorn(
    x: Tensor, *, eps: Number = 1e-6, num_iters: int = 20, out_flag: int = 0
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Sinkhorn's iteration.

    In JAX: `npujax.mhc_sinkhorn`. The other arguments are those of `npujax.mhc_sinkhorn`.

    Args:
        out_flag: 1 gives the last two results, which are otherwise None. It needs `n` of at most 8.

    Returns:
        `(y, norm_out, sum_out)`. The last two have Ascend's sizes, but not its layout: each step's
        matrices `[num_iters, 2, ..., n, 8]` and divisors `[num_iters, 2, ..., 8]`, padded with
        zeros and flattened.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_mhc_sinkhorn(jnp.zeros((2, 2)), eps=0)[0].ravel())
        [0.5 0.5 0.5 0.5]
    """
    (x,) = read(x)
    y = mhc_sinkhorn(x, eps=eps, num_iters=num_iters)
    if not optional_flag("out_flag", out_flag):
        return y, None, None
    if x.shape[-1] > 8:
        raise ValueError(f"x must have n of at most 8 with out_flag=1, got shape {x.shape}")
    matrices, divisors = mhc_sinkhorn_steps(x, eps, num_iters)
    return y, _as_buffer(matrices), _as_buffer(divisors)


def _as_buffer(steps: jax.Array) -> jax.Array:
    padding = [(0, 0)] * (steps.ndim - 1) + [(0, 8 - steps.shape[-1])]
    return jnp.pad(steps, padding).ravel()
