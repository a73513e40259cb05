"""Products by groups, one tile of rows at a time, so that only one group's matrix is widened."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.bits import map_in_floats, take_rows
from npujax._core.sharding import vary_as
from npujax._core.tiles import Tiles


def by_groups(
    product: Callable[[Any, Any], jax.Array],
    of_rows: Any,
    of_groups: Any,
    sizes: jax.Array,
    is_frozen: Callable[[jax.Array], bool] = lambda array: array.dtype.itemsize == 1,
) -> jax.Array:
    """`product(some rows, their group's arrays)` for all the rows, grouped as in `grouped_matmul`.

    Each array in the tree `of_rows` begins with the rows. Each in `of_groups` begins with the
    groups, or with an axis of 1 if they share it. `is_frozen` says which of those have no gradient.
    """
    rows = jax.tree.leaves(of_rows)[0].shape[0]
    if rows == 0 or len(sizes) == 0:
        one_group = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), of_groups)
        result = jax.eval_shape(product, of_rows, one_group)
        return jnp.zeros(result.shape, result.dtype)
    tiles = Tiles(sizes, rows)
    # Gathered inside the loop, an array would get a whole gradient at each step. So that is only
    # for the frozen ones, which are the bulk.
    arrays, tree = jax.tree.flatten(of_groups)
    gathered = [None if is_frozen(a) else take_rows(a, tiles.group) for a in arrays]

    def of_a_tile(group: jax.Array, own_rows: Any, own_gathered: list[Any]) -> jax.Array:
        pairs = zip(arrays, own_gathered, strict=True)
        own = [take_rows(whole, group) if part is None else part for whole, part in pairs]
        return product(own_rows, jax.tree.unflatten(tree, own))

    @jax.checkpoint  # Otherwise the backward pass would keep each tile's matrix.
    def unless_empty(tile: tuple) -> jax.Array:
        has_rows, *operands = tile
        result = jax.eval_shape(of_a_tile, *operands)
        zeros = vary_as(jnp.zeros(result.shape, result.dtype), sizes)
        return lax.cond(has_rows, lambda: of_a_tile(*operands), lambda: zeros)

    by_tile = tiles.is_row[:, 0], tiles.group, jax.tree.map(tiles.split, of_rows), gathered
    return tiles.join(map_in_floats(unless_empty, by_tile))
