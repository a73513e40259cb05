"""Matrix products and distances."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.products import resolve_precision
from npujax.torch._to_jax.aten.table import Out, cast, rule, wide_dtype, widened


@rule("mm", "bmm", "mv", "dot", "_int_mm")
def _product(out: Out, a: jax.Array, b: jax.Array, *_: Any) -> jax.Array:
    dtype = wide_dtype(out.dtype)
    return jnp.matmul(a, b, precision=resolve_precision(None), preferred_element_type=dtype)


def _added(x: jax.Array, product: jax.Array, beta: Any = 1, alpha: Any = 1) -> jax.Array:
    """With a `beta` of 0, PyTorch does not read `x`, which may hold NaN."""
    scaled = product * cast(alpha, product.dtype)
    is_unread = not isinstance(beta, jax.Array) and beta == 0
    return scaled if is_unread else scaled + widened(x) * cast(beta, product.dtype)


@rule("addmm", "baddbmm", "addmv")
def _add_product(out: Out, x: jax.Array, a: jax.Array, b: jax.Array, **factors: Any) -> jax.Array:
    return _added(x, _product(out, a, b), **factors)


@rule("addbmm")
def _add_products(out: Out, x: jax.Array, a: jax.Array, b: jax.Array, **factors: Any) -> jax.Array:
    return _added(x, _product(out, a, b).sum(0), **factors)


@rule("_trilinear")
def _trilinear(out: Out, *arguments: Any) -> jax.Array:
    """Each of three arrays lacks some axes of their product, of which others are then summed."""
    arrays, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    axes = range(arrays[0].ndim + len(lacking[0]))
    operands: list[Any] = []
    for array, lacked in zip(arrays, lacking, strict=True):
        operands += [widened(array), [axis for axis in axes if axis not in lacked]]
    kept = [axis for axis in axes if axis not in summed]
    return jnp.einsum(*operands, kept, precision=resolve_precision(None))


def _norms(differences: jax.Array, p: float) -> jax.Array:
    if differences.shape[-1] == 0:
        return jnp.zeros(differences.shape[:-1], differences.dtype)
    return jnp.linalg.norm(widened(differences), p, axis=-1)


def _norms_backward(grad: jax.Array, differences: jax.Array, p: float, norms: jax.Array) -> Any:
    """The gradient of the differences. At a distance of 0 it is 0."""
    grad, norms, sizes = grad[..., None], norms[..., None], jnp.abs(differences)
    slopes = sizes == norms if p == math.inf else (sizes / norms) ** (p - 1)
    return jnp.where((sizes == 0) | (p == 0), 0, grad * jnp.sign(differences) * slopes)


@rule("_cdist_forward")
def _cdist(out: Out, a: jax.Array, b: jax.Array, p: float, *_: Any) -> jax.Array:
    return _norms(a[..., :, None, :] - b[..., None, :, :], p)


@rule("_cdist_backward")
def _cdist_backward(
    out: Out, grad: jax.Array, a: jax.Array, b: jax.Array, p: float, norms: jax.Array
) -> jax.Array:
    terms = _norms_backward(grad, a[..., :, None, :] - b[..., None, :, :], p, norms).sum(-2)
    return terms if terms.size else jnp.zeros(out.shape, out.dtype)


@rule("_pdist_forward")
def _pdist(out: Out, x: jax.Array, p: float = 2) -> jax.Array:
    first, second = np.triu_indices(len(x), 1)
    return _norms(x[first] - x[second], p)


@rule("_pdist_backward")
def _pdist_backward(out: Out, grad: jax.Array, x: jax.Array, p: float, norms: jax.Array) -> Any:
    first, second = np.triu_indices(len(x), 1)
    terms = _norms_backward(grad, x[first] - x[second], p, norms)
    return jnp.zeros_like(x).at[first].add(terms).at[second].add(-terms)
