"""Ascend's four attention operators for inference, which are one. `infer.py` does the work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from npujax._ascend.common.ascend_checks import out_of_scope, require_mode
from npujax._ascend.common.out import Tensor, ascend_operator
from npujax._ascend.kv_cache import antiquant, infer
from npujax._core import checks
from npujax._core.checks import Number


@ascend_operator
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: None = None,
    quant_scale1: None = None,
    dequant_scale2: None = None,
    quant_scale2: None = None,
    quant_offset2: None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: None = None,
    kv_padding_size: None = None,
    key_shared_prefix: None = None,
    value_shared_prefix: None = None,
    actual_shared_prefix_len: None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: None = None,
    num_heads: int = 1,
    scale: Number = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Softmax attention on sequences of their own lengths, whose keys may be in a paged cache.

    In JAX: `npujax.paged_attention`, or without a table `npujax.attention`.

    Args:
        query: In `input_layout`.
        key: In that layout too. With a `block_table` it is a cache of `[P, page, K * D]`, or of
            `[P, K, page, D]`, which has the **heads before the rows**, or of tiles:
            `[P, K, D / w, page, w]`. It may be quantized, to int8 or to 4 bits that are packed
            along `D` as by `npu_convert_weight_to_int4pack`.
        value: Like `key`, but its heads may have another width.
        pse_shift: `[B or 1, N, Sq, Sk]`, added to the logits **after** scaling. It and a mask may
            be larger than a sequence, which then reads their top left corner.
        atten_mask: bool, int8 or uint8, where true **hides**. It is `[Sq, Sk]`,
            `[B or 1, Sq, Sk]`, `[B or 1, 1, Sq, Sk]`, or `[B, Sk]` for one query. Without one
            every key is seen.
        actual_seq_lengths: The counts of queries. Under `TND` and `NTD` they are required, and are
            **cumulative**. Otherwise they are plain, and one may serve all the sequences.
        actual_seq_lengths_kv: The same for the keys, but always **plain** with a `block_table`,
            which requires them.
        antiquant_scale: `key_antiquant_scale` and `value_antiquant_scale`, on a first axis of 2.
            Those win over it.
        antiquant_offset: The same for the offsets.
        key_antiquant_scale: For a quantized `key`, which stands for `(key + offset) * scale`. In
            mode 0 it is one number, or `K * D` of them. In mode 1 it is `[B, Sk]` or `[1, B, Sk]`,
            or longer: by a token's position, and **not** by its slot.
        key_antiquant_offset: In the shape of the scale.
        value_antiquant_scale: The same for `value`.
        value_antiquant_offset: The same for `value`.
        block_table: `[B, pages]` integers.
        query_rope: In `query`'s layout. It is joined to each of its heads.
        key_rope: The same for `key`.
        num_heads: The count of `query`'s heads.
        scale: The logits' factor. Its default is **1**.
        pre_tokens: How far back a query sees, in modes 0 and 4.
        next_tokens: How far ahead it sees.
        input_layout: "BSH", "BSND", "BNSD", "TND" or "NTD". These also name the result's layout:
            "BNSD_BSND", "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD" and
            "BNSD_NBSD".
        num_key_value_heads: The count of `key`'s heads. 0 means `num_heads`.
        sparse_mode: 0 to 4, as in `npu_fusion_attention`. If `query` has an `S` of 1 and there are
            no ropes, the mode, the band and the queries' lengths are ignored.
        inner_precise: It has no effect.
        block_size: The rows of a page.
        antiquant_mode: The mode of `antiquant_scale`.
        key_antiquant_mode: 0 for scales by channel, or 1 for scales by token.
        value_antiquant_mode: The same, but it cannot be 0 where the keys' is 1.
        softmax_lse_flag: Whether `lse` is wanted. Without it `lse` is empty.

    Returns:
        `(out, lse)`. `lse` is float32 `[B, N, Sq, 1]`, or `[T, N, 1]` for packed sequences. A query
        that sees no key gives zeros, and an `lse` of **`+inf`**.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `NSD`, a `sparse_mode` above 4, a mode of scales above 1, float8, an
            int8 `query`, ropes beside a quantized `key`, and `dequant_scale1`, `quant_scale1`,
            `dequant_scale2`, `quant_scale2`, `quant_offset2`, `key_rope_antiquant_scale`,
            `query_padding_size`, `kv_padding_size`, `key_shared_prefix`, `value_shared_prefix`,
            `actual_shared_prefix_len`.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, values = jnp.zeros((1, 1, 1)), jnp.array([[[1.0], [2.0], [6.0]]])
        >>> print(npu_fused_infer_attention_score(query, values, values)[0])
        [[[3.]]]
    """
    out_of_scope(
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        query_padding_size=query_padding_size,
        kv_padding_size=kv_padding_size,
        key_shared_prefix=key_shared_prefix,
        value_shared_prefix=value_shared_prefix,
        actual_shared_prefix_len=actual_shared_prefix_len,
        key_rope_antiquant_scale=key_rope_antiquant_scale,
    )
    stacked = antiquant.stacked(antiquant_scale, antiquant_offset, antiquant_mode)
    separate = antiquant.separate(
        key_antiquant_scale=key_antiquant_scale,
        key_antiquant_offset=key_antiquant_offset,
        key_antiquant_mode=key_antiquant_mode,
        value_antiquant_scale=value_antiquant_scale,
        value_antiquant_offset=value_antiquant_offset,
        value_antiquant_mode=value_antiquant_mode,
    )
    given = infer.Arguments(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        block_table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        sparse_mode=sparse_mode,
        scales=separate or stacked,
        callers_names={"scales": "key_antiquant_scale"},
    )
    return infer.attend(given, checks.flag("softmax_lse_flag", softmax_lse_flag))


@ascend_operator
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    dequant_scale_query: None = None,
    dequant_scale_key: Tensor | None = None,
    dequant_offset_key: Tensor | None = None,
    dequant_scale_value: Tensor | None = None,
    dequant_offset_value: Tensor | None = None,
    dequant_scale_key_rope: None = None,
    quant_scale_out: None = None,
    quant_offset_out: None = None,
    quant_scale_p: None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: Number = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    query_dtype: None = None,
    key_dtype: None = None,
    value_dtype: None = None,
    query_rope_dtype: None = None,
    key_rope_dtype: None = None,
    key_shared_prefix_dtype: None = None,
    value_shared_prefix_dtype: None = None,
    dequant_scale_query_dtype: None = None,
    dequant_scale_key_dtype: None = None,
    dequant_scale_value_dtype: None = None,
    dequant_scale_key_rope_dtype: None = None,
    out_dtype: None = None,
) -> tuple[jax.Array, jax.Array]:
    """`npu_fused_infer_attention_score` under other names, and with a sink.

    In JAX: `npujax.paged_attention`, or without a table `npujax.attention`. The other arguments are
    those of `npujax.compat.npu_fused_infer_attention_score`.

    Args:
        actual_seq_qlen: That operator's `actual_seq_lengths`.
        actual_seq_kvlen: Its `actual_seq_lengths_kv`.
        dequant_scale_key: Its `key_antiquant_scale`.
        dequant_offset_key: Its `key_antiquant_offset`.
        dequant_scale_value: Its `value_antiquant_scale`.
        dequant_offset_value: Its `value_antiquant_offset`.
        learnable_sink: `[N]`: one more logit for each head, which has no value.
        num_query_heads: Its `num_heads`.
        softmax_scale: Its `scale`.
        key_quant_mode: Its `key_antiquant_mode`.
        value_quant_mode: Its `value_antiquant_mode`.
        return_softmax_lse: Its `softmax_lse_flag`.

    Returns:
        `(out, lse)`, as that operator does.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `NSD`, a `sparse_mode` above 4, a nonzero `query_quant_mode`, another
            mode of scales above 1, float8, an int8 `query`, ropes beside a quantized `key`, and
            `dequant_scale_query`, `dequant_scale_key_rope`, `quant_scale_out`, `quant_offset_out`,
            `quant_scale_p`, `query_dtype`, `key_dtype`, `value_dtype`, `query_rope_dtype`,
            `key_rope_dtype`, `key_shared_prefix_dtype`, `value_shared_prefix_dtype`,
            `dequant_scale_query_dtype`, `dequant_scale_key_dtype`, `dequant_scale_value_dtype`,
            `dequant_scale_key_rope_dtype`, `out_dtype`.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, values = jnp.zeros((1, 1, 1)), jnp.array([[[1.0], [2.0], [6.0]]])
        >>> print(npu_fused_infer_attention_score_v2(query, values, values)[0])
        [[[3.]]]
    """
    out_of_scope(
        dequant_scale_query=dequant_scale_query,
        dequant_scale_key_rope=dequant_scale_key_rope,
        quant_scale_out=quant_scale_out,
        quant_offset_out=quant_offset_out,
        quant_scale_p=quant_scale_p,
        query_dtype=query_dtype,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
        query_rope_dtype=query_rope_dtype,
        key_rope_dtype=key_rope_dtype,
        key_shared_prefix_dtype=key_shared_prefix_dtype,
        value_shared_prefix_dtype=value_shared_prefix_dtype,
        dequant_scale_query_dtype=dequant_scale_query_dtype,
        dequant_scale_key_dtype=dequant_scale_key_dtype,
        dequant_scale_value_dtype=dequant_scale_value_dtype,
        dequant_scale_key_rope_dtype=dequant_scale_key_rope_dtype,
        out_dtype=out_dtype,
    )
    require_mode("query_quant_mode", query_quant_mode, 0)
    scales = antiquant.separate(
        dequant_scale_key=dequant_scale_key,
        dequant_offset_key=dequant_offset_key,
        key_quant_mode=key_quant_mode,
        dequant_scale_value=dequant_scale_value,
        dequant_offset_value=dequant_offset_value,
        value_quant_mode=value_quant_mode,
    )
    given = infer.Arguments(
        query,
        key,
        value,
        input_layout,
        num_query_heads,
        num_key_value_heads,
        softmax_scale,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        block_table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        learnable_sink=learnable_sink,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        sparse_mode=sparse_mode,
        scales=scales,
        callers_names={
            "scales": "dequant_scale_key",
            "num_heads": "num_query_heads",
            "scale": "softmax_scale",
            "actual_seq_lengths": "actual_seq_qlen",
            "actual_seq_lengths_kv": "actual_seq_kvlen",
        },
    )
    return infer.attend(given, checks.flag("return_softmax_lse", return_softmax_lse))


@ascend_operator
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    deq_scale1: None = None,
    quant_scale1: None = None,
    deq_scale2: None = None,
    quant_scale2: None = None,
    quant_offset2: None = None,
    num_heads: int = 1,
    scale_value: Number = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> jax.Array:
    """`npu_fused_infer_attention_score` without a cache.

    In JAX: `npujax.attention`. The other arguments are those of
    `npujax.compat.npu_fused_infer_attention_score`.

    Args:
        padding_mask: It has no effect.
        scale_value: That operator's `scale`.
        next_tokens: Its default is **0**, so in mode 0 any mask also makes attention causal.

    Returns:
        `out`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `NSD`, a `sparse_mode` above 4, `deq_scale1`, `quant_scale1`,
            `deq_scale2`, `quant_scale2`, `quant_offset2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, values = jnp.zeros((1, 1, 1)), jnp.array([[[1.0], [2.0], [6.0]]])
        >>> print(npu_prompt_flash_attention(query, values, values))
        [[[3.]]]
    """
    out_of_scope(
        deq_scale1=deq_scale1,
        quant_scale1=quant_scale1,
        deq_scale2=deq_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
    )
    given = infer.Arguments(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale_value,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        sparse_mode=sparse_mode,
        is_for_prompts=True,
        callers_names={"scale": "scale_value"},
    )
    return infer.attend(given)[0]


@ascend_operator
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    dequant_scale1: None = None,
    quant_scale1: None = None,
    dequant_scale2: None = None,
    quant_scale2: None = None,
    quant_offset2: None = None,
    kv_padding_size: None = None,
    num_heads: int = 1,
    scale_value: Number = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> jax.Array:
    """`npu_fused_infer_attention_score` with one query for each sequence.

    In JAX: `npujax.paged_attention`, or without a table `npujax.attention`. The other arguments are
    those of `npujax.compat.npu_fused_infer_attention_score`.

    Args:
        padding_mask: It has no effect.
        actual_seq_lengths: The counts of the **keys**.
        antiquant_scale: It is in mode 0.
        scale_value: That operator's `scale`.
        input_layout: "BSH", "BSND" or "BNSD".

    Returns:
        `out`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Float8, an int8 `query`, `dequant_scale1`, `quant_scale1`,
            `dequant_scale2`, `quant_scale2`, `quant_offset2`, `kv_padding_size`.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, values = jnp.zeros((1, 1, 1)), jnp.array([[[1.0], [2.0], [6.0]]])
        >>> print(npu_incre_flash_attention(query, values, values, actual_seq_lengths=[2]))
        [[[1.5]]]
    """
    out_of_scope(
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        quant_scale2=quant_scale2,
        quant_offset2=quant_offset2,
        kv_padding_size=kv_padding_size,
    )
    _require_one_query(query, checks.choice("input_layout", input_layout, "BSH", "BSND", "BNSD"))
    given = infer.Arguments(
        query,
        key,
        value,
        input_layout,
        num_heads,
        num_key_value_heads,
        scale_value,
        pse_shift=pse_shift,
        atten_mask=atten_mask,
        actual_seq_lengths_kv=actual_seq_lengths,
        block_table=block_table,
        block_size=block_size,
        scales=antiquant.stacked(antiquant_scale, antiquant_offset, 0),
        callers_names={
            "scale": "scale_value",
            "scales": "antiquant_scale",
            "actual_seq_lengths_kv": "actual_seq_lengths",
        },
    )
    return infer.attend(given)[0]


def _require_one_query(query: Any, layout: str) -> None:
    checks.floats(query=query)
    checks.rank("query", query, *layout)
    if query.shape[layout.index("S")] != 1:
        raise ValueError(
            f"query must have an S of 1 under input_layout {layout}, got {query.shape}"
        )
