"""`mhc_sinkhorn`: turns logits into a matrix whose rows and columns sum to about 1.

The matrix is never rewritten. It is `rows * kernel * columns` throughout, and each step updates one
of those two vectors. Inside, `[..., n, n]` is `[n, n, ...]`, so that every operation runs along the
tokens.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax import _checks
from npujax._checks import Array, Number
from npujax._ops._gradients import gradient_of
from npujax._ops._streams import unrolls

# Far past convergence. The backward pass keeps two vectors for each iteration of each token.
MOST_ITERATIONS = 100_000


def mhc_sinkhorn(x: Array, *, eps: Number = 1e-6, num_iters: int = 20) -> jax.Array:
    """Sinkhorn's iteration on `[..., n, n]` logits, in at least float32.

    It starts from `softmax(x, axis=-1) + eps` and divides by the column sums. Then,
    `num_iters - 1` times, it divides by the row sums and by the column sums. Every divisor is
    `sum + eps`. Columns end summing to 1, and rows only come close.

    >>> with jnp.printoptions(precision=3):
    ...     print(mhc_sinkhorn(jnp.log(jnp.array([[9.0, 1.0], [2.0, 2.0]]))))
    [[0.75 0.25]
     [0.25 0.75]]
    """
    return _core(*_checked(x, eps, num_iters))


def mhc_sinkhorn_steps(x: Array, eps: Number, num_iters: int) -> tuple[jax.Array, jax.Array]:
    """Each step's matrix and divisors: `[num_iters, 2, ..., n, n]` and `[num_iters, 2, ..., n]`."""
    return _steps(*_checked(x, eps, num_iters))


def _checked(x: Array, eps: Number, num_iters: int) -> tuple[Array, Any, int]:
    _checks.floats(x=x)
    eps = _checks.narrow(_checks.number("eps", eps), _checks.wide_dtype(x))
    return x, eps, _checks.count("num_iters", num_iters, MOST_ITERATIONS)


class _Iteration(NamedTuple):
    softmax: jax.Array
    rows: jax.Array  # [n, 1, ...]
    columns: jax.Array  # [1, n, ...]
    # The two vectors as each iteration after the first found them.
    history: tuple[jax.Array, jax.Array]


def _iterate(x: jax.Array, eps: jax.Array, num_iters: int) -> _Iteration:
    # Checked here, once for each shape.
    _checks.rank("x", x, "...", "n", "n")
    _checks.shape("x", x, (*x.shape[:-1], x.shape[-2]), "[..., n, n]")
    logits = jnp.moveaxis(x.astype(eps.dtype), (-2, -1), (0, 1))
    exponentials = jnp.exp(logits - lax.stop_gradient(_max(logits, 1)))
    softmax = exponentials / _sum(exponentials, 1)
    kernel = softmax + eps

    def step(before: Any, _: None) -> Any:
        rows, columns = before
        rows /= rows * _dot(kernel, columns, 1) + eps
        columns /= columns * _dot(kernel, rows, 0) + eps
        return (rows, columns), before

    start = jnp.ones_like(kernel[:, :1]), 1 / (_sum(kernel, 0) + eps)
    (rows, columns), history = lax.scan(step, start, length=num_iters - 1)
    return _Iteration(softmax, rows, columns, history)


def _forward(x: jax.Array, eps: jax.Array, num_iters: int) -> tuple[jax.Array, Any]:
    done = _iterate(x, eps, num_iters)
    matrix = done.rows * (done.softmax + eps) * done.columns
    return jnp.moveaxis(matrix, (0, 1), (-2, -1)), (x, eps, done)


def _backward(num_iters: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Five times as fast as autodiff on a CPU, and keeps vectors where that keeps matrices.

    A step is `s = 1 / (kernel @ other + eps / s_before)`. With `w` for `s**2` times the gradient
    of `s`, each `w` is `eps * w_after - s**2 * (kernel @ w_other)`. The step takes `w * other` from
    the gradient of the kernel, and `w / s_before` from that of `eps`.
    """
    x, eps, (softmax, rows, columns, history) = saved
    kernel = softmax + eps

    def step(carry: Any, before: tuple[jax.Array, jax.Array]) -> Any:
        (dkernel, deps, rows, w_rows, w_columns), (rows_before, columns) = carry, before
        w_rows -= rows * (rows * _dot(kernel, w_columns, 1))
        dkernel -= rows * w_columns + w_rows * columns
        deps -= _sum(w_columns / columns, 1) + _sum(w_rows / rows_before, 0)
        w_columns = eps * w_columns - columns * (columns * _dot(kernel, w_rows, 0))
        return (dkernel, deps, rows_before, eps * w_rows, w_columns), None

    dkernel = jnp.moveaxis(grad, (-2, -1), (0, 1)) * rows * columns
    w_rows, w_columns = rows * _dot(kernel, dkernel, 1), columns * _dot(kernel, dkernel, 0)
    last = dkernel, jnp.zeros_like(dkernel[:1, :1]), rows, w_rows, w_columns
    (dkernel, deps, _, _, w_columns), _ = lax.scan(step, last, history, reverse=True)
    dkernel -= w_columns
    dlogits = softmax * (dkernel - _dot(softmax, dkernel, 1))
    deps += _sum(_sum(dkernel, 0) - w_columns, 1)
    return gradient_of(x, jnp.moveaxis(dlogits, (0, 1), (-2, -1))), gradient_of(eps, deps)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _sinkhorn(x: jax.Array, eps: jax.Array, num_iters: int) -> jax.Array:
    return _forward(x, eps, num_iters)[0]


_sinkhorn.defvjp(_forward, _backward)
_core = jax.jit(_sinkhorn, static_argnums=2)


@partial(jax.jit, static_argnums=2)
def _steps(x: jax.Array, eps: jax.Array, num_iters: int) -> tuple[jax.Array, jax.Array]:
    done = _iterate(x, eps, num_iters)
    rows, columns = (jnp.concatenate([h, v[None]]) for h, v in zip(done[3], done[1:3], strict=True))
    # The softmax stands for the first iteration's row step.
    columns_before = jnp.concatenate([jnp.ones_like(columns[:1]), columns[:-1]])
    rows_before = jnp.concatenate([rows[:1], rows[:-1]])
    scaled = rows * (done.softmax + eps)[None]
    matrices = jnp.stack([scaled * columns_before, scaled * columns], axis=1)
    divisors = jnp.stack([(rows_before / rows)[:, :, 0], (columns_before / columns)[:, 0]], axis=1)
    return jnp.moveaxis(matrices, (2, 3), (-2, -1)), jnp.moveaxis(divisors, 2, -1)


# Over a leading axis, XLA's reductions on the CPU are 10 to 30 times slower than adding slices.
def _dot(a: jax.Array, b: jax.Array, axis: int) -> jax.Array:
    if not unrolls(a.shape[axis]):
        return jnp.sum(a * b, axis, keepdims=True)
    return reduce(jnp.add, map(jnp.multiply, _slices(a, axis), _slices(b, axis)))


def _sum(a: jax.Array, axis: int) -> jax.Array:
    if not unrolls(a.shape[axis]):
        return jnp.sum(a, axis, keepdims=True)
    return reduce(jnp.add, _slices(a, axis))


def _max(a: jax.Array, axis: int) -> jax.Array:
    if not unrolls(a.shape[axis]):
        return jnp.max(a, axis, keepdims=True, initial=-jnp.inf)
    return reduce(jnp.maximum, _slices(a, axis))


def _slices(a: jax.Array, axis: int) -> list[jax.Array]:
    return jnp.split(a, a.shape[axis], axis)
