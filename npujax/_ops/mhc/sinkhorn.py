"""`mhc_sinkhorn`: turns logits into a matrix whose rows and columns sum to about 1."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.sharding import gradient_of
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.mhc import passes, sinkhorn_formula

# Far past convergence. The backward pass keeps two vectors for each iteration of each token.
MOST_ITERATIONS = 100_000


@takes_wrapped_arrays
def mhc_sinkhorn(x: Array, *, eps: Number = 1e-6, num_iters: int = 20) -> jax.Array:
    """Sinkhorn's iteration, which makes logits into a doubly stochastic matrix.

    It starts from `softmax(x, axis=-1) + eps` and divides by the column sums. Then, `num_iters - 1`
    times, it divides by the row sums and by the column sums. Every divisor is `sum + eps`. The
    gradient is that of the finite iteration.

    Args:
        x: `[..., n, n]`.
        eps: While it is positive, logits of any size are safe. With 0, ones that differ by more
            than about 80 can give NaN. A subnormal one, below 1.2e-38 in float32, acts as 0.
        num_iters: From 1 to 100000, and static.

    Returns:
        `[..., n, n]`, in at least float32. Columns sum to 1, and rows only come close.

    Raises:
        ValueError: The matrices are not square, or `num_iters` is out of range.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> with jnp.printoptions(precision=3):
        ...     print(mhc_sinkhorn(jnp.log(jnp.array([[9.0, 1.0], [2.0, 2.0]]))))
        [[0.75 0.25]
         [0.25 0.75]]
    """
    return _jitted_mhc_sinkhorn(*_checked(x, eps, num_iters))


def mhc_sinkhorn_steps(x: Array, eps: Number, num_iters: int) -> tuple[jax.Array, jax.Array]:
    """Each step's matrix and divisors: `[num_iters, 2, ..., n, n]` and `[num_iters, 2, ..., n]`."""
    return _steps(*_checked(x, eps, num_iters))


def _checked(x: Array, eps: Number, num_iters: int) -> tuple[Array, Any, int]:
    checks.floats(x=x)
    eps = checks.narrow(checks.number("eps", eps), checks.compute_dtype(x))
    return x, eps, checks.count("num_iters", num_iters, MOST_ITERATIONS)


def _forward(num_iters: int, x: jax.Array, eps: jax.Array) -> jax.Array:
    return passes.sinkhorn_forward(x, eps, num_iters=num_iters)


def _forward_and_save(num_iters: int, x: jax.Array, eps: jax.Array) -> tuple[jax.Array, Any]:
    # The backward pass iterates again, which costs less than storing each step.
    return passes.sinkhorn_forward(x, eps, num_iters=num_iters), (x, eps)


def _backward(num_iters: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, eps = saved
    dx, deps = passes.sinkhorn_backward(grad, x, eps, num_iters=num_iters)
    return gradient_of(x, dx), gradient_of(eps, deps)


_sinkhorn = with_gradient_rule(_forward, _forward_and_save, _backward, static_count=1)


@partial(jax.jit, static_argnums=2)
def _jitted_mhc_sinkhorn(x: jax.Array, eps: jax.Array, num_iters: int) -> jax.Array:
    # Inside `jit` these cost nothing after the first call with a shape.
    checks.rank("x", x, "...", "n", "n")
    checks.shape("x", x, (*x.shape[:-1], x.shape[-2]), "[..., n, n]")
    return _sinkhorn(num_iters, x, eps)


_steps = jax.jit(sinkhorn_formula.steps, static_argnums=2)
