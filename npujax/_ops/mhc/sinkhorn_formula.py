"""Sinkhorn's iteration in plain JAX.

The matrix is never rewritten. It is `rows * start * columns` throughout, where `start` is the
softmax plus `eps`, and each step divides one of those two vectors by the matrix's sums plus `eps`.
"""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks


class _Factors(NamedTuple):
    rows: jax.Array  # [..., n, 1]
    columns: jax.Array  # [..., 1, n]


def _sums(matrix: jax.Array, axis: int) -> jax.Array:
    """A few slices are added, which XLA fuses with the rest of a step. A reduction it does not."""
    n = matrix.shape[axis]
    if checks.is_static(n) and 0 < n <= 16:
        return reduce(jnp.add, jnp.split(matrix, n, axis))
    return matrix.sum(axis, keepdims=True)


def _row_sums(matrix: jax.Array) -> jax.Array:
    return _sums(matrix, -1)


def _column_sums(matrix: jax.Array) -> jax.Array:
    return _sums(matrix, -2)


def _softmax(x: jax.Array, eps: jax.Array) -> jax.Array:
    return jax.nn.softmax(x.astype(eps.dtype))


def _iterate(
    start: jax.Array, eps: jax.Array, num_iters: int, unroll: bool = False
) -> tuple[_Factors, _Factors]:
    """The last factors, and the stack of those of every iteration before."""

    def step(before: _Factors, _: None) -> tuple[_Factors, _Factors]:
        rows, columns = before
        rows /= rows * _row_sums(start * columns) + eps
        columns /= columns * _column_sums(start * rows) + eps
        return _Factors(rows, columns), before

    # The softmax stands for the first iteration's row step.
    first = _Factors(jnp.ones_like(_row_sums(start)), 1 / (_column_sums(start) + eps))
    return lax.scan(step, first, length=num_iters - 1, unroll=unroll)


def sinkhorn_forward(
    x: jax.Array, eps: jax.Array, *, num_iters: int, unroll: bool = False
) -> jax.Array:
    start = _softmax(x, eps) + eps
    last, _ = _iterate(start, eps, num_iters, unroll)
    return last.rows * start * last.columns


def sinkhorn_backward(
    grad: jax.Array, x: jax.Array, eps: jax.Array, *, num_iters: int, unroll: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`dx`, and each token's term of `deps`. It keeps vectors where autodiff keeps matrices.

    A step sets one factor to `s = 1 / (start @ other + eps / s_before)`. Write `w` for `s**2` times
    the gradient of `s`. Since `ds = -s**2 * d(1 / s)`, that step
      - takes `w * other` from the gradient of `start`, and `w / s_before` from that of `eps`,
      - takes `other**2 * (start @ w)` from the `w` of `other`,
      - and gives `eps * w` as the `w` of `s_before`.
    """
    softmax = _softmax(x, eps)
    start = softmax + eps
    last, history = _iterate(start, eps, num_iters, unroll)

    def step(carry: Any, before: _Factors) -> tuple[Any, None]:
        dstart, deps, rows, w_rows, w_columns = carry
        w_rows -= rows * (rows * _row_sums(start * w_columns))
        dstart -= rows * w_columns + w_rows * before.columns
        deps -= _row_sums(w_columns / before.columns) + _column_sums(w_rows / before.rows)
        through_rows = before.columns * _column_sums(start * w_rows)
        w_columns = eps * w_columns - before.columns * through_rows
        return (dstart, deps, before.rows, eps * w_rows, w_columns), None

    dstart = grad * last.rows * last.columns
    w_rows = last.rows * _row_sums(start * dstart)
    w_columns = last.columns * _column_sums(start * dstart)
    carry = dstart, jnp.zeros_like(_column_sums(w_rows)), last.rows, w_rows, w_columns
    (dstart, deps, _, _, w_columns), _ = lax.scan(step, carry, history, reverse=True, unroll=unroll)

    # The first column step, whose `other` and `s_before` are 1, and then the softmax.
    dstart -= w_columns
    deps += _row_sums(_column_sums(dstart) - w_columns)
    dx = softmax * (dstart - _row_sums(softmax * dstart))
    return dx.astype(x.dtype), deps[..., 0, 0]


def steps(x: jax.Array, eps: jax.Array, num_iters: int) -> tuple[jax.Array, jax.Array]:
    """The matrix after each iteration's row step and column step, and what each divided by."""
    start = _softmax(x, eps) + eps
    last, history = _iterate(start, eps, num_iters)
    rows = jnp.concatenate([history.rows, last.rows[None]])
    columns = jnp.concatenate([history.columns, last.columns[None]])
    rows_before = jnp.concatenate([rows[:1], history.rows])
    columns_before = jnp.concatenate([jnp.ones_like(columns[:1]), history.columns])
    scaled = rows * start[None]
    matrices = jnp.stack([scaled * columns_before, scaled * columns], axis=1)
    row_divisors, column_divisors = rows_before / rows, columns_before / columns
    return matrices, jnp.stack([row_divisors[..., 0], column_divisors[..., 0, :]], axis=1)
