"""`scaled_masked_softmax` as Ascend has it."""

from __future__ import annotations

import jax

from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention import softmax as api


@ascend_operator
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: Number = 1, fixed_triu_mask: bool = False
) -> jax.Array:
    """The softmax of `scale * x`, with -10000 where it is hidden.

    In JAX: `npujax.scaled_masked_softmax`. The other arguments are those of
    `npujax.scaled_masked_softmax`.

    Args:
        mask: Booleans, where true **hides**.
        fixed_triu_mask: Hides what is above the diagonal **instead of** reading `mask`.

    Returns:
        An array like `x`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_scaled_masked_softmax(jnp.zeros(2), jnp.array([True, False])))
        [0. 1.]
    """
    x, mask = read(x, mask)
    if checks.flag("fixed_triu_mask", fixed_triu_mask):
        return api.jitted_softmax(*api.checked(x, None, scale, "fixed_triu_mask"), True)
    checks.booleans("mask", mask)
    x, hidden, scale = api.checked(x, mask, scale, None)
    return api.jitted_softmax(x, ~hidden, scale, False)
