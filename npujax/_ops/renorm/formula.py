"""`embedding_renorm` in plain JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._core.sharding import explicit_out_sharding, spec_of

_EPSILON = 1e-7
# On a CPU these releases scatter bfloat16 by converting the whole table to float32 and back, which
# loses the NaN payloads of the other rows. Scattering the bits instead costs a copy of the table.
_SCATTER_CONVERTS = jax.__version_info__ < (0, 11, 2)


def renorm(
    weight: jax.Array,
    ids: jax.Array,
    max_norm: jax.Array,
    *,
    norm_type: float,
    on_cpu: bool = True,
) -> jax.Array:
    """Gathers the rows `ids`, from `row_numbers`, and scatters back those that change."""
    rows, spec = weight.shape[0], spec_of(weight)
    rows_sharding = explicit_out_sharding((None, spec[1]), weight)
    named = weight.at[ids].get(mode="clip", out_sharding=rows_sharding)
    scaled, exceeds = _limited(named.astype(max_norm.dtype), max_norm, norm_type, on_cpu)
    changed = jnp.where(exceeds[:, 0], ids, rows)

    scatters_bits = on_cpu and _SCATTER_CONVERTS and weight.dtype == jnp.bfloat16
    stored = np.dtype(np.uint16) if scatters_bits else weight.dtype
    table, new_rows = weight.view(stored), scaled.astype(weight.dtype).view(stored)
    # A repeated index writes the same bits twice, so their order does not matter.
    table_sharding = explicit_out_sharding(spec, weight)
    table = table.at[changed].set(new_rows, mode="drop", out_sharding=table_sharding)
    return table.view(weight.dtype)


def row_numbers(ids: jax.Array, rows: int) -> jax.Array:
    """Each index as a row from 0, or as `rows` if it is out of range."""
    signed = ids.astype(checks.index_dtype())
    # An unsigned index that turned negative here was too large, and must stay out of range.
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        signed = jnp.where(signed < 0, signed + rows, signed)
    return jnp.where((signed >= 0) & (signed < rows), signed, rows)


def _limited(
    rows: jax.Array, max_norm: jax.Array, p: float, on_cpu: bool
) -> tuple[jax.Array, jax.Array]:
    """Every row scaled to `max_norm`, and `[k, 1]` flags for the rows whose norm exceeds it."""
    if on_cpu and p == 2:  # An accelerator would wait for the host to take the branch.
        scale, scaled_norm = _scaled_if_needed(rows, max_norm)
    else:
        scale, scaled_norm = _scaled_norm(rows, p)
    exceeds = scaled_norm > max_norm * scale
    if p == 0 or np.isinf(p):  # The other norms are sums, which carry a NaN by themselves.
        exceeds &= ~jnp.isnan(rows).any(axis=1, keepdims=True)
    factor = max_norm / (scaled_norm + _EPSILON * scale)
    return rows * scale * factor, exceeds


def _scaled_norm(rows: jax.Array, p: float) -> tuple[jax.Array, jax.Array]:
    """`scale`, a power of two that brings each row near 1, exactly, and the norm of `scale * row`.

    That norm cannot overflow, and the factor that remains cannot underflow.
    """
    # The element that dominates the norm.
    anchor = (jnp.min if p < 0 else jnp.max)(jnp.abs(rows), axis=1, keepdims=True)
    scale = jnp.ones_like(anchor) if p == 0 else _inverse_power_of_two(anchor)
    return scale, _norm(jnp.abs(rows * scale), anchor * scale, p)


def _scaled_if_needed(rows: jax.Array, max_norm: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for the 2-norm. Ordinary norms need no scale, which saves a reading of the rows."""
    norm = jnp.linalg.norm(rows, axis=1, keepdims=True)
    are_ordinary = jnp.all((norm > 1e-9) & (norm < 1e9)) & (max_norm > 1e-9)
    return lax.cond(
        are_ordinary, lambda: (jnp.ones_like(norm), norm), partial(_scaled_norm, rows, 2)
    )


def _inverse_power_of_two(value: jax.Array) -> jax.Array:
    """`2 ** -floor(log2(value))`, held to the normal numbers, from the bits of the exponent."""
    info = jnp.finfo(value.dtype)
    exponent = value.view(f"int{info.bits}") >> info.nmant
    twice_bias = 2 * (info.maxexp - 1)
    return (jnp.clip(twice_bias - exponent, 1, twice_bias - 1) << info.nmant).view(value.dtype)


def _norm(sizes: jax.Array, anchor: jax.Array, p: float) -> jax.Array:
    total = partial(jnp.sum, axis=1, keepdims=True, dtype=sizes.dtype)
    if np.isinf(p):
        return anchor
    if p == 0:
        return total(sizes != 0)
    if p == 1:
        return total(sizes)
    if p == 2:
        return jnp.sqrt(total(sizes * sizes))
    # With the anchor at exactly 1, no term exceeds 1 whatever the power.
    return anchor * total(jnp.where(sizes == anchor, 1, sizes / anchor) ** p) ** (1 / p)
