"""The products by groups in plain JAX.

Each group is padded to whole tiles of about the mean group's size. That makes at most two tiles for
each group, whatever the sizes, so one batched product does them all with twice the least work.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.segments import segments


class _Tiles:
    def __init__(self, sizes: jax.Array, rows: Any) -> None:
        self.rows, group_count = rows, len(sizes)
        self.height = (rows + group_count - 1) // group_count
        self.groups = segments(sizes, rows)
        most = min(2 * group_count - 1, rows) if checks.is_static(rows) else 2 * group_count - 1
        height = jnp.asarray(self.height, jnp.int32)
        self.tiles = segments((self.groups.lengths + height - 1) // height, most)
        self.numbers = jnp.arange(most, dtype=jnp.int32)
        # Tiles that no group needs go to the last, past its end, and so hold no rows.
        self.group = jnp.minimum(self.tiles.of(self.numbers), group_count - 1)

    def split(self, matrix: jax.Array) -> jax.Array:
        """`[rows, K]` as `[tiles, height, K]`, with zeros for padding."""
        within_tile = jnp.arange(self.height, dtype=jnp.int32)
        top = (self.numbers - self.tiles.starts[self.group]) * jnp.int32(self.height)
        within_group = top[:, None] + within_tile[None, :]
        is_row = within_group < self.groups.lengths[self.group, None]
        source = self.groups.starts[self.group, None] + within_group
        return jnp.where(is_row[..., None], matrix.at[source].get(mode="clip"), 0)

    def join(self, tiles: jax.Array) -> jax.Array:
        """The reverse of `split`. Rows of no group are zero."""
        row = jnp.arange(self.rows, dtype=jnp.int32)
        group = self.groups.of(row)
        tile, within_tile = jnp.divmod(row - self.groups.starts[group], jnp.int32(self.height))
        values = tiles.at[self.tiles.starts[group] + tile, within_tile].get(mode="clip")
        return jnp.where(group[:, None] < len(self.groups.starts), values, 0)


def _product(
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
    tiles = _Tiles(sizes, lhs.shape[0])
    equation = "tmk,tnk->tmn" if transposed else "tmk,tkn->tmn"
    out = _product(equation, tiles.split(lhs), rhs[tiles.group], precision, widens)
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
    tiles = _Tiles(sizes, lhs.shape[0])
    products = _product("tmk,tmn->tkn", tiles.split(lhs), tiles.split(rhs), precision, widens)
    sums = jax.ops.segment_sum(products, tiles.group, len(sizes), indices_are_sorted=True)
    return sums.astype(lhs.dtype)


def group_sums(rows: jax.Array, sizes: jax.Array) -> jax.Array:
    count = rows.shape[0]
    group = segments(sizes, count).of(jnp.arange(count, dtype=jnp.int32))
    return jax.ops.segment_sum(rows, group, len(sizes), indices_are_sorted=True)
