"""Groups of rows with traced sizes, laid out as tiles of one static height.

Each group is padded to whole tiles of about the mean group's size. That makes at most two tiles for
each group, whatever the sizes, so the padding at most doubles the work.
"""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.bits import take_rows
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled


class Tiles:
    """There must be at least one row and one group.

    Attributes:
        group: The group of each tile. Tiles that no group needs go to the last, and hold no rows.
        is_row: `[tiles, height]`: which places hold a row.
    """

    def __init__(self, sizes: jax.Array, rows: Any, tallest: int | None = None) -> None:
        group_count = len(sizes)
        self.rows, self.height = rows, (rows + group_count - 1) // group_count
        most = 2 * group_count - 1
        if checks.is_static(rows):
            self.height = min(self.height, tallest or rows)
        elif tallest:
            self.height = tallest
        if checks.is_static(self.height):
            most = (rows + group_count * (self.height - 1)) // self.height
        height = jnp.asarray(self.height, jnp.int32)
        self.groups = segments(sizes, rows)
        self.tiles = segments((self.groups.lengths + height - 1) // height, most)
        numbers = jnp.arange(most, dtype=jnp.int32)
        self.group = jnp.minimum(self.tiles.of(numbers), group_count - 1)

        top = (numbers - self.tiles.starts[self.group]) * height
        within_group = top[:, None] + jnp.arange(self.height, dtype=jnp.int32)[None, :]
        self.is_row = within_group < self.groups.lengths[self.group, None]
        self._source = self.groups.starts[self.group, None] + within_group

    def split(self, array: jax.Array) -> jax.Array:
        """`[rows, ...]` as `[tiles, height, ...]`, with zeros for padding."""
        return _or_zeros(self.is_row, array.at[self._source].get(mode="clip"))

    def one_tile(self, number: jax.Array, array: jax.Array) -> jax.Array:
        """`split(array)[number]`, for a loop that is not to keep a copy of all the rows."""
        return _or_zeros(self.is_row[number], take_rows(array, self._source[number]))

    def join(self, tiled: jax.Array) -> jax.Array:
        """The reverse of `split`. Rows of no group are zero, and those of a bad one are spoiled."""
        row = jnp.arange(self.rows, dtype=jnp.int32)
        group = self.groups.of(row)
        tile, within_tile = jnp.divmod(row - self.groups.starts[group], jnp.int32(self.height))
        values = tiled.at[self.tiles.starts[group] + tile, within_tile].get(mode="clip")
        is_in_a_group = group < len(self.groups.starts)
        return spoiled(_or_zeros(is_in_a_group, values), self.groups.bad_rows(self.rows))


def _or_zeros(is_kept: jax.Array, array: jax.Array) -> jax.Array:
    is_kept = jnp.expand_dims(is_kept, range(is_kept.ndim, array.ndim))
    return jnp.where(is_kept, array, jnp.zeros((), array.dtype))
