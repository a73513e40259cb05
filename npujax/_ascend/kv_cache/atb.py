"""The attention operators of Ascend's ATB library, and `npu_attention_update`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, Written, ascend_operator, check_writable, read, write
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.kv_cache import infer, sequences
from npujax._ascend.kv_cache.in_place import described
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention.known import Band, Window, known_of
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import Pattern, band_array
from npujax._ops.kv_cache import pages
from npujax._ops.kv_cache.merge import merge_attention
from npujax._ops.kv_cache.paged import check_arrays, jitted_paged_attention


@ascend_operator
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: Number,
    block_table: Tensor,
    context_lens: Tensor,
    out: Written,
    *,
    workspace: Tensor | None = None,
) -> Written:
    """Attention for one query of each sequence, on a paged cache.

    In JAX: `npujax.paged_attention`.

    Args:
        query: `[T, N, D]`.
        key_cache: `[P, page, K, D]`.
        value_cache: `[P, page, K, Dv]`.
        num_kv_heads: `K`. It comes **before** `N`.
        num_heads: `N`.
        scale_value: The logits' factor.
        block_table: `[T, pages]` integers.
        context_lens: `[T]` counts of keys.
        out: `[T, N, Dv]`, which it writes.
        workspace: It has no effect.

    Returns:
        `out`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or a count is wrong, or `out` is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> cache, (query, out) = np.arange(6.0).reshape(3, 2, 1, 1), np.zeros((2, 1, 1, 1))
        >>> print(_npu_paged_attention(query, cache, cache, 1, 1, 1, [[2, 0]], [3], out))
        [[[3.]]]
    """
    query, key_cache, value_cache = read(query, key_cache, value_cache)
    check_arrays(query, key_cache=key_cache, value_cache=value_cache)
    others = num_kv_heads, num_heads, scale_value, *read(block_table, context_lens)
    return _written(out, _decoded(query, key_cache, value_cache, *others))


@ascend_operator
def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: Number,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Written,
) -> Written:
    """`_npu_paged_attention` for latent attention, whose values are the start of its keys.

    In JAX: `npujax.paged_attention`. The other arguments are those of
    `npujax.compat._npu_paged_attention`.

    Args:
        mla_vheadsize: `Dv`: how many of each key's channels are its value.

    Returns:
        `out`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or a count is wrong, or `out` is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> query, out = np.zeros((1, 1, 2)), np.zeros((1, 1, 1))
        >>> cache = np.array([1.0, 0, 3, 1]).reshape(1, 2, 1, 2)
        >>> print(_npu_paged_attention_mla(query, cache, 1, 1, 1, [[0]], [2], 1, out))
        [[[2.]]]
    """
    query, key_cache = read(query, key_cache)
    check_arrays(query, key_cache=key_cache, value_cache=key_cache)
    width = checks.count("mla_vheadsize", mla_vheadsize, query.shape[2])
    others = num_kv_heads, num_heads, scale_value, *read(block_table, context_lens)
    # The result is cut and not the cache, which would be copied whole.
    return _written(out, _decoded(query, key_cache, key_cache, *others)[..., :width])


def _decoded(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    num_kv_heads: Any,
    num_heads: Any,
    scale_value: Any,
    block_table: Any,
    context_lens: Any,
) -> jax.Array:
    _require_heads("num_heads", num_heads, "query", query)
    _require_heads("num_kv_heads", num_kv_heads, "key_cache", key_cache)
    lengths = checks.naturals("context_lens", context_lens)
    checks.shape("context_lens", lengths, query.shape[:1], "[T]", query=query)
    names = pages.TableNames("block_table", "key_cache", "context_lens")
    table = pages.checked_table(names, block_table, key_cache.shape[:2], lengths)
    scale = checks.narrow(checks.number("scale_value", scale_value), checks.compute_dtype(query))
    return jitted_paged_attention(
        Inputs(query, key_cache, value_cache, None, None, scale),
        sequences.in_use(table, lengths, key_cache.shape[1], sequences.FREE_PAGES),
        Pattern(band_array(Band(bottom_right=True)), key_lengths=lengths),
        known_of(Window(), scale),
        False,
    )


def _require_heads(name: str, count: Any, array_name: str, array: Any) -> None:
    if checks.count(name, count) != array.shape[-2]:
        raise ValueError(f"{name} must be the {array.shape[-2]} heads of {array_name}, got {count}")


def _written(out: Written, result: jax.Array) -> Written:
    array = described("out", out)
    checks.shape("out", array, result.shape, "[T, N, Dv]")
    checks.same_dtype("out", array, "query", result)
    check_writable(out=out)
    return write({"out": out}, [result])[0]


@ascend_operator
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: Number,
    num_heads: int,
    num_kv_heads: int,
    out: Written,
) -> Written:
    """Attention within each of several sequences, which lie end to end, under one mask.

    In JAX: `npujax.packed_attention`. The other arguments are those of
    `npujax.compat._npu_flash_attention_unpad`.

    Args:
        mask: 2-D, in the dtype of `query`. Each sequence reads its top left corner. In bfloat16
            anything but 0 **hides**. In another dtype it is added to the scaled logits.

    Returns:
        `out`.

    Raises:
        ValueError: A shape or a count is wrong, or `out` is read-only.
        TypeError: A dtype is wrong.
        NotImplementedError: A tiled mask, which has four axes.

    Examples:
        >>> import numpy as np
        >>> (query, out), values = np.zeros((2, 2, 1, 1)), np.array([[[1.0]], [[2.0]]])
        >>> mask = np.array([[0, -np.inf], [0, 0]])
        >>> print(_npu_flash_attention(query, values, values, mask, [2], 1, 1, 1, out).ravel())
        [1.  1.5]
    """
    checks.floats(query=query, mask=mask)
    if mask.ndim == 4:
        raise NotImplementedError("a tiled mask, with four axes, is not implemented")
    checks.rank("mask", mask, "Sq", "Sk")
    checks.same_dtype("mask", mask, "query", query)
    given = _packed(query, key, value, seq_len, scale_value, num_heads, num_kv_heads)
    if mask.dtype == jnp.bfloat16:
        given = replace(given, atten_mask=mask != 0, sparse_mode=1)
    else:
        given = replace(given, pse_shift=mask[None, None])
    return _written(out, infer.attend(given)[0])


@ascend_operator
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: Number,
    num_heads: int,
    num_kv_heads: int,
    out: Written,
) -> Written:
    """Attention within each of several sequences, which lie end to end. It is **not** causal.

    In JAX: `npujax.packed_attention`.

    Args:
        query: `[T, N, D]`.
        key: `[T, K, D]`.
        value: `[T, K, Dv]`.
        seq_len: Each sequence's **plain** count of tokens.
        scale_value: The logits' factor.
        num_heads: `N`.
        num_kv_heads: `K`.
        out: `[T, N, Dv]`, which it writes.

    Returns:
        `out`.

    Raises:
        ValueError: A shape or a count is wrong, or `out` is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> (query, out), values = np.zeros((2, 2, 1, 1)), np.array([[[1.0]], [[2.0]]])
        >>> print(_npu_flash_attention_unpad(query, values, values, [2], 1, 1, 1, out).ravel())
        [1.5 1.5]
    """
    given = _packed(query, key, value, seq_len, scale_value, num_heads, num_kv_heads)
    return _written(out, infer.attend(given)[0])


def _packed(
    query: Any, key: Any, value: Any, seq_len: Any, scale: Any, heads: Any, key_heads: Any
) -> infer.Arguments:
    return infer.Arguments(
        query,
        key,
        value,
        "TND",
        heads,
        key_heads,
        scale,
        actual_seq_lengths=seq_len,
        actual_seq_lengths_kv=seq_len,
        has_plain_lengths=True,
        callers_names={
            "num_key_value_heads": "num_kv_heads",
            "scale": "scale_value",
            **dict.fromkeys(["actual_seq_lengths", "actual_seq_lengths_kv"], "seq_len"),
            **dict.fromkeys(["atten_mask", "pse_shift"], "mask"),
        },
    )


@ascend_operator
def npu_attention_update(
    lse: Sequence[Tensor], local_out: Sequence[Tensor], update_type: int
) -> tuple[jax.Array, jax.Array | None]:
    """Attention over all the keys, from attention over each part of them.

    In JAX: `npujax.merge_attention`.

    Args:
        lse: For each part, `[R]`. An infinity of either sign marks a part with no keys.
        local_out: For each part, `[R, D]`.
        update_type: 1 if the merged `lse` is wanted, and otherwise 0.

    Returns:
        `(out, lse)`. `lse` is None unless it is wanted.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> outs = [jnp.zeros((1, 1)), jnp.ones((1, 1))]
        >>> print(*npu_attention_update([jnp.zeros(1)] * 2, outs, 0))
        [[0.5]] None
    """
    wants_lse = checks.whole("update_type", update_type, 0, 1) == 1
    lses, outs = _stacked("lse", lse, "R"), _stacked("local_out", local_out, "R", "D")
    checks.shape("lse", lses, outs.shape[:2], "as [parts, R]", local_out=outs)
    out, merged_lse = merge_attention(outs, lses)
    return out, merged_lse if wants_lse else None


def _stacked(name: str, parts: Any, *axes: str) -> jax.Array:
    if not isinstance(parts, list | tuple) or not parts:
        raise TypeError(f"{name} must be a list of at least one array, got {type(parts).__name__}")
    arrays = {f"{name}[{i}]": array for i, array in enumerate(read(*parts))}
    checks.alike(**arrays)
    for part_name, array in arrays.items():
        checks.rank(part_name, array, *axes)
        checks.same_dtype(part_name, array, f"{name}[0]", arrays[f"{name}[0]"])
    return jnp.stack(list(arrays.values()))


def _atb_limits(query: Any, context_lens: Any, seq_len: Any) -> None:
    """The floats are float16 or bfloat16. The lengths are int32, and it warns unless they are on
    the CPU.
    """
    card.halves(query=query)
    card.dtypes("int32", context_lens=context_lens, seq_len=seq_len)


def _update_limits(lse: list[Any], local_out: list[Any]) -> None:
    """`lse` is float32, and `local_out` is float16, bfloat16 or float32."""
    for part in lse:
        card.dtypes("float32", lse=part)
    for part in local_out:
        card.floats(local_out=part)


def _paged_padding(query: Any) -> Padding:
    """A sequence of no keys costs nothing."""
    rows = (Varying(query.shape[:1], least=8),)
    return Padding(dict.fromkeys(["query", "block_table", "context_lens", "out"], rows), {})


def _update_padding(lse: list[Any], local_out: list[Any]) -> Padding | None:
    if not lse:
        return None
    rows: Layout = (Varying(lse[0].shape[:1]),)
    arguments = {"lse": [rows] * len(lse), "local_out": [rows] * len(local_out)}
    return Padding(arguments, {"out": rows, "lse": rows})


_SCHEMA = Schema(namespace="atb", returns_written=False)
_PAGED = CardRules(adapted(_atb_limits, seq_len=None), on_cpu=["context_lens"])
_PACKED = CardRules(adapted(_atb_limits, context_lens=None), on_cpu=["seq_len"])
OPERATORS = [
    Operator(_npu_paged_attention, _SCHEMA, _PAGED, Execution(_paged_padding), NO_BACKWARD),
    Operator(_npu_paged_attention_mla, _SCHEMA, _PAGED, Execution(_paged_padding), NO_BACKWARD),
    Operator(_npu_flash_attention, _SCHEMA, _PACKED, autograd=NO_BACKWARD),
    Operator(_npu_flash_attention_unpad, _SCHEMA, _PACKED, autograd=NO_BACKWARD),
    Operator(
        npu_attention_update,
        Schema(["out", "lse"], result_types={"lse": "Tensor?"}),
        CardRules(_update_limits),
        Execution(_update_padding),
        NO_BACKWARD,
    ),
]
