"""Fourier transforms and linear algebra.

Where PyTorch raises for a matrix that is singular, or not positive definite, these give NaN or
infinity.
"""

import math
from collections.abc import Sequence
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
    return lax.linalg.triangular_solve(a, b, **options)


@rule("linalg_cholesky_ex")
def _cholesky(out: list[Out], a: jax.Array, upper: bool = False, **options: Any) -> Any:
    factor = jnp.linalg.cholesky(a, upper=upper, symmetrize_input=False)
    return factor, _failures(out[1], factor)


@rule("cholesky_solve")
def _cholesky_solve(out: Out, b: jax.Array, factor: jax.Array, upper: bool = False) -> jax.Array:
    factor, b = _with_one_batch(factor, b)
    return linalg.cho_solve((factor, not upper), b)


@rule("linalg_inv_ex")
def _inverse(out: list[Out], a: jax.Array, **options: Any) -> Any:
    inverse = jnp.linalg.inv(a)
    return inverse, _failures(out[1], inverse)


@rule("linalg_lu_factor_ex")
def _lu_factor(out: list[Out], a: jax.Array, **options: Any) -> Any:
    """LAPACK counts its pivots from 1."""
    factors, pivots, _ = lax.linalg.lu(a)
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
    if left:
        factors, b = _with_one_batch(factors, b)
        pivots = jnp.broadcast_to(pivots, factors.shape[:-1])
        return linalg.lu_solve((factors, pivots - 1), b, 2 * adjoint) if b.size else b
    return _lu_solve(out, factors, pivots, b.mT.conj(), adjoint=not adjoint).mT.conj()


@rule("linalg_pinv")
def _pseudo_inverse(
    out: Out, a: jax.Array, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Any:
    if hermitian:  # PyTorch then reads the lower triangle alone.
        a = jnp.tril(a) + jnp.tril(a, -1).mT.conj()
    atol = jnp.asarray(0.0 if atol is None else atol)
    if rtol is None:
        rtol = jnp.where(atol > 0, 0, jnp.finfo(a.dtype).eps * max(a.shape[-2:]))
    u, values, vh = jnp.linalg.svd(a, full_matrices=False)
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
    return _those_asked_for(out, *lax.linalg.qr(a, full_matrices=mode == "complete"))


@rule("_linalg_svd")
def _svd(out: list[Out], a: jax.Array, full_matrices: bool = False, *_: Any, **options: Any) -> Any:
    return _those_asked_for(out, *jnp.linalg.svd(a, full_matrices))


@rule("_linalg_eigh")
def _eigh(out: list[Out], a: jax.Array, triangle: str = "L", *_: Any) -> Any:
    return _those_asked_for(out, *jnp.linalg.eigh(a, triangle.upper(), symmetrize_input=False))


@rule("linalg_matrix_exp")
def _matrix_exponential(out: Out, a: jax.Array) -> jax.Array:
    return linalg.expm(widened(a)) if a.size else a
