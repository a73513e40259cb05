"""Fourier transforms and linear algebra.

Where PyTorch raises for a matrix that is singular, or not positive definite, these give NaN or
infinity.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import linalg

from npujax.torch._to_jax.aten.table import Out, rule, widened


def _normalized(x: jax.Array, shape: Sequence[int], dims: Sequence[int], how: int) -> jax.Array:
    """`how` is 0, 1 or 2, to divide by 1, by the root of the signal's size, or by that size."""
    return x / math.prod(shape[dim] for dim in dims) ** (how / 2)


def _unscaled_inverse(x: jax.Array, dims: Sequence[int]) -> jax.Array:
    for dim in dims:
        x = jnp.fft.ifft(x, axis=dim, norm="forward")
    return x


def _forward(x: jax.Array, dims: Sequence[int]) -> jax.Array:
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim)
    return x


@rule("_fft_c2c")
def _complex_fft(out: Out, x: jax.Array, dims: Sequence[int], how: int, forward: bool) -> jax.Array:
    spectrum = _forward(x, dims) if forward else _unscaled_inverse(x, dims)
    return _normalized(spectrum, x.shape, dims, how)


@rule("_fft_r2c")
def _real_fft(out: Out, x: jax.Array, dims: Sequence[int], how: int, onesided: bool) -> jax.Array:
    *others, last = dims
    spectrum = _forward(jnp.fft.rfft(x, axis=last), others) if onesided else _forward(x, dims)
    return _normalized(spectrum, x.shape, dims, how)


@rule("_fft_c2r")
def _inverse_real_fft(out: Out, x: jax.Array, dims: Sequence[int], how: int, size: int) -> Any:
    *others, last = dims
    signal = jnp.fft.irfft(_unscaled_inverse(x, others), size, last, norm="forward")
    return _normalized(signal, out.shape, dims, how)


def _of_each(f: Callable[..., Any], a: jax.Array, *others: jax.Array) -> Any:
    """`f` of each matrix in `a`, and of its part of the others, which have the same batch.

    On a CPU, JAX gives a batch to its threads and waits for them in one of those. Two such calls at
    once can take every thread, and then hang. So there the matrices go one at a time.
    """
    batch = a.shape[:-2]
    if math.prod(batch) <= 1:
        return f(a, *others)

    def in_turn(*arrays: jax.Array) -> Any:
        flat = [lax.collapse(array, 0, len(batch)) for array in arrays]
        results = lax.map(lambda parts: f(*parts), flat)
        return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)

    return lax.platform_dependent(a, *others, cpu=in_turn, default=f)


def _failures(out: Out, result: jax.Array) -> jax.Array:
    """PyTorch's `info`, which is 0 for each matrix that gave no trouble."""
    return ~jnp.isfinite(result).all(range(len(out.shape), result.ndim))


def _with_one_batch(a: jax.Array, b: jax.Array) -> list[jax.Array]:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return [jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in (a, b)]


@rule("linalg_solve_triangular")
def _solve_triangular(
    out: Out,
    a: jax.Array,
    b: jax.Array,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> jax.Array:
    a, b = _with_one_batch(a, b)
    options = {"left_side": left, "lower": not upper, "unit_diagonal": unitriangular}
    return _of_each(partial(lax.linalg.triangular_solve, **options), a, b)


@rule("linalg_cholesky_ex")
def _cholesky(out: list[Out], a: jax.Array, upper: bool = False, **options: Any) -> Any:
    factor = _of_each(partial(jnp.linalg.cholesky, upper=upper, symmetrize_input=False), a)
    return factor, _failures(out[1], factor)


@rule("cholesky_solve")
def _cholesky_solve(out: Out, b: jax.Array, factor: jax.Array, upper: bool = False) -> jax.Array:
    factor, b = _with_one_batch(factor, b)
    return _of_each(lambda factor, b: linalg.cho_solve((factor, not upper), b), factor, b)


@rule("linalg_inv_ex")
def _inverse(out: list[Out], a: jax.Array, **options: Any) -> Any:
    inverse = _of_each(jnp.linalg.inv, a)
    return inverse, _failures(out[1], inverse)


@rule("linalg_lu_factor_ex")
def _lu_factor(out: list[Out], a: jax.Array, **options: Any) -> Any:
    """LAPACK counts its pivots from 1."""
    factors, pivots, _ = _of_each(lax.linalg.lu, a)
    is_singular = jnp.any(jnp.diagonal(factors, axis1=-2, axis2=-1) == 0, -1)
    return factors, pivots + 1, is_singular


@rule("lu_unpack")
def _lu_unpack(out: list[Out], factors: jax.Array, pivots: jax.Array, *_: Any) -> Any:
    rows, rank = factors.shape[-2], min(factors.shape[-2:])
    order = lax.linalg.lu_pivots_to_permutation(pivots.astype(jnp.int32) - 1, rows)
    permutation = order[..., None, :] == jnp.arange(rows)[:, None]
    lower = jnp.tril(factors[..., :rank], -1) + jnp.eye(rows, rank, dtype=factors.dtype)
    return _those_asked_for(out, permutation, lower, jnp.triu(factors[..., :rank, :]))


@rule("linalg_lu_solve")
def _lu_solve(
    out: Out, factors: Any, pivots: Any, b: Any, left: bool = True, adjoint: bool = False
) -> jax.Array:
    if not left:
        return _lu_solve(out, factors, pivots, b.mT.conj(), adjoint=not adjoint).mT.conj()

    def solve(factors: jax.Array, pivots: jax.Array, b: jax.Array) -> jax.Array:
        return linalg.lu_solve((factors, pivots - 1), b, 2 * adjoint)

    factors, b = _with_one_batch(factors, b)
    pivots = jnp.broadcast_to(pivots, factors.shape[:-1])
    return _of_each(solve, factors, pivots, b) if b.size else b


@rule("linalg_pinv")
def _pseudo_inverse(
    out: Out, a: jax.Array, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    if hermitian:  # PyTorch then reads the lower triangle alone.
        a = jnp.tril(a) + jnp.tril(a, -1).mT.conj()
    atol = jnp.asarray(0.0 if atol is None else atol)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))
    u, values, vh = _of_each(partial(jnp.linalg.svd, full_matrices=False), a)
    largest = values.max(-1, initial=0)
    is_kept = values > jnp.maximum(atol, rtol * largest)[..., None]
    inverses = jnp.where(is_kept, 1 / values, 0).astype(a.dtype)
    return jnp.matmul(vh.mT.conj() * inverses[..., None, :], u.mT.conj(), precision="highest")


def _those_asked_for(out: list[Out], *results: jax.Array) -> list[jax.Array]:
    """PyTorch gives an empty tensor for each of the others."""
    pairs = zip(out, results, strict=True)
    return [jnp.zeros(own.shape, own.dtype) if 0 in own.shape else result for own, result in pairs]


@rule("linalg_qr")
def _qr(out: list[Out], a: jax.Array, mode: str = "reduced") -> Any:
    return _those_asked_for(
        out, *_of_each(partial(lax.linalg.qr, full_matrices=mode == "complete"), a)
    )


@rule("_linalg_svd")
def _svd(out: list[Out], a: jax.Array, full_matrices: bool = False, *_: Any, **options: Any) -> Any:
    return _those_asked_for(out, *_of_each(partial(jnp.linalg.svd, full_matrices=full_matrices), a))


@rule("_linalg_eigh")
def _eigh(out: list[Out], a: jax.Array, triangle: str = "L", *_: Any) -> Any:
    decompose = partial(jnp.linalg.eigh, UPLO=triangle.upper(), symmetrize_input=False)
    return _those_asked_for(out, *_of_each(decompose, a))


@rule("linalg_matrix_exp")
def _matrix_exponential(out: Out, a: jax.Array) -> jax.Array:
    return _of_each(linalg.expm, widened(a)) if a.size else a
