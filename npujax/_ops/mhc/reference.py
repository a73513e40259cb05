"""The operators of hyper-connections in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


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
    """`npujax.mhc_pre` in float64 NumPy.

    Examples:
        >>> import numpy as np
        >>> print(mhc_pre([[2], [4]], np.zeros((8, 2)), np.ones(3), np.zeros(8), hc_eps=0)[0])
        [3.]
    """
    x, alpha = f64(x), f64(alpha)
    *lead, n, width = x.shape
    rms = np.sqrt((x * x).sum((-2, -1), keepdims=True) / max(1, n * width) + norm_eps)
    normed = (x / rms * (1 if gamma is None else f64(gamma))).reshape(*lead, n * width)
    z = np.repeat(alpha, [n, n, n * n][: len(alpha)]) * (normed @ f64(phi).T) + f64(bias)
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
    """`npujax.mhc_head` in float64 NumPy.

    Examples:
        >>> import numpy as np
        >>> print(mhc_head([[2], [4]], np.eye(2), [0], [0, 0], hc_eps=0))
        [3.]
    """
    return mhc_pre(x, phi, alpha, bias, gamma=gamma, norm_eps=norm_eps, hc_eps=hc_eps)[0]


def mhc_post(
    x: ArrayLike, h_res: ArrayLike | None, h_out: ArrayLike, h_post: ArrayLike
) -> np.ndarray:
    """`npujax.mhc_post` in float64 NumPy.

    Examples:
        >>> print(mhc_post([[1], [10]], [[0, 1], [0, 0]], [100], [1, 2]).ravel())
        [100. 201.]
    """
    kept = f64(x) if h_res is None else np.einsum("...ij,...id->...jd", f64(h_res), f64(x))
    return kept + np.einsum("...j,...d->...jd", f64(h_post), f64(h_out))


def mhc_sinkhorn(x: ArrayLike, *, eps: float = 1e-6, num_iters: int = 20) -> np.ndarray:
    """`npujax.mhc_sinkhorn` in float64 NumPy.

    Examples:
        >>> import numpy as np
        >>> print(mhc_sinkhorn(np.log([[9, 1], [2, 2]])).round(3).ravel())
        [0.75 0.25 0.25 0.75]
    """
    m = np.exp(f64(x) - f64(x).max(-1, keepdims=True, initial=-np.inf))
    m = m / m.sum(-1, keepdims=True) + eps
    for axis in [-2] + [-1, -2] * (num_iters - 1):
        m /= m.sum(axis, keepdims=True) + eps
    return m
