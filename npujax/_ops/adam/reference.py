"""The Adam operators in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64

_State = tuple[np.ndarray, np.ndarray, np.ndarray]


def _moments(
    m: ArrayLike, v: ArrayLike, g: np.ndarray, beta1: float, beta2: float
) -> tuple[np.ndarray, np.ndarray]:
    return beta1 * f64(m) + (1 - beta1) * g, beta2 * f64(v) + (1 - beta2) * g * g


def apply_adam(
    var: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    grad: ArrayLike,
    *,
    lr: float,
    beta1_power: float,
    beta2_power: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    use_nesterov: bool = False,
) -> _State:
    """`npujax.apply_adam` in float64 NumPy.

    Examples:
        >>> print(apply_adam(1, 0, 0, 3, lr=0.1, beta1_power=0.9, beta2_power=0.999)[0].round(4))
        0.9
    """
    g = f64(grad)
    m, v = _moments(m, v, g, beta1, beta2)
    lr_t = lr * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    n = beta1 * m + (1 - beta1) * g if use_nesterov else m
    return f64(var) - lr_t * n / (np.sqrt(v) + epsilon), m, v


def bert_apply_adam(
    var: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    grad: ArrayLike,
    *,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-6,
    weight_decay: float = 0.0,
    max_grad_norm: float = -1.0,
    global_grad_norm: float = 0.0,
    step_size: float | None = None,
    adam_mode: int = 0,
) -> _State:
    """`npujax.bert_apply_adam` in float64 NumPy.

    Examples:
        >>> print(bert_apply_adam(1, 0, 0, 1, lr=0.1)[0].round(4))
        0.6838
    """
    var, g = f64(var), f64(grad)
    if adam_mode == 0 and max_grad_norm > 0 and 1 < global_grad_norm < np.inf:
        g = g / global_grad_norm
    m, v = _moments(m, v, g, beta1, beta2)
    u = m / (np.sqrt(v) + epsilon)
    size = lr if adam_mode == 0 or step_size is None else step_size
    return var - size * u - lr * weight_decay * var, m, v


def apply_adam_w(
    var: ArrayLike,
    m: ArrayLike,
    v: ArrayLike,
    grad: ArrayLike,
    *,
    lr: float,
    beta1_power: float,
    beta2_power: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.01,
    maximize: bool = False,
) -> _State:
    """`npujax.apply_adam_w` in float64 NumPy.

    Examples:
        >>> print(apply_adam_w(1, 0, 0, 1, lr=0.1, beta1_power=1, beta2_power=1)[0].round(4))
        0.899
    """
    m, v = _moments(m, v, -f64(grad) if maximize else f64(grad), beta1, beta2)
    m_hat, v_hat = m / (1 - beta1_power * beta1), v / (1 - beta2_power * beta2)
    return f64(var) * (1 - lr * weight_decay) - lr * m_hat / (np.sqrt(v_hat) + epsilon), m, v
