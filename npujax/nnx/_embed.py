"""`Embed`, with PyTorch's `max_norm` and `padding_idx`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.bits import on_bits
from npujax._core.checks import Array, Indices
from npujax._core.sharding import append_axis_spec, explicit_out_sharding, spec_of
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.renorm.formula import row_numbers
from npujax.nnx._initializers import initialized, lecun_normal
from npujax.nnx._linear import linear_in


class Embed(nnx.Module):
    """Looks up rows of `weight` `[num_embeddings, features]`.

    Args:
        num_embeddings: The count of rows.
        features: The size of each.
        max_norm: With it, a call first rescales the rows that it reads and **stores** them in
            `weight`, as `torch.nn.Embedding` does. `nnx.grad` keeps that write, and `jax.grad` does
            not. Under `nnx.scan` the layer must be part of the carry.
        norm_type: As in `npujax.embedding_renorm`.
        dtype: Of the result. None is the table's.
        param_dtype: Of the table.
        embedding_init: As in Flax, whose layout this has. None gives a variance of `1 / features`.
        padding_idx: A row that starts as zeros and gets no gradient from a lookup, as in PyTorch. A
            negative one counts from the end.
        rngs: Flax's random streams.

    Raises:
        ValueError: A size is below 1, `padding_idx` names no row, or the initializer gives another
            shape.
        TypeError: A dtype is not a float's, or the initializer is not callable.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = Embed(2, 4, max_norm=1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> print(layer([0]).round(4), layer.attend(jnp.ones(4)).round(4))
        [[0.5 0.5 0.5 0.5]] [2. 4.]
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: nnx.Initializer | None = None,
        padding_idx: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.count("num_embeddings", num_embeddings)
        self.features = checks.count("features", features)
        self.max_norm = None if max_norm is None else checks.static_number("max_norm", max_norm)
        self.norm_type = checks.static_number("norm_type", norm_type)
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        self.padding_idx = _checked_padding(padding_idx, self.num_embeddings)
        shape = self.num_embeddings, self.features
        initializer: Any = lecun_normal if embedding_init is None else embedding_init
        table = initialized("embedding_init", initializer, rngs, shape, self.param_dtype)
        self.weight = nnx.Param(table)
        if self.padding_idx is not None:
            is_padding = jnp.arange(self.num_embeddings)[:, None] == self.padding_idx
            self.weight[...] = jnp.where(is_padding, 0, self.weight[...])

    def __call__(self, indices: Indices) -> jax.Array:
        """The `[..., features]` rows for `[...]` indices.

        One out of range is an `IndexError` or, if it is traced, gives a row of NaN.
        """
        table = self.weight[...]
        indices = checks.indices(indices, len(table))
        if self.max_norm is not None:
            table = embedding_renorm(table, indices, self.max_norm, self.norm_type)
            self.weight[...] = table
        ids = row_numbers(jnp.asarray(indices), len(table))
        spec = append_axis_spec(spec_of(ids), spec_of(table)[1])
        sharding = explicit_out_sharding(spec, ids, table)

        def look_up(ids: jax.Array, table: jax.Array) -> jax.Array:
            # Integers are filled with all ones, which as the bits of a float are NaN too.
            return table.at[ids].get(mode="fill", out_sharding=sharding)

        rows = on_bits(look_up, ids, table)  # So a frequent row's gradient is summed in float32.
        if self.padding_idx is not None:
            rows = jnp.where(ids[..., None] == self.padding_idx, jax.lax.stop_gradient(rows), rows)
        return rows if self.dtype is None else rows.astype(self.dtype)

    def attend(self, query: Array) -> jax.Array:
        """`query @ weight.T`, from `[..., features]` to `[..., num_embeddings]`, for tied weights.

        It rescales no row. Another last axis is a `ValueError`.
        """
        checks.floats(query=query)
        checks.rank("query", query, "...", "features")
        checks.shape("query", query, (*query.shape[:-1], self.features), "[..., features]")
        return linear_in(self.dtype, query, self.weight[...], None)


def _checked_padding(padding_idx: Any, rows: int) -> int | None:
    if padding_idx is None:
        return None
    return checks.whole("padding_idx", padding_idx, -rows, rows - 1) % rows
