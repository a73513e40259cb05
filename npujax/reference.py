"""Each operator's formula in float64 NumPy, to read and to test against.

The arguments are the operators' own. Nothing is checked, and nothing is rounded.
"""

import numpy as np
from numpy.typing import ArrayLike

__all__ = [
    "apply_adam",
    "apply_adam_w",
    "bert_apply_adam",
    "embedding_renorm",
    "linear",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
]

_State = tuple[np.ndarray, np.ndarray, np.ndarray]


def _f64(value: ArrayLike) -> np.ndarray:
    return np.array(value, np.float64)


def _moments(
    m: ArrayLike, v: ArrayLike, g: np.ndarray, beta1: float, beta2: float
) -> tuple[np.ndarray, np.ndarray]:
    return beta1 * _f64(m) + (1 - beta1) * g, beta2 * _f64(v) + (1 - beta2) * g * g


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
    g = _f64(grad)
    m, v = _moments(m, v, g, beta1, beta2)
    lr_t = lr * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    n = beta1 * m + (1 - beta1) * g if use_nesterov else m
    return _f64(var) - lr_t * n / (np.sqrt(v) + epsilon), m, v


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
    var, g = _f64(var), _f64(grad)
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
    m, v = _moments(m, v, -_f64(grad) if maximize else _f64(grad), beta1, beta2)
    m_hat, v_hat = m / (1 - beta1_power * beta1), v / (1 - beta2_power * beta2)
    return _f64(var) * (1 - lr * weight_decay) - lr * m_hat / (np.sqrt(v_hat) + epsilon), m, v


def embedding_renorm(
    weight: ArrayLike, indices: ArrayLike, max_norm: float, norm_type: float = 2.0
) -> np.ndarray:
    table = _f64(weight)
    for row in np.unique(np.arange(len(table))[np.asarray(indices, np.int64)]):
        size = np.abs(table[row])
        unit = size.max(initial=0) if norm_type > 0 else size.min(initial=np.inf)
        unit = unit if norm_type != 0 and 0 < unit < np.inf else 1  # So that no power overflows.
        with np.errstate(divide="ignore"):
            norm = unit * np.linalg.norm(size / unit, norm_type)
        if norm > max_norm and not np.isnan(table[row]).any():
            table[row] *= max_norm / (norm + 1e-7)
    return table


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> np.ndarray:
    return _f64(x) @ _f64(weight).T + (0 if bias is None else _f64(bias))


def mhc_post(
    x: ArrayLike, h_res: ArrayLike | None, h_out: ArrayLike, h_post: ArrayLike
) -> np.ndarray:
    kept = _f64(x) if h_res is None else np.einsum("...ij,...id->...jd", _f64(h_res), _f64(x))
    return kept + np.einsum("...j,...d->...jd", _f64(h_post), _f64(h_out))


def mhc_sinkhorn(x: ArrayLike, *, eps: float = 1e-6, num_iters: int = 20) -> np.ndarray:
    m = np.exp(_f64(x) - _f64(x).max(-1, keepdims=True, initial=-np.inf))
    m = m / m.sum(-1, keepdims=True) + eps
    for axis in [-2] + [-1, -2] * (num_iters - 1):
        m /= m.sum(axis, keepdims=True) + eps
    return m


def mhc_pre(
    x: ArrayLike,
    phi: ArrayLike,
    alpha: ArrayLike,
    bias: ArrayLike,
    *,
    gamma: ArrayLike | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    x, alpha = _f64(x), _f64(alpha)
    *lead, n, width = x.shape
    rms = np.sqrt((x * x).sum((-2, -1), keepdims=True) / max(1, n * width) + norm_eps)
    normed = (x / rms * (1 if gamma is None else _f64(gamma))).reshape(*lead, n * width)
    z = np.repeat(alpha, [n, n, n * n][: len(alpha)]) * (normed @ _f64(phi).T) + _f64(bias)
    sigmoid = np.exp(-np.logaddexp(0, -z))
    h_in = np.einsum("...i,...id->...d", sigmoid[..., :n] + hc_eps, x)
    h_res = z[..., 2 * n :].reshape(*lead, n, n) if len(alpha) == 3 else None
    return h_in, 2 * sigmoid[..., n : 2 * n], h_res


def mhc_head(
    x: ArrayLike,
    phi: ArrayLike,
    alpha: ArrayLike,
    bias: ArrayLike,
    *,
    gamma: ArrayLike | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> np.ndarray:
    return mhc_pre(x, phi, alpha, bias, gamma=gamma, norm_eps=norm_eps, hc_eps=hc_eps)[0]
