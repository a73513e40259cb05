"""RMSNorm as Ascend has it."""

from __future__ import annotations

from typing import Any

import jax

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    NO_BACKWARD,
    Autograd,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.norm import api


@ascend_operator
def npu_rms_norm(
    self: Tensor, gamma: Tensor, epsilon: Number = 1e-6
) -> tuple[jax.Array, jax.Array]:
    """RMSNorm, and its factor.

    In JAX: `npujax.rms_norm`. The other arguments are those of `npujax.rms_norm`.

    Args:
        self: That function's `x`.

    Returns:
        `(y, rstd)`. `rstd` is float32, with the normalized axes kept as 1.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_rms_norm(jnp.array([2.0, -2.0]), jnp.ones(2), 0))
        [ 1. -1.] [0.5]
    """
    x, gamma = read(self, gamma)
    y, rstd, _ = api.normalize("self", x, None, gamma, epsilon)
    return y, rstd


@ascend_operator
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `npu_rms_norm`.

    In JAX: `jax.vjp` of `npujax.rms_norm`. The other arguments are those of
    `npujax.compat.npu_rms_norm`.

    Args:
        dy: That of `y`.
        rstd: The forward result, which is taken as given.

    Returns:
        `(dx, dgamma)`. `dgamma` is float32 whatever `gamma` is.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, ones = jnp.array([2.0, -2.0]), jnp.ones(2)
        >>> print(*npu_rms_norm_backward(ones, x, ones, jnp.array([0.5])))
        [0.5 0.5] [ 1. -1.]
    """
    dy, x, gamma, rstd = read(dy, self, gamma, rstd)
    api.check_inputs("self", x, gamma)
    checks.alike(self=x, dy=dy)
    checks.same_dtype("dy", dy, "self", x)
    checks.floats(rstd=rstd)
    checks.shape("rstd", rstd, x.shape[: -gamma.ndim] + (1,) * gamma.ndim, "", self=x, gamma=gamma)
    return api.gradients(dy, x, gamma, rstd)


@ascend_operator
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: Number = 1e-6
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """RMSNorm of a rounded sum.

    In JAX: `npujax.add_rms_norm`. The other arguments are those of `npujax.rms_norm`.

    Args:
        x1: One addend.
        x2: The other, in the same shape and dtype.

    Returns:
        `(y, rstd, x1 + x2)`, where the first two are `npu_rms_norm`'s.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_add_rms_norm(jnp.ones(1), jnp.ones(1), jnp.ones(1), 0))
        [1.] [0.5] [2.]
    """
    x1, x2, gamma = read(x1, x2, gamma)
    checks.alike(x1=x1, x2=x2)
    checks.same_dtype("x2", x2, "x1", x1)
    y, rstd, total = api.normalize("x1", x1, x2, gamma, epsilon)
    return y, rstd, total


def _gradients(grad: Any, self: Any, gamma: Any, rstd: Any) -> dict[str, jax.Array]:
    dx, dgamma = npu_rms_norm_backward(grad, self, gamma, rstd)
    return {"self": dx, "gamma": dgamma}


def _limits(self: Any, gamma: Any, rstd: Any) -> None:
    """The input is float16, bfloat16 or float32. `gamma` has that dtype or float32, and `rstd` is
    float32. The manual's limit of one axis in `gamma` is not enforced.
    """
    card.floats(self=self)
    card.dtypes(*dict.fromkeys([card.dtype_name(self), "float32"]), gamma=gamma)
    card.dtypes("float32", rstd=rstd)


def _add_limits(x1: Any, x2: Any, gamma: Any) -> None:
    """The three tensors are not empty, and are all float16, all bfloat16 or all float32."""
    card.floats(x1=x1)
    card.dtypes(card.dtype_name(x1), x2=x2, gamma=gamma)
    card.not_empty(x1, "x1")


def _token_padding(x: Any, gamma: Any) -> Padding:
    return by_token(
        x.shape[: -gamma.ndim],
        arguments=["self", "x1", "x2", "dy", "rstd"],
        results=["y", "rstd", "total", "dx"],
        # A row of zeros would have an infinite `rstd` where `epsilon` is 0.
        fills={"self": 1, "x1": 1},
    )


_PADDED = Execution(adapted(_token_padding, x="self"))
OPERATORS = [
    Operator(
        npu_rms_norm,
        Schema(["y", "rstd"]),
        CardRules(adapted(_limits, rstd=None)),
        _PADDED,
        Autograd(differentiable=1, gradients=_gradients, saved_results=["rstd"]),
    ),
    Operator(
        npu_rms_norm_backward,
        Schema(["dx", "dgamma"]),
        CardRules(_limits),
        _PADDED,
        FIRST_RESULT_ONLY,
    ),
    Operator(
        npu_add_rms_norm,
        Schema(["y", "rstd", "total"]),
        CardRules(_add_limits),
        Execution(adapted(_token_padding, x="x1")),
        NO_BACKWARD,
    ),
]
