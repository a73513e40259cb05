"""`rotary_mul` as Ascend has it."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax import lax

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import out_of_scope
from npujax._ascend.common.description import (
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._ops.rotary import api


@ascend_operator
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: None = None
) -> jax.Array:
    """Rotary embedding, with the tables first rounded to `self`'s dtype.

    In JAX: `npujax.rotary_mul`.

    Args:
        self: `[..., D]`, with `D` even.
        r1: The cosines, shaped as for that function.
        r2: The sines.
        rotary_mode: "half" or "interleave".

    Returns:
        An array like `self`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `rotate`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_rotary_mul(jnp.arange(1.0, 5), jnp.zeros(4), jnp.ones(4), "interleave"))
        [-2.  1. -4.  3.]
    """
    out_of_scope(rotate=rotate)
    if not (isinstance(rotary_mode, str) and rotary_mode in ("half", "interleave")):
        raise ValueError(
            "The rotary_mode of npu_rotary_mul should be half or interleave, but got"
            f" {rotary_mode}."
        )
    x, cos, sin = read(self, r1, r2)
    api.check_inputs(self=x, r1=cos, r2=sin)
    return _with_rounded_tables(x, cos, sin, rotary_mode == "interleave")


@partial(jax.jit, static_argnums=3)
def _with_rounded_tables(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> Any:
    # Without the barrier XLA may skip the rounding, where the formula widens them again.
    tables = lax.optimization_barrier((cos.astype(x.dtype), sin.astype(x.dtype)))
    return api.jitted_rotary_mul(x, *tables, interleaved)


def _limits(self: Any, r1: Any, r2: Any) -> None:
    """The tensors are float16, bfloat16 or float32, with three or four axes. `D` is below 896. The
    manual forbids a batch axis in interleaved tables, which is not enforced.
    """
    card.floats(self=self, r1=r1, r2=r2)
    card.ranks(3, 4, self=self)
    card.require(self.shape[-1] < 896, "D must be below 896", self.shape[-1])


def _padding(self: Any) -> Padding:
    layout = tuple(Varying([size], least=1) for size in self.shape[:-1])
    return Padding(dict.fromkeys(["self", "r1", "r2"], layout), {"y": layout})


OPERATORS = [Operator(npu_rotary_mul, Schema(["y"]), CardRules(_limits), Execution(_padding))]
