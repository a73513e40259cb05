"""Attention for a few queries of each sequence, in plain JAX, in `scale`'s dtype."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.soft_cap import capped
from npujax._ops.attention.formula import inverse
from npujax._ops.attention.operands import Inputs
from npujax._ops.pages.formula import read_slots, slots_of


class SeenKeys(NamedTuple):
    """Query `t` sees keys `begin[t]` to `end[t]` of `sequence[t]`, a row of `table`."""

    table: jax.Array
    sequence: jax.Array
    begin: jax.Array
    end: jax.Array


def decode(
    inputs: Inputs, seen: SeenKeys, *, soft_cap: float | None
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. The keys and values of `inputs` are pages. It reads the whole table."""
    query, key_pages, value_pages, _, sink, scale = inputs
    tokens, heads, width = query.shape
    _, page_size, key_heads, value_width = value_pages.shape
    position = jnp.arange(seen.table.shape[1] * page_size, dtype=jnp.int32)[None, :]
    is_seen = (position >= seen.begin[:, None]) & (position < seen.end[:, None])
    slots = jnp.where(
        is_seen, slots_of(key_pages, seen.table, seen.sequence[:, None], position), -1
    )
    keys, values = (
        read_slots(pages, slots).astype(scale.dtype) for pages in (key_pages, value_pages)
    )

    sees_a_key = (seen.begin < seen.end)[:, None, None]
    queries = jnp.where(sees_a_key, query, 0).astype(scale.dtype)
    grouped = queries.reshape(tokens, key_heads, heads // key_heads, width)
    logits = scale * jnp.einsum("tkgd,tjkd->tkgj", grouped, keys, precision="highest")
    logits = jnp.where(is_seen[:, None, None, :], capped(logits, soft_cap), -jnp.inf)
    sinks = jnp.full(heads, -jnp.inf, scale.dtype) if sink is None else sink.astype(scale.dtype)
    sinks = sinks.reshape(1, *grouped.shape[1:3])
    largest = jnp.maximum(logits.max(-1, initial=jnp.finfo(scale.dtype).min), sinks)
    largest = lax.stop_gradient(largest)
    weights = jnp.exp(logits - largest[..., None])
    total = weights.sum(-1) + jnp.exp(sinks - largest)

    out = jnp.einsum("tkgj,tjkd->tkgd", weights, values, precision="highest")
    out = (out * inverse(total)[..., None]).reshape(tokens, heads, value_width)
    lse = jnp.where(total == 0, -jnp.inf, largest + jnp.log(jnp.where(total == 0, 1, total)))
    return out.astype(query.dtype), lse.reshape(tokens, heads)
