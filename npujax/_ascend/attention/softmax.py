"""`scaled_masked_softmax` as Ascend has it."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention.softmax import checked, jitted_softmax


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
        return jitted_softmax(*checked(x, None, scale, "fixed_triu_mask"), True)
    checks.booleans("mask", mask)
    x, hidden, scale = checked(x, mask, scale, None)
    return jitted_softmax(x, ~hidden, scale, False)


def _limits(x: Any) -> None:
    """`x` is float16, bfloat16 or float32. It has four axes, and the last is 32 to 4096 long. The
    manual asks for axes in multiples of 32, which is not enforced.
    """
    card.floats(x=x)
    card.ranks(4, x=x)
    card.require(32 <= x.shape[-1] <= 4096, "x's last axis must be from 32 to 4096", x.shape[-1])


def _padding(x: Any, mask: Any, scale: float, fixed_triu_mask: bool) -> Padding | None:
    if x.ndim != 4 or scale == 0:
        return None
    batch, _, queries, keys = x.shape
    changes: dict[str, Any] = {}
    # A key that pads is shown, with a logit of -inf. Hidden, it would have one of -10000.
    if fixed_triu_mask and queries == keys:
        mask = ~np.tri(keys, dtype=bool)
        changes = {"mask": mask, "fixed_triu_mask": False}
    elif fixed_triu_mask or not 1 <= mask.ndim <= 4 or mask.shape[-1] != keys:
        return None
    layout = Varying([batch], least=1), None, Varying([queries]), Varying([keys])
    layouts = {"x": layout, "mask": layout[-mask.ndim :]}
    return Padding(layouts, {"y": layout}, {"x": -np.inf if scale > 0 else np.inf}, changes)


_SCHEMA = Schema(["y"], types={"scale": "Scalar"})
OPERATORS = [Operator(npu_scaled_masked_softmax, _SCHEMA, CardRules(_limits), Execution(_padding))]
