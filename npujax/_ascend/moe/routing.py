"""`npu_moe_init_routing_v2`: `moe_permute` on the experts that one card holds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import none_if_empty, out_of_scope, require_mode
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Flat, Padding, Varying
from npujax._core import checks
from npujax._ops.moe import passes
from npujax._ops.quantization.api import quantize

_NO_END = 2**31 - 1


class _Options(NamedTuple):
    first_expert: int
    end_expert: int
    kept_rows: int | None
    counts: str | None  # "cumulative", "plain", or None if they are not wanted.
    quantizes: bool
    gives_order: bool


@ascend_operator
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """A copy of each token for each of its experts in a range, sorted by expert, and then zeros.

    In JAX: `npujax.moe_permute`.

    Args:
        x: `[T, H]`, of floats or int8.
        expert_idx: `[T, k]`.
        scale: With `quant_mode` -1 it is `[T]`, and is permuted as `x` is. With 1 it multiplies the
            rows before they are quantized, and is `[1, H]` or has a row for each expert in range.
        active_num: A positive one keeps only so many of `rows` and `row_scale`.
        expert_capacity: It has no effect.
        expert_num: The number of experts.
        expert_tokens_num_type: 0 makes `counts` **cumulative**, and 1 plain.
        expert_tokens_num_flag: Whether `counts` is wanted. Without it they are zeros.
        quant_mode: -1 copies the rows, and 1 quantizes each to int8.
        active_expert_range: `[lo, hi]`, for the experts from `lo` up to but not including `hi`. An
            empty list means all of them.
        row_idx_type: With 0, `row_idx` is the row to which each copy went, or -1 if its expert is
            out of range. With 1 it is the copy that each row holds.
        x_dtype: None, or the dtype that `x` has.

    Returns:
        `(rows, row_idx, counts, row_scale)`: `[T * k, H]`, int32 `[T * k]`, `[hi - lo]` in JAX's
        default integers, and a float32 for each row.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Another `quant_mode`, a float8 `x`, `offset`, an `x_dtype` that is not
            its own, a nonzero `drop_pad_mode`, and `expert_tokens_num_type=2`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[10.0], [20.0]])
        >>> rows, row_idx, _, _ = npu_moe_init_routing_v2(x, [[1], [0]], expert_num=2)
        >>> print(rows.ravel(), row_idx)
        [20. 10.] [1 0]
    """
    out_of_scope(offset=offset)
    require_mode("drop_pad_mode", drop_pad_mode, 0)
    is_plain = require_mode("expert_tokens_num_type", expert_tokens_num_type, 0, 1) == 1
    wants_counts = checks.flag("expert_tokens_num_flag", expert_tokens_num_flag)
    kept_rows = checks.whole("active_num", active_num)
    options = _Options(
        *_expert_range(active_expert_range, expert_num),
        kept_rows if kept_rows > 0 else None,
        ("plain" if is_plain else "cumulative") if wants_counts else None,
        quantizes=require_mode("quant_mode", quant_mode, -1, 1) == 1,
        gives_order=checks.whole("row_idx_type", row_idx_type, 0, 1) == 1,
    )
    if wants_counts and options.end_expert == _NO_END:
        raise ValueError("expert_tokens_num_flag needs expert_num or active_expert_range")
    x, expert_idx, scale = read(x, expert_idx, scale)
    _check_arrays(x, scale, options)
    if dtype_numbers.name_of(x_dtype) != checks.dtype_of(x).name:
        out_of_scope(**{"an x_dtype that is not x's own": x_dtype})
    ids = checks.as_int32(checks.integers("expert_idx", expert_idx))
    checks.rank("expert_idx", ids, "T", "k")
    checks.shape("expert_idx", ids, (x.shape[0], ids.shape[1]), "[T, k]", x=x)
    return _route(x, ids, scale, options)


def _expert_range(given: Any, expert_num: Any) -> tuple[int, int]:
    count = checks.whole("expert_num", expert_num, -1, _NO_END)
    end = count if count > 0 else _NO_END
    if given is None or none_if_empty(given) is None:
        return 0, end
    bounds = checks.whole_numbers("active_expert_range", given)
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= end:
        raise ValueError(
            f"active_expert_range must be [lo, hi], with 0 <= lo < hi <= expert_num, got {given}"
        )
    return bounds[0], bounds[1]


def _check_arrays(x: Any, scale: Any, options: _Options) -> None:
    checks.arrays(x=x)
    if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 1:
        raise NotImplementedError(f"an x of {x.dtype} is not implemented")
    if options.quantizes or x.dtype != jnp.int8:
        checks.floats(x=x)
    checks.rank("x", x, "T", "H")
    if scale is None:
        return
    checks.floats(scale=scale)
    if not options.quantizes:
        checks.shape("scale", scale, x.shape[:1], "[T]", x=x)
    elif scale.shape != (1, x.shape[1]):
        experts = options.end_expert - options.first_expert
        checks.shape("scale", scale, (experts, x.shape[1]), "[hi - lo, H], or [1, H]", x=x)


@partial(jax.jit, static_argnums=3)
def _route(x: jax.Array, ids: jax.Array, scale: jax.Array | None, options: _Options) -> Any:
    is_in_range = ((ids >= options.first_expert) & (ids < options.end_expert)).ravel()
    own_ids = jnp.where(is_in_range, ids.ravel() - options.first_expert, _NO_END)
    order, positions = passes.sort(own_ids)
    is_filled = is_in_range[order]
    if options.gives_order:
        row_idx = jnp.where(is_filled, order, 0)
    else:
        row_idx = jnp.where(is_in_range, positions, -1)

    order, is_filled = order[: options.kept_rows], is_filled[: options.kept_rows]
    token = order // max(ids.shape[1], 1)
    rows = jnp.where(is_filled[:, None], x[token], 0)
    if options.quantizes:
        wide = rows.astype(jnp.float32)
        if scale is not None:
            smoothing = scale.at[own_ids[order]].get(mode="clip").astype(jnp.float32)
            wide *= jnp.where(is_filled[:, None], smoothing, 0)
        rows, row_scale = quantize(wide, jnp.int8, block=(1, None))
    elif scale is not None:
        row_scale = jnp.where(is_filled, scale[token], 0).astype(jnp.float32)
    else:
        row_scale = jnp.zeros(order.shape, jnp.float32)
    return rows, row_idx, _counts(own_ids, options), row_scale.ravel()


def _counts(own_ids: jax.Array, options: _Options) -> jax.Array:
    experts = 0 if options.end_expert == _NO_END else options.end_expert - options.first_expert
    zeros = jnp.zeros(experts, checks.index_dtype())
    if options.counts is None:
        return zeros
    counts = zeros.at[own_ids].add(1, mode="drop")
    return counts if options.counts == "plain" else jnp.cumsum(counts)


def _routing_limits(x: Any, expert_idx: Any, scale: Any) -> None:
    """`x` is float16, bfloat16, float32 or int8, `expert_idx` is int32, and `scale` is float32."""
    if x.element_size() > 1:  # The operator has its own error for float8.
        card.floats(x=x)
    card.dtypes("int32", expert_idx=expert_idx)
    card.dtypes("float32", scale=scale)


def _padding(expert_idx: Any, active_num: int, quant_mode: int) -> Padding | None:
    """The tokens that are added go to no expert, and so their copies come last."""
    if expert_idx.ndim != 2 or 0 < active_num < expert_idx.numel():
        return None
    tokens = Varying(expert_idx.shape[:1])
    arguments = ["x", "expert_idx", *(["scale"] if quant_mode == -1 else [])]
    copies = (Flat(1, tokens, expert_idx.shape[1]),)
    results = dict.fromkeys(["rows", "row_idx", "row_scale"], copies)
    return Padding(
        dict.fromkeys(arguments, (tokens,)), results, {"expert_idx": -1}, {"active_num": -1}
    )


_SCHEMA = Schema(["rows", "row_idx", "counts", "row_scale"], types={"x_dtype": "int?"})
OPERATORS = [
    Operator(
        npu_moe_init_routing_v2,
        _SCHEMA,
        CardRules(_routing_limits),
        Execution(_padding),
        NO_BACKWARD,
    )
]
