"""The products of `linear` and of `grouped_matmul` in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.products import Axes, product
from npujax._core.segments import segments
from npujax._core.sharding import broadcast_param_like
from npujax._core.spoiling import spoiled
from npujax._core.tiles import Tiles


class Product(NamedTuple):
    summed: Axes
    precision: lax.PrecisionLike
    spec: tuple  # The result's sharding.
    dtype: Any  # The result's.


class Operands(NamedTuple):
    left: jax.Array
    right: jax.Array
    bias: jax.Array | None = None


def linear_products(
    *all_operands: Operands, products: tuple[Product, ...], widens: bool
) -> list[jax.Array]:
    """With `widens`, a CPU converts the operands to float32 first. No other platform does."""
    results = []
    for (left, right, bias), how in zip(all_operands, products, strict=True):
        multiply = partial(product, summed=how.summed, precision=how.precision, spec=how.spec)
        if widens:
            # This is not a form of the pass, so that `jax.checkpoint`'s policies see the product.
            in_float32 = partial(_in_float32, multiply)
            out = lax.platform_dependent(left, right, cpu=in_float32, default=multiply)
        else:
            out = multiply(left, right)
        if bias is not None:
            out += broadcast_param_like(bias.astype(out.dtype), out)
        results.append(out.astype(how.dtype))
    return results


def _in_float32(multiply: Callable[..., jax.Array], left: jax.Array, right: jax.Array) -> jax.Array:
    return multiply(left.astype(jnp.float32), right.astype(jnp.float32))


def _tiles_product(
    equation: str, a: jax.Array, b: jax.Array, precision: lax.PrecisionLike, widens: bool
) -> jax.Array:
    dtype = checks.compute_dtype(a)
    if widens:  # A CPU multiplies float32 faster than 16 bits, and an accelerator slower.
        a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=dtype)


def grouped_rows(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    bias: jax.Array | None,
    *,
    transposed: bool,
    precision: lax.PrecisionLike,
    widens: bool = True,
) -> jax.Array:
    """Each group of rows times its matrix of `rhs`, or the transpose of that, plus its bias."""
    if lhs.shape[0] == 0 or len(sizes) == 0:
        return jnp.zeros((lhs.shape[0], rhs.shape[1 if transposed else 2]), lhs.dtype)
    tiles = Tiles(sizes, lhs.shape[0])
    equation = "tmk,tnk->tmn" if transposed else "tmk,tkn->tmn"
    out = _tiles_product(equation, tiles.split(lhs), rhs[tiles.group], precision, widens)
    if bias is not None:
        out = out.astype(bias.dtype) + bias[tiles.group, None, :]
    return tiles.join(out.astype(lhs.dtype))


def grouped_outer(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    *,
    precision: lax.PrecisionLike,
    widens: bool = True,
) -> jax.Array:
    """`lhs[group].T @ rhs[group]` for each group of rows."""
    if lhs.shape[0] == 0 or len(sizes) == 0:
        return jnp.zeros((len(sizes), lhs.shape[1], rhs.shape[1]), lhs.dtype)
    tiles = Tiles(sizes, lhs.shape[0])
    products = _tiles_product("tmk,tmn->tkn", tiles.split(lhs), tiles.split(rhs), precision, widens)
    sums = jax.ops.segment_sum(products, tiles.group, len(sizes), indices_are_sorted=True)
    return spoiled(sums, tiles.groups.is_bad).astype(lhs.dtype)


def group_sums(rows: jax.Array, sizes: jax.Array) -> jax.Array:
    groups = segments(sizes, rows.shape[0])
    group = groups.of(jnp.arange(rows.shape[0], dtype=jnp.int32))
    sums = jax.ops.segment_sum(rows, group, len(sizes), indices_are_sorted=True)
    return spoiled(sums, groups.is_bad)
