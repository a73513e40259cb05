"""`rms_norm` and `add_rms_norm`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.sharding import gradient_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule, zeros_for
from npujax._dispatch.parameters import with_shared_parameters
from npujax._ops.norm import passes
from npujax._ops.norm.formula import Results


@takes_wrapped_arrays
def rms_norm(x: Array, gamma: Array, *, epsilon: Number = 1e-6) -> jax.Array:
    """`x * rsqrt(mean(x * x) + epsilon) * gamma`, rounded once.

    Hugging Face's layer also rounds before it multiplies by `gamma`.

    Args:
        x: Any shape. Where its squares sum past float32's 3e38, the result is 0.
        gamma: In the shape of `x`'s last axis or axes, over which the mean runs, and any float
            dtype.
        epsilon: Added to the mean square.

    Returns:
        An array like `x`.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> with jnp.printoptions(precision=3):
        ...     print(rms_norm(jnp.array([3.0, 4.0]), jnp.array([1.0, 2.0])))
        [0.849 2.263]
    """
    return normalize("x", x, None, gamma, epsilon).y


@takes_wrapped_arrays
def add_rms_norm(
    x: Array, residual: Array, gamma: Array, *, epsilon: Number = 1e-6
) -> tuple[jax.Array, jax.Array]:
    """`rms_norm` of a sum, and that sum.

    The other arguments are those of `npujax.rms_norm`.

    Args:
        residual: In the shape and dtype of `x`. Beside a 16-bit `x` it may also be float32.

    Returns:
        `(rms_norm(total, gamma), total)`, where `total` is `x + residual`, rounded to
        `residual`'s dtype. The first has `x`'s dtype.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> y, total = add_rms_norm(jnp.ones(2), jnp.array([1.0, -3.0]), jnp.ones(2))
        >>> print(y.round(3), total)
        [ 1. -1.] [ 2. -2.]
    """
    checks.alike(x=x, residual=residual)
    is_kept_wide = x.dtype.itemsize == 2 and checks.dtype_of(residual) == jnp.float32
    if not is_kept_wide:
        checks.same_dtype("residual", residual, "x", x)
    y, _, total = normalize("x", x, residual, gamma, epsilon)
    return y, total


def normalize(name: str, x: Array, residual: Array | None, gamma: Array, epsilon: Number) -> Any:
    """The `Results`. `name` is what the caller calls `x`, and `residual` is already checked."""
    check_inputs(name, x, gamma)
    epsilon = checks.narrow(checks.number("epsilon", epsilon), checks.compute_dtype(x, gamma))
    return _jitted_rms_norm(x, residual, gamma, epsilon)


def check_inputs(name: str, x: Array, gamma: Array) -> None:
    checks.floats(**{name: x}, gamma=gamma)
    if gamma.ndim == 0 or x.shape[-gamma.ndim :] != gamma.shape:
        raise ValueError(
            f"gamma must have the shape of the last axis or axes of {name}, {x.shape},"
            f" got {gamma.shape}"
        )


@jax.jit
def gradients(
    dy: jax.Array, x: jax.Array, gamma: jax.Array, rstd: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`dx` and a wide `dgamma`, from checked arrays, with no forward pass."""
    dtype = checks.compute_dtype(x, gamma)
    gamma, rstd = gamma.astype(dtype), rstd.astype(dtype)
    x, wide_gamma, rstd, dy = vary_alike((x, gamma, rstd, dy))
    terms = passes.backward(x, wide_gamma, rstd, Results(dy, jnp.zeros_like(rstd), None))
    return terms.dx, gradient_of(gamma, terms.dgamma)


def _norm_and_save(
    x: jax.Array, residual: jax.Array | None, gamma: jax.Array, epsilon: jax.Array
) -> tuple[Results, Any]:
    results = passes.forward(x, residual, gamma, epsilon)
    return results, (x if residual is None else results.total, gamma, results.rstd, epsilon)


def _norm_pullback(saved: Any, grads: Results) -> tuple:
    normalized, gamma, rstd, epsilon = saved
    dx, dresidual, dgamma, depsilon = passes.backward(normalized, gamma, rstd, grads)
    if grads.total is not None and dresidual is None:
        dresidual = dx
    return dx, dresidual, dgamma, gradient_of(epsilon, depsilon)


def _at_the_total(
    results: Results, x: jax.Array, residual: jax.Array | None, *parameters: jax.Array
) -> tuple:
    """The derivative depends on the two addends only through their sum."""
    addends = (x, None) if residual is None else (zeros_for(x), results.total)
    return *addends, *parameters


_norm = with_gradient_rule(
    passes.forward, _norm_and_save, _norm_pullback, differentiated_at=_at_the_total
)


@jax.jit
def _jitted_rms_norm(
    x: jax.Array, residual: jax.Array | None, gamma: jax.Array, epsilon: jax.Array
) -> Results:
    def of_tokens(tokens: tuple, parameters: tuple) -> Results:
        return _norm(*vary_alike((*tokens, *parameters)))

    return with_shared_parameters(of_tokens, (x, residual), (gamma.astype(epsilon.dtype), epsilon))
