"""Ascend's five layouts of attention's arrays, to and from `[B, S, N, D]`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.segments import segments

NAMES = "BSND", "BNSD", "BSH", "SBH", "TND"
_REPEATS = 8  # Of each of the softmax's statistics.


class Layout(NamedTuple):
    name: str
    heads: int
    key_heads: int
    statistics_by_token: bool = False  # Under TND: `softmax_layout="TND"`.

    def standard_shape(self, shape: tuple[int, ...], heads: int) -> tuple[int, ...]:
        size = dict(zip(self.name, shape, strict=True))
        if self.name == "TND":
            return 1, *shape
        if "H" in size:
            return size["B"], size["S"], heads, size["H"] // heads
        return size["B"], size["S"], size["N"], size["D"]

    def to_standard(self, array: jax.Array, heads: int) -> jax.Array:
        shape = self.standard_shape(array.shape, heads)
        return self._swapped(array).reshape(shape)

    def from_standard(self, array: jax.Array) -> jax.Array:
        if self.name == "TND":
            return array[0]
        return self._swapped(jax.lax.collapse(array, 2) if "H" in self.name else array)

    def _swapped(self, array: jax.Array) -> jax.Array:
        axes = {"BNSD": (1, 2), "SBH": (0, 1)}.get(self.name)
        return array.swapaxes(*axes) if axes else array

    def statistics_shape(self, batch: int, queries: int) -> tuple[int, ...]:
        if self.name == "TND":
            return queries, self.heads, _REPEATS
        return batch, self.heads, queries, _REPEATS

    def from_statistics(self, statistic: jax.Array, query_lengths: Any) -> jax.Array:
        """`[B, Sq, N]` as the operator returns it."""
        if self.name != "TND":
            laid_out = statistic.swapaxes(1, 2)
        elif self.statistics_by_token:
            laid_out = statistic[0]
        else:
            places = self._places(statistic.shape[1], query_lengths)
            flat = jnp.zeros(places.size, statistic.dtype).at[places].set(statistic[0])
            laid_out = flat.reshape(places.shape)
        return jnp.repeat(laid_out[..., None], _REPEATS, -1)

    def to_statistics(self, repeated: jax.Array, query_lengths: Any) -> jax.Array:
        """The reverse of `from_statistics`."""
        laid_out = repeated[..., 0]
        if self.name != "TND":
            return laid_out.swapaxes(1, 2)
        if not self.statistics_by_token:
            laid_out = laid_out.ravel()[self._places(len(laid_out), query_lengths)]
        return laid_out[None]

    def _places(self, tokens: int, lengths: jax.Array) -> jax.Array:
        """`[T, N]`: where each lies when the sequences' `[N, length]` blocks are joined."""
        # Tokens past the total make one more sequence.
        sequences = segments(jnp.pad(lengths, (0, 1), constant_values=tokens), tokens)
        token = jnp.arange(tokens, dtype=jnp.int32)
        sequence = sequences.of(token)
        start, length = sequences.starts[sequence, None], sequences.lengths[sequence, None]
        head = jnp.arange(self.heads, dtype=jnp.int32)[None, :]
        return start * self.heads + head * length + (token[:, None] - start)


def layout_of(input_layout: Any, head_num: Any, softmax_layout: Any, **arrays: Any) -> Layout:
    """`arrays` are the query, the key and the value, whose ranks and heads it checks."""
    spelled = input_layout.upper() if isinstance(input_layout, str) else input_layout
    name = checks.choice("input_layout", spelled, *NAMES)
    by_token = checks.choice("softmax_layout", softmax_layout, "", "TND") == "TND"
    if by_token and name != "TND":
        raise ValueError(f"softmax_layout='TND' needs input_layout='TND', got {input_layout!r}")
    heads = checks.count("head_num", head_num)
    for array_name, array in arrays.items():
        if array.ndim != len(name):
            raise ValueError(
                f"{array_name} must have {len(name)} axes for input_layout {name},"
                f" got {array.shape}"
            )
    query, key, value = arrays.values()
    if "N" in name:
        found, key_heads = (array.shape[name.index("N")] for array in (query, key))
        if found != heads:
            raise ValueError(
                f"head_num must be the {found} heads of query under {name}, got {heads}"
            )
        return Layout(name, heads, key_heads, by_token)
    width = _quotient("query", query, heads, "head_num")
    key_heads = _quotient("key", key, width, "the width of a head of query")
    _quotient("value", value, key_heads, "the heads of key")
    return Layout(name, heads, key_heads)


def _quotient(name: str, array: Any, divisor: int, what: str) -> int:
    if array.shape[-1] == 0 or array.shape[-1] % divisor != 0:
        raise ValueError(
            f"the last axis of {name} must be a positive multiple of {what}, {divisor},"
            f" got {array.shape}"
        )
    return array.shape[-1] // divisor
