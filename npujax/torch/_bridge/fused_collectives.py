"""Ascend's five operators that join a matrix product to a collective."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _private, _settings, _warnings
from npujax.torch._bridge import dispatch
from npujax.torch._bridge.composed import Composed

_OUT_OF_SCOPE = re.compile(
    "scale|quant|dtype|group_size|_tensor|^(reduce_op|gather_index|comm_turn)$"
)


def _mm_reduce_scatter(
    x: Tensor, x2: Tensor, hcom: str, world_size: int, *, bias: Tensor | None, comm_mode: Any
) -> Tensor:
    group = _group(hcom, world_size)
    _check_product(x, x2, bias, ranks=(2,))
    rule = f"the {world_size} ranks must divide the rows of self"
    card.require(len(x) % world_size == 0, rule, len(x))
    _warn_of_tensor_parallel_limits(x, bias, world_size)
    return _private.collectives.reduce_scatter(_product(x, x2, bias), group)


def _all_gather_mm(
    x: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None,
    gather_output: bool,
    comm_mode: Any,
) -> tuple[Tensor, Tensor]:
    group = _group(hcom, world_size)
    _check_product(x, x2, bias, ranks=(2,))
    _warn_of_tensor_parallel_limits(x, bias, world_size)
    gathered = _private.collectives.all_gather(x.contiguous(), group)
    return _product(gathered, x2, bias), gathered if gather_output else x.new_empty(0)


def _mm_all_reduce(
    x: Tensor, x2: Tensor, hcom: str, *, bias: Tensor | None, x3: Tensor | None, comm_mode: Any
) -> Tensor:
    group = _group(hcom)
    _check_product(x, x2, bias, ranks=(2, 3))
    shape = *x.shape[:-1], x2.shape[1]
    card.shape("x3", x3, *shape)
    card.dtypes(card.dtype_name(x), x3=x3)
    own = _product(x.flatten(0, -2), x2, bias).view(shape)
    return _private.collectives.all_reduce(own if x3 is None else own + x3, group)


def _alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    *,
    trans_gmm_weight: bool,
    permute_out_flag: bool,
    comm_mode: Any,
    **shared_expert: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    group = _group(hcom, ep_world_size)
    weight = _experts_weight(gmm_x, gmm_weight, trans_gmm_weight, ep_world_size)
    sent, received = _counts(send_counts, recv_counts, ep_world_size, len(weight), len(gmm_x))
    shared = _shared_product(**shared_expert)
    by_rank = _private.collectives.all_to_all(
        gmm_x.contiguous(), _sums(received), _sums(sent), group
    )
    by_expert = _reordered(by_rank, received)
    y = _grouped_product(by_expert, weight, _sums(_transposed(received)))
    return y, shared, by_expert if permute_out_flag else None


def _gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: list[int],
    recv_counts: list[int],
    *,
    trans_gmm_weight: bool,
    comm_mode: Any,
    **shared_expert: Any,
) -> tuple[Tensor, Tensor | None]:
    group = _group(hcom, ep_world_size)
    weight = _experts_weight(gmm_x, gmm_weight, trans_gmm_weight, ep_world_size)
    sent, received = _counts(send_counts, recv_counts, ep_world_size, len(weight), len(gmm_x))
    shared = _shared_product(**shared_expert)
    by_expert = _grouped_product(gmm_x, weight, _sums(_transposed(sent)))
    by_rank = _reordered(by_expert, _transposed(sent))
    return _private.collectives.all_to_all(by_rank, _sums(received), _sums(sent), group), shared


# Rows of counts: one for each rank with an entry for each expert, or the other way round.
_Counts = list[list[int]]


def _counts(
    send_counts: list[int], recv_counts: list[int], ranks: int, experts: int, rows: int
) -> tuple[_Counts, _Counts]:
    def by_rank(name: str, counts: list[int]) -> _Counts:
        rule = f"{name} must hold {ranks} * {experts} counts, one for each rank and expert"
        card.require(len(counts) == ranks * experts and min(counts) >= 0, rule, counts)
        return [counts[rank * experts : (rank + 1) * experts] for rank in range(ranks)]

    tables = by_rank("send_counts", send_counts), by_rank("recv_counts", recv_counts)
    rule = f"send_counts must add up to the {rows} rows of gmm_x"
    card.require(sum(send_counts) == rows, rule, sum(send_counts))
    return tables


def _sums(counts: _Counts) -> list[int]:
    return [sum(row) for row in counts]


def _transposed(counts: _Counts) -> _Counts:
    return [list(column) for column in zip(*counts, strict=True)]


def _reordered(rows: Tensor, counts: _Counts) -> Tensor:
    """From blocks in the order of `counts`, to the order of its transpose."""
    blocks = rows.split([count for row in counts for count in row])
    width = len(counts[0])
    return torch.cat([block for column in range(width) for block in blocks[column::width]])


def _product(x: Tensor, x2: Tensor, bias: Tensor | None = None) -> Tensor:
    return dispatch.inner_result("npu_linear", input=x, weight=x2.T, bias=bias)


def _grouped_product(x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
    group_list = torch.tensor(counts, device=x.device)
    options = {"group_list": group_list, "group_list_type": 1, "group_type": 0, "split_item": 2}
    return dispatch.inner_result("npu_grouped_matmul", x=[x], weight=[weight], **options)


def _shared_product(
    mm_x: Tensor | None, mm_weight: Tensor | None, trans_mm_weight: bool
) -> Tensor | None:
    if mm_x is None or mm_weight is None:
        return None
    card.ranks(2, mm_x=mm_x, mm_weight=mm_weight)
    weight = mm_weight.T if trans_mm_weight else mm_weight
    _check_operands("mm_x", mm_x, "mm_weight", weight)
    return _product(mm_x, weight)


def _group(hcom: str, size: int | None = None) -> Any:
    from npujax.torch._hccl import groups  # Some builds of PyTorch have no `distributed`.

    group = groups.named(hcom)
    rule = f"the world size must be that of the group {hcom!r}, {group.size()}"
    card.require(size in (None, group.size()), rule, size)
    return group


def _check_operands(x_name: str, x: Tensor, weight_name: str, weight: Tensor) -> None:
    if x.itemsize == 1 or weight.itemsize == 1:
        raise NotImplementedError(f"an 8-bit {x_name} or {weight_name} is not implemented")
    card.floats(**{x_name: x})
    card.dtypes(card.dtype_name(x), **{weight_name: weight})
    rule = f"{weight_name} must have {x.shape[-1]} rows, one for each column of {x_name}"
    card.require(weight.shape[-2] == x.shape[-1], rule, weight.shape[-2])
    if x.dtype == torch.float32:
        _warnings.fails("on a card a fused collective takes float16 or bfloat16, and no float32")


def _check_product(x: Tensor, x2: Tensor, bias: Tensor | None, ranks: tuple[int, ...]) -> None:
    card.ranks(*ranks, x1=x)
    card.ranks(2, x2=x2)
    _check_operands("x1", x, "x2", x2)
    card.shape("bias", bias, x2.shape[1])


def _warn_of_tensor_parallel_limits(x: Tensor, bias: Tensor | None, ranks: int) -> None:
    limit = "on a card this fused collective needs"
    if ranks not in (2, 4, 8, 16, 32):
        _warnings.fails(f"{limit} 2, 4, 8, 16 or 32 ranks, but got {ranks}")
    if not 256 <= x.shape[1] < 65535:
        _warnings.fails(f"{limit} 256 <= k < 65535, but got a k of {x.shape[1]}")
    if bias is not None and _private.collectives.has_values(bias) and bias.any():
        _warnings.differs("Ascend's manual supports only a bias of zeros in this fused collective")


def _experts_weight(x: Tensor, weight: Tensor, is_transposed: bool, ranks: int) -> Tensor:
    """As `[experts, H, N]`."""
    card.ranks(2, gmm_x=x)
    card.ranks(3, gmm_weight=weight)
    card.not_empty(weight, "gmm_weight")
    weight = weight.mT if is_transposed else weight
    _check_operands("gmm_x", x, "gmm_weight", weight)
    limit = "on a card this fused collective needs"
    if _settings.current.chip != "910_93":
        _warnings.fails(f"{limit} the chip 910_93, but this is the {_settings.current.chip}")
    if not 8 <= ranks <= 128:
        _warnings.fails(f"{limit} 8 to 128 ranks, but got {ranks}")
    if ranks * len(weight) > 256:
        _warnings.fails(f"{limit} at most 256 experts in all, but got {ranks * len(weight)}")
    return weight


def _operator(schema: str, formula: Callable[..., Any]) -> Composed:
    names = [argument.name for argument in _private.operators.parse_schema(schema).arguments]
    out_of_scope = tuple(filter(_OUT_OF_SCOPE.search, names))
    return Composed(schema, formula, out_of_scope=out_of_scope, is_capturable=True)


_FOR_EXPERTS = (
    "Tensor gmm_x, Tensor gmm_weight, str hcom, int ep_world_size, int[] send_counts,"
    " int[] recv_counts, *, Tensor? send_counts_tensor=None, Tensor? recv_counts_tensor=None,"
    " Tensor? mm_x=None, Tensor? mm_weight=None, bool trans_gmm_weight=False,"
    " bool trans_mm_weight=False"
)
OPERATORS = [
    _operator(
        "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *,"
        " str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None,"
        " int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
        _mm_reduce_scatter,
    ),
    _operator(
        "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *,"
        " Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0,"
        " bool gather_output=True, int comm_turn=0, ScalarType? output_dtype=None,"
        " str? comm_mode=None) -> (Tensor, Tensor)",
        _all_gather_mm,
    ),
    _operator(
        "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum',"
        " Tensor? bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None,"
        " Tensor? x3=None, Tensor? dequant_scale=None, Tensor? pertoken_scale=None,"
        " Tensor? comm_quant_scale_1=None, Tensor? comm_quant_scale_2=None,"
        " int antiquant_group_size=0, int comm_turn=0, int[]? group_sizes=None, int? y_dtype=None,"
        " int? x1_dtype=None, int? x2_dtype=None, int? dequant_scale_dtype=None,"
        " int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? comm_mode=None) -> Tensor",
        _mm_all_reduce,
    ),
    _operator(
        f"npu_alltoallv_gmm({_FOR_EXPERTS}, bool permute_out_flag=False, str? comm_mode=None)"
        " -> (Tensor, Tensor?, Tensor?)",
        _alltoallv_gmm,
    ),
    _operator(
        f"npu_gmm_alltoallv({_FOR_EXPERTS}, str? comm_mode=None) -> (Tensor, Tensor?)",
        _gmm_alltoallv,
    ),
]
