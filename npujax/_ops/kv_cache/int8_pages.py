"""A cache of int8, of which only the rows that are read get widened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._ops.kv_cache.slots import read_slots


class Int8Pages(NamedTuple):
    """They stand for `(values + offset) * scale`. Any of the last two's four axes may be 1."""

    values: jax.Array
    scale: jax.Array
    offset: jax.Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def checked(name: str, pages: Any, scale: Any, offset: Any) -> Any:
    """`name` is "key" or "value". Pages of floats are given back as they are."""
    numbers = {f"{name}_scale": scale, f"{name}_offset": offset}
    if pages.dtype != np.int8:
        for number_name, number in numbers.items():
            if number is not None:
                raise TypeError(f"{number_name} needs int8 in {name}_pages, got {pages.dtype}")
        return pages
    if scale is None:
        raise TypeError(f"{name}_pages of int8 need a {name}_scale")

    def with_four_axes(number_name: str, number: Any) -> Any:
        if number is None:
            return None
        if not checks.is_array(number):
            number = checks.narrow(checks.number(number_name, number), checks.compute_dtype())
        checks.floats(**{number_name: number})
        checks.broadcasts(number_name, number, pages.shape, "[P, page, K, D]")
        return number.reshape(*[1] * (4 - number.ndim), *number.shape)

    return Int8Pages(pages, *map(with_four_axes, numbers, numbers.values()))


def read_widened(pages: Any, slots: jax.Array, dtype: np.dtype) -> jax.Array:
    """Of either kind of pages. A slot of -1 gives zeros."""
    if not isinstance(pages, Int8Pages):
        return read_slots(pages, slots, 0).astype(dtype)
    rows = read_slots(pages.values, slots, 0).astype(dtype)
    if 0 in pages.shape:
        return rows
    page, row = jnp.divmod(slots, pages.shape[1])

    def of_slots(numbers: jax.Array) -> jax.Array:
        """An index into an axis of 1 is clipped to 0. A slot that is not read may hold NaN."""
        own = numbers.at[page, row].get(mode="clip").astype(dtype)
        return jnp.where((slots >= 0)[..., None, None], own, 0)

    if pages.offset is not None:
        rows += of_slots(pages.offset)
    return rows * of_slots(pages.scale)
