"""`dot_product_attention`, which takes the place of Flax's own, with its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.sharding import explicit_out_sharding, spec_of
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.attention.api import attention


@takes_wrapped_arrays
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: nnx.Module | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Flax's function, computed by `npujax.attention`, for a layer's `attention_fn`.

    Flax's own function runs instead while dropout is active, and when there is a `module` to sow
    the weights in. Either way, a query whose keys are all masked gives zeros, where Flax gives the
    mean of the values.

    Args:
        query: `[..., Sq, N, D]`, with any number of batch axes.
        key: `[..., Sk, K, D]`. `K` divides `N`.
        value: `[..., Sk, K, Dv]`.
        bias: Added to the logits. It broadcasts to `[..., N, Sq, Sk]`.
        mask: Booleans or numbers in such a shape. A query does not attend where it is zero.
        broadcast_dropout: Whether the batch and the heads share one pattern of dropout.
        dropout_rng: The random key for dropout.
        dropout_rate: The share of the weights to drop.
        deterministic: Turns dropout off.
        dtype: Of the computation. None is the one that the first three arrays promote to.
        precision: Only Flax's function reads it. Otherwise float32 is true float32.
        module: Where Flax sows the weights, for `sow_weights=True`.
        promote_dtype: Converts the first three arrays to `dtype`. None is Flax's usual way.
        is_causal: Hides each query's later keys, without an array for the mask.

    Returns:
        `[..., Sq, N, Dv]`.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of the right kind.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> options = {"attention_fn": dot_product_attention, "decode": False, "rngs": nnx.Rngs(0)}
        >>> layer = nnx.MultiHeadAttention(2, 8, **options)
        >>> layer(jnp.ones((5, 8)), mask=nnx.make_causal_mask(jnp.ones(5))).shape
        (5, 8)
    """
    query, key, value = _promoted(query, key, value, dtype, promote_dtype)
    checks.rank("query", query, "...", "Sq", "N", "D")
    batch = query.shape[:-3]
    for name, array in {"key": key, "value": value}.items():
        checks.rank(name, array, "...", "Sk", "K", "D")
        checks.shape(name, array, (*batch, *array.shape[-3:]), "", query=query)
    logits_shape = (*batch, query.shape[-2], query.shape[-3], key.shape[-3])
    for name, given in {"bias": bias, "mask": mask}.items():
        if given is not None:
            checks.arrays(**{name: given})
            # Without a batch, Flax takes one of size 1.
            checks.broadcasts(
                name, given, logits_shape if batch else (1, *logits_shape), "[..., N, Sq, Sk]"
            )
    if bias is not None and not jnp.issubdtype(bias.dtype, jnp.inexact):
        bias = bias.astype(query.dtype)
    is_shown = None if mask is None else mask.astype(bool)
    is_causal = checks.flag("is_causal", is_causal)

    rate = checks.static_number("dropout_rate", dropout_rate)
    drops = rate > 0 and not checks.flag("deterministic", deterministic)
    if drops and dropout_rng is None:
        raise ValueError(f"a dropout_rate of {rate} needs a dropout_rng")
    if not (module is None or isinstance(module, nnx.Module)):
        raise TypeError(f"module must be a Flax module or None, got {type(module).__name__}")
    if drops or module is not None:
        out = nnx.dot_product_attention(
            query,
            key,
            value,
            bias,
            is_shown,
            broadcast_dropout=broadcast_dropout,
            dropout_rng=dropout_rng,
            dropout_rate=rate,
            deterministic=deterministic,
            precision=precision,
            module=module,
            is_causal=is_causal,
        )
        return _with_zeros_where_masked(out, is_shown, is_causal, logits_shape)

    if len(batch) <= 1:
        return attention(query, key, value, bias, is_shown, is_causal=is_causal)
    arrays = [_with_one_batch_axis(array, batch) for array in (query, key, value, bias, is_shown)]
    out = attention(*arrays, is_causal=is_causal)
    sharding = explicit_out_sharding(spec_of(query), query)
    return jnp.reshape(out, (*batch, *out.shape[1:]), out_sharding=sharding)


def _promoted(query: Any, key: Any, value: Any, dtype: Any, promote_dtype: Any) -> Any:
    checks.arrays(query=query, key=key, value=value)
    dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
    if promote_dtype is not None:
        if not callable(promote_dtype):
            raise TypeError(f"promote_dtype must be callable, got {type(promote_dtype).__name__}")
        return promote_dtype((query, key, value), dtype=dtype)
    checks.floats(query=query, key=key, value=value)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    return [jnp.asarray(array, dtype) for array in (query, key, value)]


def _with_one_batch_axis(array: Any, batch: tuple[int, ...]) -> Any:
    if array is None or array.ndim <= 3:
        return array
    inner = array.shape[-3:]
    if math.prod(array.shape[:-3]) == 1:
        return array.reshape(1, *inner)
    return jnp.broadcast_to(array, (*batch, *inner)).reshape(math.prod(batch), *inner)


def _with_zeros_where_masked(
    out: jax.Array, is_shown: Any, is_causal: bool, logits_shape: tuple[int, ...]
) -> jax.Array:
    if is_shown is None:
        return out
    is_shown = jnp.broadcast_to(is_shown, jnp.broadcast_shapes(is_shown.shape, logits_shape))
    sees_a_key = (jnp.tril(is_shown) if is_causal else is_shown).any(-1)
    return jnp.where(sees_a_key.swapaxes(-1, -2)[..., None], out, 0)
