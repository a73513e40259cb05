"""The Adam operators as Ascend has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import optional_flag
from npujax._ascend.common.description import (
    CardRules,
    Operator,
    Schema,
)
from npujax._ascend.common.out import (
    Tensor,
    Written,
    ascend_operator,
    check_writable,
    host_input,
    host_runner,
    read,
    write,
)
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.adam.api import apply_rule
from npujax._ops.adam.passes import step_kernel
from npujax._ops.adam.rule import Rule, adam_rule, adam_w_rule, bert_rule


@ascend_operator
def npu_apply_adam(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    use_locking: bool | None,
    use_nesterov: bool | None,
    *,
    out: Sequence[Written],
) -> tuple[Written, ...]:
    """One Adam step on `out`.

    In JAX: `npujax.apply_adam`, or `npujax.optim.adam`. The other arguments are those of
    `npujax.apply_adam`.

    Args:
        use_locking: It has no effect.
        out: `(var, m, v)`, to be written in place.

    Returns:
        The new `(var, m, v)`.

    Raises:
        ValueError: The arrays differ in shape, or those of `out` are read-only or share memory.
        TypeError: A dtype is wrong, `out` holds a NumPy array under `jit`, or it holds a
            `jax.Array` and the result is thrown away.

    Examples:
        >>> import numpy as np
        >>> var, m, v, grad = np.ones(1), np.zeros(1), np.zeros(1), np.ones(1)
        >>> numbers = 0.9, 0.999, 0.1, 0.9, 0.999, 1e-8
        >>> _ = npu_apply_adam(*numbers, grad, False, False, out=(var, m, v))
        >>> print(var.round(4))
        [0.9]
    """
    optional_flag("use_locking", use_locking)
    nesterov = optional_flag("use_nesterov", use_nesterov)
    rule = adam_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, nesterov)
    return _update(out, grad, rule)


@ascend_operator
def npu_apply_adam_w(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    weight_decay: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Written],
) -> tuple[Written, ...]:
    """One AdamW step on `out`.

    In JAX: `npujax.apply_adam_w`, or `npujax.optim.adamw`. The other arguments are those of
    `npujax.apply_adam_w`.

    Args:
        max_grad_norm: No norm, but AMSGrad's running maximum of `v`. As on Ascend, it is never
            written.
        amsgrad: Uses `maximum(max_grad_norm, v')` in place of `v'`, and requires that array.
        out: `(var, m, v)`, to be written in place.

    Returns:
        The new `(var, m, v)`.

    Raises:
        ValueError: The arrays differ in shape, or those of `out` are read-only or share memory.
        TypeError: A dtype is wrong, `out` holds a NumPy array under `jit`, or it holds a
            `jax.Array` and the result is thrown away.

    Examples:
        >>> import numpy as np
        >>> var, m, v, grad = np.ones(1), np.zeros(1), np.zeros(1), np.ones(1)
        >>> numbers = 1, 1, 0.1, 0.01, 0.9, 0.999, 1e-8
        >>> _ = npu_apply_adam_w(*numbers, grad, None, False, False, out=(var, m, v))
        >>> print(var.round(4))
        [0.899]
    """
    amsgrad = optional_flag("amsgrad", amsgrad)
    if amsgrad and max_grad_norm is None:
        raise ValueError("amsgrad needs max_grad_norm, the running maximum of v, got None")
    maximize = optional_flag("maximize", maximize)
    rule = adam_w_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, weight_decay, maximize)
    return _update(out, grad, rule, v_max=max_grad_norm if amsgrad else None)


@ascend_operator
def npu_bert_apply_adam(
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    max_grad_norm: Number,
    global_grad_norm: Number,
    weight_decay: Number,
    step_size: Number | None = None,
    adam_mode: int | None = 0,
    *,
    out: Sequence[Written],
) -> tuple[Written, ...]:
    """One BERT-Adam step on `out`.

    In JAX: `npujax.bert_apply_adam`, or `npujax.optim.bert_adam`. The other arguments are those of
    `npujax.bert_apply_adam`.

    Args:
        max_grad_norm: Only a switch: if it is positive, mode 0 clips. The threshold is always 1.
        adam_mode: Any nonzero mode is mode 1.
        out: `(var, m, v)`, to be written in place.

    Returns:
        The new `(var, m, v)`.

    Raises:
        ValueError: The arrays differ in shape, or those of `out` are read-only or share memory.
        TypeError: A dtype is wrong, `out` holds a NumPy array under `jit`, or it holds a
            `jax.Array` and the result is thrown away.

    Examples:
        >>> import numpy as np
        >>> var, m, v, grad = np.ones(1), np.zeros(1), np.zeros(1), np.ones(1)
        >>> _ = npu_bert_apply_adam(0.1, 0.9, 0.999, 1e-6, grad, -1, 0, 0, out=(var, m, v))
        >>> print(var.round(4))
        [0.6838]
    """
    is_mbart = adam_mode is not None and checks.static_number("adam_mode", adam_mode) != 0
    mode = 1 if is_mbart else 0
    rule = bert_rule(
        lr, beta1, beta2, epsilon, weight_decay, max_grad_norm, global_grad_norm, step_size, mode
    )
    return _update(out, grad, rule)


def _update(out: Any, grad: Tensor, rule: Rule, v_max: Tensor | None = None) -> tuple[Written, ...]:
    targets = _targets(out)
    var, m, v, grad, v_max = read(*out, grad, v_max)
    checks.alike(var=var, m=m, v=v, grad=grad)
    if v_max is not None:
        checks.alike(var=var, max_grad_norm=v_max)
        # Ascend never writes the new maximum back, so it goes to a copy of the kind that `v` is.
        is_on_host = isinstance(v, np.ndarray) and isinstance(v_max, np.ndarray)
        targets["max_grad_norm"] = v_max.copy() if is_on_host else jnp.asarray(v_max)
    return step_in_place(targets, grad, rule)[:3]


def step_in_place(targets: dict[str, Written], grad: Tensor, rule: Rule) -> tuple[Written, ...]:
    """A step on checked `targets`: `var`, `m`, `v` and, for AMSGrad, the maximum of `v`."""
    state: list[Any] = list(targets.values())
    coefficients = rule.coefficients.pack(np.dtype(np.float32))
    run = host_runner(state, [grad, coefficients])
    var, m, v, *maximum = state if run else read(*state)
    v_max = maximum[0] if maximum else None
    if run is None:
        return write(targets, apply_rule(var, m, v, grad, rule, v_max))
    grad, coefficients = host_input(grad, state), host_input(coefficients, state)
    arrays: tuple[Any, ...] = var, m, v, grad, coefficients, v_max, None
    return step_kernel(run, *arrays, nesterov=rule.nesterov, decay_mode=rule.decay_mode)


def _targets(out: Any) -> dict[str, Written]:
    if not isinstance(out, tuple | list):
        raise TypeError(f"out must be a tuple or list (var, m, v), got {type(out).__name__}")
    if len(out) != 3:
        raise ValueError(f"out must hold the three arrays (var, m, v), got {len(out)}")
    targets = {f"out[{i}] ({name})": out[i] for i, name in enumerate(("var", "m", "v"))}
    check_writable(**targets)
    return targets


def _bert_limits(grad: Any, out: list[Any]) -> None:
    """All four tensors are float16, or all are float32."""
    var, m, v = out
    card.dtypes("float16", "float32", var=var)
    card.dtypes(card.dtype_name(var), m=m, v=v, grad=grad)


def _adam_w_warnings(grad: Any, out: list[Any]) -> Iterator[str]:
    return card.float64_warnings("npu_apply_adam_w", *out, grad)


_OUT = "var", "m", "v"
OPERATORS = [
    Operator(npu_apply_adam, Schema(out_names=_OUT)),
    Operator(npu_apply_adam_w, Schema(out_names=_OUT), CardRules(warnings=_adam_w_warnings)),
    Operator(
        npu_bert_apply_adam,
        Schema(out_names=_OUT, types={"adam_mode": "int"}),
        CardRules(_bert_limits),
    ),
]
