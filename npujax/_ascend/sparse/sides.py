"""How the queries, or the keys, of Ascend's two sparse operators lie in their arrays."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common.ascend_checks import between_ends
from npujax._ascend.kv_cache import sequences
from npujax._ascend.kv_cache.layouts import Axes
from npujax._core import checks
from npujax._core.spoiling import spoiled
from npujax._ops.kv_cache import pages


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Side:
    lengths: Any  # Plain, and one for each sequence.
    table: Any
    layout: str = field(metadata={"static": True})
    size: int = field(metadata={"static": True})  # Of `S`, once the sequences are side by side.

    @property
    def counts(self) -> jax.Array:
        return jnp.clip(self.lengths, 0, self.size)

    def are_bad(self, array: jax.Array) -> jax.Array:
        """For each sequence, whether its traced length, or a page that it reads, does not fit."""
        return sequences.do_not_fit(self.lengths, self.size, array.shape, self.table)

    def dense(self, array: jax.Array) -> jax.Array:
        """As `[B, S, ...]`, with zeros past each length."""
        if self.layout == "TND":
            return sequences.from_packed(array, self.lengths, self.size)
        if self.layout == "PA_BSND":
            copied = sequences.from_pages(array, Axes("BSND", array.shape[2]), self.table)
            return sequences.without_padding(copied, self.lengths)
        return sequences.without_padding(array, self.lengths)

    def restored(
        self, dense: jax.Array, like: jax.Array, is_bad: jax.Array, fill: float = 0
    ) -> jax.Array:
        """A result for each query, in the layout of the queries `like`. Bad ones are spoiled."""
        dense = spoiled(dense, is_bad)
        if self.layout == "TND":
            return sequences.to_packed(dense, self.lengths, len(like), fill)
        return dense


def of_queries(query: Any, layout: Any, lengths: Any) -> Side:
    layout = checks.choice("layout_query", layout, "BSND", "TND")
    return _unpaged("query", query, layout, "actual_seq_lengths_query", lengths)


def of_keys(
    key: Any, layout_name: str, layout: Any, name: str, lengths: Any, table: Any, queries: Side
) -> Side:
    """`name` is that of the lengths."""
    layout = checks.choice(layout_name, layout, "BSND", "TND", "PA_BSND")
    if (layout == "PA_BSND") != (table is not None):
        raise ValueError(f"block_table must be given with {layout_name} PA_BSND, and with no other")
    side = (
        _unpaged("key", key, layout, name, lengths)
        if table is None
        else _paged(key, name, lengths, table)
    )
    if len(side.lengths) != len(queries.lengths):
        raise ValueError(
            f"key and {name} must have the {len(queries.lengths)} sequences of query and"
            f" actual_seq_lengths_query, got {len(side.lengths)}"
        )
    if key.shape[-2] != 1:
        raise ValueError(f"key must have one head, got shape {key.shape}")
    return side


def _listed(name: str, lengths: Any, layout: str) -> Any:
    if lengths is None:
        raise ValueError(f"the layout {layout} needs {name}")
    lengths = checks.naturals(name, lengths)
    checks.rank(name, lengths, "B")
    return lengths


def _unpaged(array_name: str, array: Any, layout: str, name: str, lengths: Any) -> Side:
    checks.floats(**{array_name: array})
    checks.rank(array_name, array, *layout)
    if layout == "TND":
        plain = between_ends(name, _listed(name, lengths, layout))
        plain = checks.lengths(name, plain, len(array), array_name)
        return Side(plain, None, layout, sequences.room_for(plain, len(array)))
    batch, size = array.shape[:2]
    plain = np.full(batch, size, np.int32) if lengths is None else _listed(name, lengths, layout)
    checks.shape(name, plain, (batch,), "[B]", **{array_name: array})
    sequences.require_at_most(name, plain, size, array_name)
    return Side(plain, None, layout, size)


def _paged(key: Any, name: str, lengths: Any, table: Any) -> Side:
    checks.floats(key=key)
    pages.check_pages("key", key)
    plain = _listed(name, lengths, "PA_BSND")
    table = pages.checked_table(
        pages.TableNames("block_table", "key", name), table, key.shape[:2], plain
    )
    table = sequences.in_use(table, plain, key.shape[1])
    return Side(plain, table, "PA_BSND", table.shape[1] * key.shape[1])
