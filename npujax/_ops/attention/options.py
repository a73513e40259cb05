"""The keywords of the public attentions, for their overloads on `return_residual`."""

from typing import TypedDict

import jax

from npujax._core.checks import Array, Indices, Number

WindowSize = int | tuple[int | None, int | None] | None
WithLse = tuple[jax.Array, jax.Array]


class Options(TypedDict, total=False):
    scale: Number | None
    is_causal: bool
    logits_soft_cap: float | None


class _WindowOptions(Options, total=False):
    local_window_size: WindowSize
    sink: Array | None


class PagedOptions(_WindowOptions, total=False):
    key_scale: Array | Number | None
    value_scale: Array | Number | None
    key_offset: Array | Number | None
    value_offset: Array | Number | None


class _UnpagedOptions(_WindowOptions, total=False):
    align: str
    dropout_rate: float
    dropout_key: Array | None


class PackedOptions(_UnpagedOptions, total=False):
    mask: Array | None


class BatchedOptions(_UnpagedOptions, total=False):
    query_seq_lengths: Indices | None
    key_value_seq_lengths: Indices | None
