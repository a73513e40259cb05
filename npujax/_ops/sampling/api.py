"""`top_k_top_p`. It finds its two thresholds by bisection, which is much faster than XLA's sort."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.spoiling import spoiled
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.passes import Pass


@takes_wrapped_arrays
def top_k_top_p(logits: Array, *, k: Indices | None = None, p: Number | None = None) -> jax.Array:
    """The logits, with `-inf` for each token that a sampler should not draw.

    First it drops the tokens below the `k`th largest, so those that tie with it stay. Then it takes
    the softmax of what is left, and drops the least likely tokens for as long as their sum is at
    most `1 - p`. Of equal tokens the earlier is dropped first. The most likely one always stays.
    A traced `k` or `p` that is out of range makes its row NaN.

    Args:
        logits: `[..., V]`.
        k: At least 1: one integer, or one for each row. None keeps every token.
        p: From 0 to 1: one number, or one for each row. None keeps every token.

    Returns:
        An array like `logits`.

    Raises:
        ValueError: A shape is wrong, or a concrete `k` or `p` is out of range.
        TypeError: An argument has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(jnp.exp(top_k_top_p(jnp.log(jnp.array([1.0, 2.0, 3.0, 4.0])), p=0.5)))
        [0. 0. 3. 4.]
    """
    checks.floats(logits=logits)
    checks.rank("logits", logits, "...", "V")
    if k is not None:
        k = checks.as_int32(checks.integers("k", k))
        k = k.reshape(()) if k.size == 1 else k
        _check_for_each_row("k", k, logits, 1, np.inf)
    if p is not None:
        dtype = checks.compute_dtype(logits)
        if isinstance(p, jax.Array | np.ndarray) and p.size != 1:
            checks.floats(p=p)
        else:
            p = checks.narrow(checks.number("p", p), dtype)
        _check_for_each_row("p", p, logits, 0, 1)
    return _jitted_top_k_top_p(logits, k, p)


def _check_for_each_row(name: str, values: Any, logits: Array, least: float, most: float) -> None:
    if values.ndim > 0:
        checks.shape(name, values, logits.shape[:-1], "one for each row", logits=logits)
    if not checks.is_traced(values):
        known = np.asarray(values, np.float64)
        for value in known[~((known >= least) & (known <= most))]:
            raise ValueError(f"{name} must be from {least} to {most}, got {value:g}")


@jax.jit
def _jitted_top_k_top_p(logits: jax.Array, k: jax.Array | None, p: jax.Array | None) -> jax.Array:
    if logits.shape[-1] == 0 or (k is None and p is None):
        return logits
    spec = PartitionSpec(*spec_of(logits))
    return automatically_sharded(_filter, spec, *vary_alike((logits, k, p)))


def filtered(logits: jax.Array, k: jax.Array | None, p: jax.Array | None) -> jax.Array:
    values = lax.stop_gradient(logits).astype(checks.compute_dtype(logits))
    order = _as_ordered_integers(values)

    def for_each_row(option: jax.Array) -> jax.Array:
        return jnp.broadcast_to(option, values.shape[:-1])[..., None]

    def count(flags: jax.Array) -> jax.Array:
        return flags.sum(-1, keepdims=True, dtype=jnp.int32)

    is_dropped = jnp.zeros(values.shape, bool)
    is_bad = for_each_row(jnp.array(False))
    if k is not None:
        is_bad |= for_each_row(k < 1)
        kept = jnp.clip(for_each_row(k), 1, values.shape[-1])
        is_dropped = order < _greatest(lambda least: count(order >= least) >= kept, order)
    if p is not None:
        is_bad |= for_each_row(~((p >= 0) & (p <= 1)))
        shares = jax.nn.softmax(jnp.where(is_dropped, -jnp.inf, values))
        tail = 1 - for_each_row(p).astype(values.dtype)

        def share_below(least: jax.Array) -> jax.Array:
            return jnp.where(order < least, shares, 0).sum(-1, keepdims=True)

        least = _greatest(lambda least: share_below(least) <= tail, order)
        least = jnp.minimum(least, order.max(-1, keepdims=True))
        # Of the tokens at that threshold the earlier ones may go too, but not the last.
        is_tied = order == least
        rank = jnp.cumsum(is_tied, -1, dtype=jnp.int32)
        is_in_tail = share_below(least) + rank.astype(shares.dtype) * shares <= tail
        is_dropped |= (order < least) | (is_tied & is_in_tail & (rank < count(is_tied)))
    return spoiled(jnp.where(is_dropped, -jnp.inf, logits), is_bad)


def _as_ordered_integers(values: jax.Array) -> jax.Array:
    """Unsigned integers that compare as the floats do."""
    unsigned = np.dtype(f"uint{8 * values.dtype.itemsize}")
    bits = lax.bitcast_convert_type(jnp.abs(values), unsigned)
    middle = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    return jnp.where(values < 0, middle - bits, middle + bits)


def _greatest(holds: Callable[[jax.Array], jax.Array], order: jax.Array) -> jax.Array:
    """For each row, the greatest integer for which it holds. It must hold for every smaller one."""

    def try_bit(found: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(holds(found | bit), found | bit, found), None

    bits = 2 ** np.arange(8 * order.dtype.itemsize, dtype=order.dtype)
    return lax.scan(try_bit, jnp.zeros_like(order[..., :1]), bits, reverse=True)[0]


_filter = Pass(filtered, name="top_k_top_p")
