"""Operators that read or write at indices.

PyTorch refuses an index that is out of range, which a traced program cannot do. So reading there
gives NaN, and writing there makes all the written values NaN.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import npujax
from npujax._core.spoiling import spoiled, spoiled_value
from npujax.torch._to_jax.aten.table import Out, along, cast, is_float, rule, wide_dtype, widened

# For each of the first axes, the indices along it, or None to keep it whole.
Places = Sequence[jax.Array | None]


def _checked(index: jax.Array, size: int, *, wraps: bool) -> jax.Array:
    """As int32, with `size` for each that is out of range."""
    index = index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)
    if wraps:
        index = jnp.where(index < 0, index + size, index)
    return jnp.where((index >= 0) & (index < size), index, size).astype(jnp.int32)


def _all_checked(x: jax.Array, places: Places, wraps: bool) -> list[Any]:
    return [
        slice(None) if index is None else _checked(index, size, wraps=wraps)
        for index, size in zip(places, x.shape, strict=False)
    ]


def _read(out: Out, x: jax.Array, places: Places, *, wraps: bool = False) -> jax.Array:
    x, fill = jnp.atleast_1d(x), spoiled_value(x.dtype)
    if x.size == 0:
        return jnp.full(out.shape, fill)
    indices = tuple(_all_checked(x, places, wraps))
    return x.at[indices].get(mode="fill", fill_value=fill.item()).reshape(out.shape)


def _write(
    x: jax.Array, places: Places, values: Any, how: str, *, wraps: bool = False
) -> jax.Array:
    """`how` names a method of `x.at[...]`."""
    if x.size == 0:
        return x
    target = jnp.atleast_1d(x if how == "set" else widened(x))
    indices = _all_checked(target, places, wraps)
    is_bad = jnp.zeros((), bool)
    for index, size in zip(indices, target.shape, strict=False):
        if not isinstance(index, slice):
            is_bad |= jnp.any(index == size)
    values = spoiled(jnp.asarray(cast(values, target.dtype)), is_bad)
    if x.dtype == bool:
        how = {"add": "max", "multiply": "min"}.get(how, how)
    return getattr(target.at[tuple(indices)], how)(values, mode="clip").reshape(x.shape)


def _on_axis(x: jax.Array, dim: int, index: jax.Array) -> Places:
    return [*[None] * (dim % max(x.ndim, 1)), index]


def _spread(dim: int, index: jax.Array) -> Places:
    """The places that `gather` reads and `scatter` writes."""
    index = jnp.atleast_1d(index)
    places = list(jnp.indices(index.shape, jnp.int32, sparse=True))
    places[dim] = index
    return places


def _corner(source: Any, index: jax.Array) -> Any:
    """`scatter` reads only as much of its source as it has indices."""
    if jnp.ndim(source) == 0:
        return source
    return source[tuple(map(slice, jnp.atleast_1d(index).shape))]


@rule("index", "_unsafe_index")
def _index(out: Out, x: jax.Array, places: Places) -> jax.Array:
    return _read(out, x, places, wraps=True)


@rule("index_select")
def _index_select(out: Out, x: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    return _read(out, x, _on_axis(x, dim, index))


@rule("gather")
def _gather(out: Out, x: jax.Array, dim: int, index: jax.Array, **options: Any) -> jax.Array:
    return _read(out, x, _spread(dim, index)) if index.size else jnp.zeros(out.shape, out.dtype)


@rule("embedding")
def _embedding(out: Out, table: jax.Array, ids: jax.Array, *_: Any) -> jax.Array:
    return _read(out, table, [ids])


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Out, grad: jax.Array, ids: jax.Array, rows: int, padding: int, scales_by_count: bool
) -> jax.Array:
    grad = widened(grad)
    if scales_by_count:
        counts = _write(jnp.zeros(rows, grad.dtype), [ids], 1, "add")
        grad /= counts[ids][..., None]
    if padding >= 0:
        grad = jnp.where(ids[..., None] == padding, 0, grad)
    return _write(jnp.zeros(out.shape, grad.dtype), [ids], grad, "add")


@rule("embedding_renorm")
def _renorm(out: Out, table: jax.Array, ids: jax.Array, limit: float, order: float) -> jax.Array:
    return npujax.embedding_renorm(table, ids, limit, order)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def _index_put(
    out: Out, x: jax.Array, places: Places, values: Any, accumulate: bool = False, *_: Any
) -> jax.Array:
    """A mask comes alone, and with one value: `decompositions.py` sees to the other cases."""
    masks = [(axis, p) for axis, p in enumerate(places) if p is not None and p.dtype == bool]
    if not masks:
        indexed = jax.eval_shape(lambda: x[tuple(_all_checked(x, places, wraps=True))])
        values = values.reshape(values.shape[max(values.ndim - indexed.ndim, 0) :])
        return _write(x, places, values, "add" if accumulate else "set", wraps=True)
    ((axis, mask),) = masks
    mask = mask.reshape(mask.shape + (1,) * (x.ndim - axis - mask.ndim))
    value = cast(values.reshape(()), x.dtype)
    return jnp.where(mask, x + value if accumulate else value, x)


@rule("index_add")
def _index_add(
    out: Out, x: jax.Array, dim: int, index: jax.Array, source: jax.Array, alpha: Any = 1
) -> jax.Array:
    terms = widened(source) * cast(alpha, wide_dtype(source.dtype))
    return _write(x, _on_axis(x, dim, index.ravel()), terms, "add")


@rule("index_copy")
def _index_copy(out: Out, x: jax.Array, dim: int, index: jax.Array, source: jax.Array) -> jax.Array:
    return _write(x, _on_axis(x, dim, index.ravel()), source, "set")


@rule("put")
def _put(
    out: Out, x: jax.Array, index: jax.Array, source: jax.Array, accumulate: bool = False
) -> jax.Array:
    return _index_put(out, x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(x.shape)


@rule("scatter")
def _scatter(
    out: Out, x: jax.Array, dim: int, index: jax.Array, source: Any, reduce: str = "set"
) -> jax.Array:
    return _write(x, _spread(dim, index), _corner(source, index), reduce) if index.size else x


@rule("scatter_add")
def _scatter_add(out: Out, x: jax.Array, dim: int, index: jax.Array, source: Any) -> jax.Array:
    return _scatter(out, x, dim, index, source, "add")


def _reduce_into(
    x: jax.Array, places: Places, source: jax.Array, reduce: str, include_self: bool
) -> jax.Array:
    how = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        # Any of the values that meet at a place may start a maximum or a minimum.
        x = _write(x, places, {"add": 0, "multiply": 1}.get(how, source), "set")
    reduced = _write(x, places, source, how)
    if reduce != "mean":
        return reduced
    counts = _write(jnp.full(x.shape, int(include_self), jnp.int32), places, 1, "add")
    counts = jnp.maximum(counts, 1).astype(reduced.dtype)
    return reduced / counts if is_float(x.dtype) else reduced // counts


@rule("scatter_reduce")
def _scatter_reduce(
    out: Out,
    x: jax.Array,
    dim: int,
    index: jax.Array,
    source: jax.Array,
    reduce: str,
    include_self: bool = True,
) -> jax.Array:
    if index.size == 0:
        return x
    return _reduce_into(x, _spread(dim, index), _corner(source, index), reduce, include_self)


@rule("index_reduce")
def _index_reduce(
    out: Out,
    x: jax.Array,
    dim: int,
    index: jax.Array,
    source: jax.Array,
    reduce: str,
    include_self: bool = True,
) -> jax.Array:
    return _reduce_into(x, _on_axis(x, dim, index.ravel()), source, reduce, include_self)


def _ranks(mask: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The mask in that shape, and for each element how many before it are true."""
    mask = jnp.broadcast_to(mask, shape)
    return mask, (jnp.cumsum(mask, dtype=jnp.int32) - mask.ravel()).reshape(shape)


@rule("masked_scatter")
def _masked_scatter(out: Out, x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    mask, ranks = _ranks(mask, out.shape)
    return jnp.where(mask, _read(out, source.ravel(), [ranks]), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(out: Out, grad: jax.Array, mask: jax.Array, *_: Any) -> jax.Array:
    mask, ranks = _ranks(mask, grad.shape)
    size = math.prod(out.shape)
    chosen = jnp.zeros(size, grad.dtype).at[jnp.where(mask, ranks, size)].set(grad, mode="drop")
    return chosen.reshape(out.shape)


@rule("nonzero_static")
def _nonzero_static(out: Out, x: jax.Array, size: int, fill_value: int = -1) -> jax.Array:
    if x.ndim == 0 or x.size == 0:
        return jnp.full(out.shape, fill_value, out.dtype)
    return jnp.argwhere(x, size=size, fill_value=fill_value)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(out: Out, repeats: jax.Array, output_size: int) -> jax.Array:
    sources = jnp.repeat(jnp.arange(repeats.size), repeats.ravel(), total_repeat_length=output_size)
    return spoiled(sources, (repeats.sum() != output_size) | jnp.any(repeats < 0))


@rule("searchsorted")
def _searchsorted(
    out: Out,
    ordered: jax.Array,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: jax.Array | None = None,
) -> jax.Array:
    def search(row: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.searchsorted(row, values, side or ("right" if right else "left"))

    if sorter is not None:
        ordered = jnp.take_along_axis(ordered, sorter, -1)
    if ordered.ndim == 1:
        return search(ordered, jnp.asarray(values))
    return jnp.vectorize(search, signature="(n),(m)->(m)")(ordered, values)


@rule("bucketize")
def _bucketize(out: Out, values: Any, boundaries: jax.Array, **options: Any) -> jax.Array:
    return _searchsorted(out, boundaries, values, **options)


@rule("histc")
def _histc(out: Out, x: jax.Array, bins: int = 100, low: Any = 0, high: Any = 0) -> jax.Array:
    x = widened(x).ravel() if is_float(x.dtype) else x.ravel().astype(jnp.float32)
    if low == high and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    scaled = lax.optimization_barrier(((x - low) * bins, jnp.asarray(high - low, x.dtype)))
    # Without the barrier XLA multiplies by a reciprocal, which moves a value on an edge.
    chosen = jnp.minimum(jnp.divide(*scaled).astype(jnp.int32), bins - 1)
    chosen = jnp.where((x >= low) & (x <= high), chosen, bins)
    return jnp.zeros(bins, jnp.int32).at[chosen].add(1, mode="drop")


@rule("select_backward")
def _select_backward(out: Out, grad: jax.Array, sizes: Any, dim: int, index: Any) -> jax.Array:
    return jnp.zeros(out.shape, grad.dtype).at[along(dim, index)].set(grad)
