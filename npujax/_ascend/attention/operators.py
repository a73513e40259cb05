"""Fused attention under Ascend's signatures. `fusion.py` does the work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.attention import fusion
from npujax._ascend.attention.arguments import FusionArguments
from npujax._ascend.common.out import Tensor, ascend_operator
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention import dropout


@ascend_operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    scale: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    """Softmax attention, with several conventions the reverse of JAX's.

    In JAX: `npujax.attention`, or `npujax.packed_attention` for `TND`.

    Args:
        query: In `input_layout`.
        key: In that layout too, with a count of heads that divides `head_num`.
        value: Like `key`, but its heads may have another width.
        head_num: The count of `query`'s heads.
        input_layout: "BSND", "BNSD", "BSH", "SBH" or "TND", in either case. `H` is `N * D`, head by
            head.
        pse: `[B or 1, N, Sq or 1, Sk]`, added to the logits **before** scaling.
        atten_mask: bool or uint8, where true **hides**. Without one every key is seen, whatever
            `sparse_mode` is.
        scale: The logits' factor. Its default is **1**.
        keep_prob: Below 1 it needs a nonzero `seed`, or a `dropout_mask`.
        pre_tockens: How far back a query sees, in modes 0 and 4.
        next_tockens: How far ahead. Either may be negative, but not their sum.
        inner_precise: It has no effect.
        actual_seq_qlen: Under "TND" alone, the sequences' cumulative **ends**. Trailing zeros are
            unused.
        actual_seq_kvlen: The same for the keys, and as long.
        sparse_mode: 0 for the mask and the band, 1 for the mask alone, 2 for causal from the top
            left, 3 from the bottom right, and 4 for the band from there. From 2 on the mask is
            `[2048, 2048]`, and only its shape is read.
        gen_mask_parallel: It has no effect.
        sync: It has no effect.
        softmax_layout: "TND" gives the statistics of packed sequences token by token.
        sink: `[N]`: one more logit for each head.
        dropout_mask: Bits from `_npu_dropout_gen_mask`, in place of the seed's.
        seed: With `offset` and `keep_prob`, it fixes the dropout. That is not a card's.
        offset: See `seed`.

    Returns:
        `(out, softmax_max, softmax_sum, softmax_out, seed, offset, numels)`. `out` is in
        `input_layout`, and `softmax_out` is empty.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `sparse_mode` 5 to 8, `prefix`, `padding_mask`, and `pse` under `TND`
            or cut to its last 1024 rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, value = jnp.zeros((1, 2, 1)), jnp.array([[[1.0], [2.0]]])
        >>> print(npu_fusion_attention(zeros, zeros, value, 1, "BSH")[0].ravel())
        [1.5 1.5]
    """
    given = FusionArguments(
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        scale=scale,
        keep_prob=keep_prob,
        pre_tokens=pre_tockens,
        next_tokens=next_tockens,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        softmax_layout=softmax_layout,
        sink=sink,
        dropout_mask=dropout_mask,
        seed=seed,
        offset=offset,
        callers_names={"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"},
    )
    return fusion.forward(given)


@ascend_operator
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Any, ...]:
    """Attention's gradients, from results that it takes as given.

    In JAX: `jax.vjp` of `npujax.attention` or `npujax.packed_attention`. The other arguments are
    those of `npujax.compat.npu_fusion_attention`.

    Args:
        dy: The gradient of `out`.
        softmax_max: The forward result. It is required, as are `softmax_sum` and `attention_in`.
            They may come from more keys than these, as in ring attention.
        softmax_sum: The forward result.
        softmax_in: It has no effect.
        attention_in: The forward `out`.
        scale_value: The forward `scale`.
        numels: It has no effect.

    Returns:
        `(dq, dk, dv, dpse, dsink)`. Without its input, `dpse` is None and `dsink` is empty.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `sparse_mode` 5 to 8, `prefix`, `padding_mask`, and `pse` under `TND`
            or cut to its last 1024 rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, value = jnp.zeros((1, 2, 1)), jnp.array([[[1.0], [2.0]]])
        >>> arrays = zeros, zeros, value
        >>> out, largest, total, *_ = npu_fusion_attention(*arrays, 1, "BSH")
        >>> saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
        >>> print(npu_fusion_attention_grad(*arrays, value, 1, "BSH", **saved)[2].ravel())
        [1.5 1.5]
    """
    given = FusionArguments(
        query,
        key,
        value,
        head_num,
        input_layout,
        dy=dy,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        softmax_max=softmax_max,
        softmax_sum=softmax_sum,
        attention_in=attention_in,
        scale=scale_value,
        keep_prob=keep_prob,
        pre_tokens=pre_tockens,
        next_tokens=next_tockens,
        seed=seed,
        offset=offset,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        softmax_layout=softmax_layout,
        sink=sink,
        callers_names={
            "scale": "scale_value",
            "pre_tokens": "pre_tockens",
            "next_tokens": "next_tockens",
        },
    )
    return fusion.backward(given)


@ascend_operator
def npu_fusion_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    inner_precise: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: None = None,
    kv_start_idx: None = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    """`npu_fusion_attention`, with ropes and a choice of where `pse` goes.

    In JAX: `npujax.attention`, or `npujax.packed_attention` for `TND`. The other arguments are
    those of `npujax.compat.npu_fusion_attention`.

    Args:
        query_rope: Joined to each head of `query`. Give both ropes, or neither.
        key_rope: Joined to each head of `key`.
        pre_tokens: The first version's `pre_tockens`.
        next_tokens: Its `next_tockens`.
        pse_type: 1 adds `pse` before scaling, and 0 after.

    Returns:
        What `npu_fusion_attention` does.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `pse_type` 2 and 3, `q_start_idx`, `kv_start_idx`, `sparse_mode` 5 to
            8, `prefix`, `padding_mask`, and `pse` under `TND` or cut to its last 1024 rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, value = jnp.zeros((1, 2, 1)), jnp.array([[[1.0], [2.0]]])
        >>> print(npu_fusion_attention_v2(zeros, zeros, value, 1, "BSH")[0].ravel())
        [1.5 1.5]
    """
    given = FusionArguments(
        query,
        key,
        value,
        head_num,
        input_layout,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        query_rope=query_rope,
        key_rope=key_rope,
        scale=scale,
        keep_prob=keep_prob,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        pse_type=pse_type,
        q_start_idx=q_start_idx,
        kv_start_idx=kv_start_idx,
        softmax_layout=softmax_layout,
        sink=sink,
        dropout_mask=dropout_mask,
        seed=seed,
        offset=offset,
    )
    return fusion.forward(given)


@ascend_operator
def npu_fusion_attention_grad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale_value: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: None = None,
    kv_start_idx: None = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Any, ...]:
    """The gradients of `npu_fusion_attention_v2`.

    In JAX: `jax.vjp` of `npujax.attention` or `npujax.packed_attention`. The other arguments are
    those of `npujax.compat.npu_fusion_attention_grad` and `npujax.compat.npu_fusion_attention_v2`.

    Returns:
        `(dq, dk, dv, dpse, dq_rope, dk_rope, dsink)`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `pse_type` 2 and 3, `q_start_idx`, `kv_start_idx`, `sparse_mode` 5 to
            8, `prefix`, `padding_mask`, and `pse` under `TND` or cut to its last 1024 rows.

    Examples:
        >>> import jax.numpy as jnp
        >>> zeros, value = jnp.zeros((1, 2, 1)), jnp.array([[[1.0], [2.0]]])
        >>> arrays = zeros, zeros, value
        >>> out, largest, total, *_ = npu_fusion_attention(*arrays, 1, "BSH")
        >>> saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
        >>> print(npu_fusion_attention_grad_v2(*arrays, value, 1, "BSH", **saved)[2].ravel())
        [1.5 1.5]
    """
    given = FusionArguments(
        query,
        key,
        value,
        head_num,
        input_layout,
        dy=dy,
        pse=pse,
        padding_mask=padding_mask,
        atten_mask=atten_mask,
        softmax_max=softmax_max,
        softmax_sum=softmax_sum,
        attention_in=attention_in,
        query_rope=query_rope,
        key_rope=key_rope,
        scale=scale_value,
        keep_prob=keep_prob,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        seed=seed,
        offset=offset,
        prefix=prefix,
        actual_seq_qlen=actual_seq_qlen,
        actual_seq_kvlen=actual_seq_kvlen,
        sparse_mode=sparse_mode,
        pse_type=pse_type,
        q_start_idx=q_start_idx,
        kv_start_idx=kv_start_idx,
        softmax_layout=softmax_layout,
        sink=sink,
        callers_names={"scale": "scale_value"},
    )
    return fusion.backward_v2(given)


@ascend_operator
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> jax.Array:
    """The first `prod(size)` bits of attention's dropout stream.

    In JAX: the `dropout_key` of `npujax.attention`.

    Args:
        self: It is not read.
        size: The shape of the weights.
        p: The share to drop: `1 - keep_prob`.
        seed: As in `npu_fusion_attention`.
        offset: The same.
        parallel: It has no effect.
        sync: It has no effect.

    Returns:
        uint8, lowest bit first and 1 for keep, padded with zeros to a multiple of 16 bytes.

    Raises:
        ValueError: `size` holds over 2^32 values, or `p` is not from 0 to 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(_npu_dropout_gen_mask(jnp.ones(1), [3, 4], 0, 1, 0)[:3])
        [255  15   0]
    """
    sizes = checks.integers("size", size)
    checks.rank("size", sizes, "rank")
    count = math.prod(checks.whole("size", one, least=0) for one in sizes)
    if count > 2**32:
        raise ValueError(f"size must hold at most 2^32 values, got {count}")
    p = checks.static_number("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, got {p}")
    seed = checks.whole("seed", seed, most=2**64 - 1)
    key = dropout.key_from_seed(seed, checks.whole("offset", offset, most=2**64 - 1))
    return _packed_bits(dropout.stream(1 - p, np.dtype(np.float32), key=key), count)


@partial(jax.jit, static_argnums=1)
def _packed_bits(stream: dropout.Stream, count: int) -> jax.Array:
    bits = jnp.packbits(dropout.is_kept(stream, jax.lax.iota(jnp.uint32, count)), bitorder="little")
    return jnp.pad(bits, (0, -len(bits) % 16))
