"""`attention` and `packed_attention`."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.attention import core, dropout
from npujax._ops.attention.known import Band, Known, Window, dense_window, known_of
from npujax._ops.attention.operands import Inputs, logits_shape
from npujax._ops.attention.options import BatchedOptions, PackedOptions, WindowSize, WithLse
from npujax._ops.attention.spans import Pattern, band_array


@overload
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[BatchedOptions],
) -> jax.Array: ...
@overload
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[BatchedOptions],
) -> WithLse: ...
@overload
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    return_residual: bool,
    **options: Unpack[BatchedOptions],
) -> jax.Array | WithLse: ...
@takes_wrapped_arrays
def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: Number | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    align: str = "top_left",
    sink: Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
    query_seq_lengths: Indices | None = None,
    key_value_seq_lengths: Indices | None = None,
) -> jax.Array | WithLse:
    """Softmax attention with `jax.nn.dot_product_attention`'s conventions, in linear memory.

    For query `i` and key `j`:

        s    = scale * (q_i . k_j) + bias
        seen = mask and -left <= j - i - shift <= right
        lse  = log(sum of exp(s) over seen keys + exp(sink))
        out  = sum of exp(s - lse) * keep / (1 - dropout_rate) * v_j over seen keys

    A query that sees no key gives zeros, and has no gradient.

    Args:
        query: `[B, Sq, N, D]`, where `B` may be absent.
        key: `[B, Sk, K, D]`. `K` divides `N`, and head `h` reads key head `h // (N // K)`.
        value: `[B, Sk, K, Dv]`. All three have one dtype.
        bias: Added to the scaled logits. It is `[B, N, Sq, Sk]`, where any axis may be 1 and
            leading ones absent.
        mask: Booleans in such a shape. True means that the query may attend to that key.
        scale: None means `D ** -0.5`.
        is_causal: Caps `right` at 0.
        local_window_size: `(left, right)`, or one number for both. A side may be negative, or None
            for no bound.
        align: "top_left" for a `shift` of 0, or "bottom_right" for `Sk - Sq`, which puts the last
            query level with the last key.
        sink: `[N]`: one more logit for each head, which is not scaled and has no value.
        dropout_rate: The share of the weights to drop. It is static.
        dropout_key: A JAX random key, which a positive rate needs.
        return_residual: Also gives `lse`.
        logits_soft_cap: A static `cap`. Each logit becomes `cap * tanh(s / cap)`, after the scale
            and before the bias and the mask.
        query_seq_lengths: `[B]` counts of each row's queries. The later ones give zeros. A traced
            count that does not fit makes its row NaN.
        key_value_seq_lengths: The same for the keys. The later ones are not seen, and may hold NaN.
            "bottom_right" aligns each row by its own two lengths.

    Returns:
        `out`, which is `[B, Sq, N, Dv]`, or `(out, lse)`, with `lse` as `[B, Sq, N]` in at least
        float32.

    Raises:
        ValueError: The shapes do not fit one another, or an option is out of range.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([1.0, 2.0]).reshape(2, 1, 1)
        >>> print(attention(zeros, zeros, values, is_causal=True).ravel())
        [1.  1.5]
    """
    checks.floats(query=query)
    axes = ("S",) if query.ndim == 3 else ("B", "S")
    check_heads(query, key, value, *axes)
    if bias is not None:
        checks.floats(bias=bias)
        checks.broadcasts("bias", bias, _with_batch(query, key), "[B, N, Sq, Sk]")
    if mask is not None:
        checks.booleans("mask", mask)
        checks.broadcasts("mask", mask, _with_batch(query, key), "[B, N, Sq, Sk]")
    inputs = checked_inputs(query, key, value, bias, sink, scale)
    stream = _stream(dropout_rate, dropout_key, inputs.scale.dtype)
    band = checked_band(is_causal, local_window_size, align)
    pattern = Pattern(band_array(band), mask, stream=stream)
    window = dense_window(band, query.shape[-3], key.shape[-3])
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        of_queries = _row_lengths("query_seq_lengths", query_seq_lengths, query)
        of_keys = _row_lengths("key_value_seq_lengths", key_value_seq_lengths, key)
        pattern = pattern._replace(row_lengths=(of_queries, of_keys))
        window = Window() if band.bottom_right else window._replace(is_exact=False)
    known = known_of(window, inputs.scale, logits_soft_cap)
    with_lse = checks.flag("return_residual", return_residual)
    return jitted_attention(inputs, pattern, known, with_lse)


@overload
def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    query_lengths: Indices,
    key_lengths: Indices | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[PackedOptions],
) -> jax.Array: ...
@overload
def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    query_lengths: Indices,
    key_lengths: Indices | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[PackedOptions],
) -> WithLse: ...
@overload
def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    query_lengths: Indices,
    key_lengths: Indices | None = None,
    *,
    return_residual: bool,
    **options: Unpack[PackedOptions],
) -> jax.Array | WithLse: ...
@takes_wrapped_arrays
def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    query_lengths: Indices,
    key_lengths: Indices | None = None,
    *,
    mask: Array | None = None,
    scale: Number | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize = None,
    align: str = "top_left",
    sink: Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
) -> jax.Array | WithLse:
    """`attention` within each of several sequences, which lie end to end.

    Each has its own `i`, `j` and `shift`. Tokens past the total see nothing, are not seen and may
    hold NaN. The other arguments are those of `npujax.attention`.

    Args:
        query: `[T, N, D]`.
        key: `[Tk, K, D]`.
        value: `[Tk, K, Dv]`.
        query_lengths: Each sequence's count of queries, which may be 0. If traced counts are
            negative or total too many, the result is NaN from the sequence that does not fit on.
        key_lengths: The same for the keys. None means `query_lengths`.
        mask: 2-D booleans, of which each sequence reads the top left corner.

    Returns:
        `out`, which is `[T, N, Dv]`, or `(out, lse)`, with `lse` as `[T, N]`.

    Raises:
        ValueError: As in `attention`, or concrete lengths are negative, total more than the tokens
            or pass the mask's edge.
        TypeError: As in `attention`.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, values = jnp.zeros((3, 1, 1)), jnp.array([1.0, 2.0, 4.0]).reshape(3, 1, 1)
        >>> print(packed_attention(zeros, zeros, values, [2, 1]).ravel())
        [1.5 1.5 4. ]
    """
    check_heads(query, key, value, "T")
    key_name = "query_lengths" if key_lengths is None else "key_lengths"
    of_queries = checks.lengths("query_lengths", query_lengths, query.shape[0], "query")
    of_keys = of_queries if key_lengths is None else key_lengths
    of_keys = checks.lengths(key_name, of_keys, key.shape[0], "key")
    checks.shape("key_lengths", of_keys, of_queries.shape, "that of query_lengths")
    if mask is not None:
        checks.booleans("mask", mask)
        check_corner("mask", mask, of_queries, of_keys)
    inputs = checked_inputs(query, key, value, None, sink, scale)
    stream = _stream(dropout_rate, dropout_key, inputs.scale.dtype)
    band = checked_band(is_causal, local_window_size, align)
    pattern = Pattern(band_array(band), mask, of_queries, of_keys, stream)
    # With the same lengths, every sequence's diagonal lies on that of the whole array.
    are_alike = key_lengths is None and query.shape[0] == key.shape[0]
    window = Window(band.left, band.right) if are_alike else Window()
    known = known_of(window, inputs.scale, logits_soft_cap)
    with_lse = checks.flag("return_residual", return_residual)
    return jitted_attention(inputs, pattern, known, with_lse)


def check_heads(query: Any, key: Any, value: Any, *axes: str) -> None:
    """`axes` names those before the heads. The last is the sequence's."""
    checks.floats(query=query, key=key, value=value)
    checks.same_dtype("key", key, "query", query)
    checks.same_dtype("value", value, "query", query)
    check_head_shapes(query, key, value, *axes)


def check_head_shapes(query: Any, key: Any, value: Any, *axes: str) -> None:
    checks.rank("query", query, *axes, "N", "D")
    if key.ndim != query.ndim:
        raise ValueError(f"key must have as many axes as query, {query.shape}, got {key.shape}")
    checks.rank("value", value, *axes, "K", "Dv")
    *batch, _, heads, width = query.shape
    keys, key_heads = key.shape[-3:-1]
    checks.shape("key", key, (*batch, keys, key_heads, width), "", query=query)
    checks.shape("value", value, (*key.shape[:-1], value.shape[-1]), "", key=key)
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"the {key_heads} heads of key must divide the {heads} heads of query")


def check_corner(name: str, mask: Any, query_lengths: Any, key_lengths: Any) -> None:
    checks.rank(name, mask, "Sq", "Sk")
    for lengths, size in zip((query_lengths, key_lengths), mask.shape, strict=True):
        if not checks.is_traced(lengths) and checks.is_static(size):
            longest = np.asarray(lengths).max(initial=0)
            if longest > size:
                raise ValueError(
                    f"{name} must cover the longest sequence, of {longest}, got shape {mask.shape}"
                )


def checked_inputs(query: Any, key: Any, value: Any, bias: Any, sink: Any, scale: Any) -> Inputs:
    """The first four are already checked."""
    heads, width = query.shape[-2:]
    if sink is not None:
        checks.floats(sink=sink)
        checks.shape("sink", sink, (heads,), "[N]", query=query)
    if scale is None:
        scale = max(width, 1) ** -0.5 if checks.is_static(width) else jnp.asarray(width) ** -0.5
    scale = checks.narrow(checks.number("scale", scale), checks.compute_dtype(query, bias, sink))
    return Inputs(query, key, value, bias, sink, scale)


def _with_batch(query: Array, key: Array) -> tuple[int, ...]:
    return (1, *logits_shape(query, key))[-4:]


def _row_lengths(name: str, given: Any, array: Array) -> Array:
    """`[B]`, where an absent batch is one row. None means that each row of `array` is full."""
    rows, size = (1, *array.shape)[-4:-2]
    if given is None:
        return jnp.full(rows, size, jnp.int32)
    lengths = checks.integers(name, given)
    if array.ndim == 3 and lengths.ndim == 0:
        lengths = lengths.reshape(1)
    checks.shape(name, lengths, (rows,), "[B]")
    if not checks.is_traced(lengths) and checks.is_static(size):
        longest = np.asarray(lengths).max(initial=0)
        if longest > size:
            raise ValueError(f"{name} must be at most the {size} tokens of a row, got {longest}")
    return checks.naturals(name, lengths)


def checked_band(is_causal: Any, window: Any, align: Any) -> Band:
    sides = window if isinstance(window, list | tuple) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be one number or (left, right), got {window!r}")
    left, right = (None if s is None else checks.whole("local_window_size", s) for s in sides)
    if checks.flag("is_causal", is_causal):
        right = 0 if right is None else min(right, 0)
    return Band(
        left, right, checks.choice("align", align, "top_left", "bottom_right") != "top_left"
    )


def _stream(rate: Any, key: Any, dtype: np.dtype) -> dropout.Stream | None:
    rate = checks.static_number("dropout_rate", rate)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if rate == 0:
        return None
    if key is None:
        raise ValueError(f"a dropout_rate of {rate} needs a dropout_key")
    try:
        return dropout.stream(1 - rate, dtype, key=dropout.key_from_jax(key))
    except (TypeError, ValueError) as error:
        raise TypeError(f"dropout_key must be one JAX random key: {error}") from None


@partial(jax.jit, static_argnums=(2, 3))
def jitted_attention(inputs: Inputs, pattern: Pattern, known: Known, with_lse: bool) -> Any:
    query, key, value = inputs.query, inputs.key, inputs.value
    if query.ndim == 3:
        batched = inputs._replace(query=query[None], key=key[None], value=value[None])
        results = jax.tree.map(lambda a: a[0], core.attend(batched, pattern, known))
    else:
        results = core.attend(inputs, pattern, known)
    return (results.out, core.log_sum_exp(results)) if with_lse else results.out
