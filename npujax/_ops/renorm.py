"""`embedding_renorm`: limits the norm of the named rows of a table."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Array, Indices, Number
from npujax._ops._sharding import spec_of, stated, vary_as, with_spec

_EPSILON = 1e-7


def embedding_renorm(
    weight: Array, indices: Indices, max_norm: Number, norm_type: float = 2.0
) -> jax.Array:
    """The table, with each named row whose norm exceeds `max_norm` scaled down to it.

        row' = row * max_norm / (norm + 1e-7)

    `weight` is `[rows, dim]`. `indices` has any shape, and negative ones count from the end. A row
    is scaled once however often it is named. Every other row, and a row holding NaN, comes back
    bit for bit. An index out of range is an `IndexError`, or is ignored if it is traced. The
    gradient passes through unchanged.

    >>> table = jnp.array([[3.0, 4.0], [6.0, 8.0]])
    >>> print(embedding_renorm(table, [0, -2], max_norm=2.5))
    [[1.5 2. ]
     [6.  8. ]]
    """
    check_table("weight", weight)
    return _core(
        weight,
        _checks.indices(indices, weight.shape[0]),
        _checks.narrow(_checks.number("max_norm", max_norm), _checks.wide_dtype(weight)),
        _checks.static_number("norm_type", norm_type),
    )


def check_table(name: str, weight: Array) -> None:
    _checks.floats(**{name: weight})
    _checks.rank(name, weight, "rows", "dim")


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _renorm(weight: jax.Array, indices: jax.Array, max_norm: jax.Array, p: float) -> jax.Array:
    weight, spec = vary_as(weight, indices, max_norm), spec_of(weight)
    if weight.size == 0 or indices.size == 0:
        return weight
    rows = weight.shape[0]
    # Every device needs all the indices. It gets only the named rows, never the table.
    ids = row_numbers(with_spec(indices, ()).ravel(), rows)

    def take() -> jax.Array:
        return weight.at[ids].get(mode="clip", out_sharding=stated((None, spec[1]), weight))

    def by_scatter() -> jax.Array:
        # A repeated index writes the same bits twice, so their order does not matter.
        named = take()
        factors = _factors(named, max_norm, p)
        changed = jnp.where(factors[:, 0] > 0, ids, rows)
        new = _scaled(named, factors)
        return weight.at[changed].set(new, mode="drop", out_sharding=stated(spec, weight))

    # On the CPU a scatter of rows runs on one core and, in bfloat16, may convert the whole table.
    # This select over the whole table is in place, and compiles to a loop that does not rewrite
    # the rows it keeps. It is 1.5 times faster in float32, and 5 times in bfloat16 on JAX 0.10.
    def by_select() -> jax.Array:
        if _checks.is_static(rows, ids.size) and ids.size >= rows:
            is_named = jnp.zeros((rows, 1), bool).at[ids].set(True, mode="drop")
            factors = jnp.where(
                with_spec(is_named, spec[:1], weight), _factors(weight, max_norm, p), 0
            )
        else:
            factors = _factors(take(), max_norm, p)
            factors = jnp.zeros((rows, 2), factors.dtype).at[ids].set(factors, mode="drop")
            factors = with_spec(factors, spec[:1], weight)
        # The `cond` also keeps XLA from fusing the select into the lookup that usually follows,
        # which would then need a copy of the old table.
        return lax.cond(jnp.any(factors[:, 0] > 0), _select, lambda w, _: w, weight, factors)

    return lax.platform_dependent(cpu=by_select, default=by_scatter)


@_renorm.defjvp
def _pass_through(p: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    weight, indices, max_norm = primals
    return _renorm(weight, indices, max_norm, p), vary_as(tangents[0], indices, max_norm)


_core = jax.jit(_renorm, static_argnums=3)


def row_numbers(ids: jax.Array, rows: int) -> jax.Array:
    """Each index as a row from 0, or as `rows` if it is out of range."""
    signed = ids.astype(_checks.index_dtype())
    # An unsigned index that turned negative here was too large, and must stay out of range.
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        signed = jnp.where(signed < 0, signed + rows, signed)
    return jnp.where((signed >= 0) & (signed < rows), signed, rows)


def _select(weight: jax.Array, factors: jax.Array) -> jax.Array:
    # Selecting among integers keeps the payload of a NaN, and subnormal values.
    bits = np.dtype(f"uint{8 * weight.dtype.itemsize}")
    new, old = _scaled(weight, factors).view(bits), weight.view(bits)
    return jnp.where(factors[:, :1] > 0, new, old).view(weight.dtype)


def _scaled(rows: jax.Array, factors: jax.Array) -> jax.Array:
    return (rows.astype(factors.dtype) * factors[:, :1] * factors[:, 1:]).astype(rows.dtype)


def _factors(rows: jax.Array, max_norm: jax.Array, p: float) -> jax.Array:
    """`[k, 2]`: two factors whose product scales each row. The first is 0 for a row to keep.

    The first is a power of two that brings the row near 1, exactly. So the norm cannot overflow,
    and the second factor cannot underflow.
    """
    size = jnp.abs(rows.astype(max_norm.dtype))
    # The element that dominates the norm.
    anchor = (jnp.min if p < 0 else jnp.max)(size, axis=1, keepdims=True)
    scale = jnp.ones_like(anchor) if p == 0 else _inverse_power_of_two(anchor)
    norm = _norm(size * scale, anchor * scale, p)
    over = norm > max_norm * scale
    if p == 0 or np.isinf(p):  # The other norms are sums, which carry a NaN by themselves.
        over &= ~jnp.isnan(size).any(axis=1, keepdims=True)
    return jnp.hstack([jnp.where(over, scale, 0), max_norm / (norm + _EPSILON * scale)])


def _inverse_power_of_two(value: jax.Array) -> jax.Array:
    """`2 ** -floor(log2(value))`, held to the normal numbers, from the bits of the exponent."""
    info = jnp.finfo(value.dtype)
    exponent = value.view(f"int{info.bits}") >> info.nmant
    twice_bias = 2 * (info.maxexp - 1)
    return (jnp.clip(twice_bias - exponent, 1, twice_bias - 1) << info.nmant).view(value.dtype)


def _norm(size: jax.Array, anchor: jax.Array, p: float) -> jax.Array:
    total = partial(jnp.sum, axis=1, keepdims=True, dtype=size.dtype)
    if np.isinf(p):
        return anchor
    if p == 0:
        return total(size != 0)
    if p == 1:
        return total(size)
    if p == 2:
        return jnp.sqrt(total(size * size))
    # With the anchor at exactly 1, no term exceeds 1 whatever the power.
    return anchor * total(jnp.where(size == anchor, 1, size / anchor) ** p) ** (1 / p)
