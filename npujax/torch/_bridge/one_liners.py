"""Ascend's old operators that are a line or two of PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npujax._ascend.common import card, dtype_numbers
from npujax.torch import _settings, _warnings
from npujax.torch._bridge.composed import Composed


def _no_minus_one(operator: str, sizes: list[int]) -> None:
    if any(size < 0 for size in sizes):
        _warnings.fails(f"on a card {operator} takes no size of -1, but got {sizes}")


def _one_for_each_axis(x: Tensor, **lists: list[int]) -> None:
    for name, values in lists.items():
        card.require(len(values) == x.ndim, f"{name} must have {x.ndim} entries", values)


def _dtype_cast(x: Tensor, dtype: int) -> Tensor:
    if dtype not in dtype_numbers.NAMES:
        raise NotImplementedError(f"dtype={dtype} is not implemented, only PyTorch's own dtypes")
    return x.to(getattr(torch, dtype_numbers.NAMES[dtype]))


def _extreme(find: Callable[..., Any], x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values, indices = find(x, dim, keepdim)
    return values, indices.int()


def _slice(x: Tensor, offsets: list[int], size: list[int]) -> Tensor:
    _one_for_each_axis(x, offsets=offsets, size=size)
    _no_minus_one("npu_slice", size)
    for axis, (offset, length) in enumerate(zip(offsets, size, strict=True)):
        x = x.narrow(axis, offset, x.shape[axis] - offset if length == -1 else length)
    return x


def _reshape(x: Tensor, shape: list[int], can_refresh: bool) -> Tensor:
    _no_minus_one("npu_reshape", shape)
    if can_refresh:
        _warnings.differs("with can_refresh a card leaves the result of npu_reshape unwritten")
    return x.reshape(shape)


def _broadcast(x: Tensor, size: list[int]) -> Tensor:
    _no_minus_one("npu_broadcast", size)
    return x.expand(size)


def _pad(x: Tensor, paddings: list[int]) -> Tensor:
    """Its pairs start at the first axis, and PyTorch's at the last."""
    count = 2 * x.ndim
    card.require(len(paddings) <= count, f"paddings must have at most {count} entries", paddings)
    widths = [*paddings, *[0] * (count - len(paddings))]
    pairs = [widths[2 * axis : 2 * axis + 2] for axis in reversed(range(x.ndim))]
    return F.pad(x, [width for pair in pairs for width in pair])


def _bmm(x: Tensor, mat2: Tensor, output_sizes: list[int]) -> Tensor:
    if x.dtype == torch.int8:
        _warnings.fails("on a card npu_bmmV2 takes no int8")
    product = x @ mat2
    return product.sum_to_size(output_sizes) if output_sizes else product


def _softmax_cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    card.ranks(2, self=x)
    card.shape("labels", labels, *x.shape)
    wide = torch.promote_types(x.dtype, torch.float32)
    logits, labels = x.to(wide), labels.detach().to(wide)
    loss = -(labels * logits.log_softmax(1)).sum(1)
    # This is zero. It makes the gradient `softmax - labels` whatever the labels sum to.
    log_total = logits.logsumexp(1)
    correction = (1 - labels.sum(1)) * (log_total - log_total.detach())
    return (loss + correction).to(x.dtype)


def _one_hot(x: Tensor, depth: int, on_value: float, off_value: float) -> Tensor:
    dtype = x.dtype if _settings.current.chip == "950" else torch.float32
    is_on = x[..., None] == torch.arange(depth, device=x.device)
    return x.new_full(is_on.shape, off_value, dtype=dtype).masked_fill(is_on, on_value)


def _indexing(x: Tensor, begin: list[int], end: list[int], strides: list[int]) -> Tensor:
    _one_for_each_axis(x, begin=begin, end=end, strides=strides)
    card.require(all(stride > 0 for stride in strides), "strides must be positive", strides)
    bounds = zip(begin, end, x.shape, strict=True)
    if not all(0 <= first <= last <= size for first, last, size in bounds):
        rule = f"on a card the bounds of npu_indexing must be within {list(x.shape)}"
        _warnings.fails(f"{rule}, but got {begin} to {end}")
    return x[tuple(map(slice, begin, end, strides))]


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    weight, bias = (None if t is None else t.reshape(shape) for t in (weight, bias))
    return F.layer_norm(x, shape, weight, bias, eps)


def _convolution(x: Tensor, *arguments: Any) -> Tensor:
    card.ranks(4, 5, input=x)
    return F.conv2d(x, *arguments) if x.ndim == 4 else F.conv3d(x, *arguments)


_EXTREME = "(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)"
_CONVOLUTION = (
    "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " int groups)"
)
_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"

OPERATORS = [
    Composed("npu_silu(Tensor self)", F.silu, has_backward=True),
    Composed("npu_silu_(Tensor(a!) self) -> Tensor(a!)", F.silu),
    Composed("npu_mish(Tensor self)", F.mish, has_backward=True),
    Composed("one_(Tensor(a!) self) -> Tensor(a!)", torch.ones_like),
    Composed(
        "_npu_dtype_cast(Tensor self, ScalarType dtype)",
        Tensor.to,
        has_backward=True,
        is_capturable=True,
    ),
    Composed(
        "npu_dtype_cast(Tensor self, int dtype, int? input_dtype=None)",
        _dtype_cast,
        has_backward=True,
        out_of_scope=("input_dtype",),
        is_capturable=True,
    ),
    Composed(f"npu_max.dim{_EXTREME}", partial(_extreme, torch.max), has_backward=True),
    Composed(f"npu_min.dim{_EXTREME}", partial(_extreme, torch.min), has_backward=True),
    Composed("npu_slice(Tensor self, int[] offsets, int[] size)", _slice, has_out=True),
    Composed(
        "npu_transpose(Tensor self, int[] perm, bool require_contiguous=True)",
        lambda x, perm, require_contiguous: x.permute(perm),
        has_out=True,
    ),
    Composed(
        "npu_reshape(Tensor self, int[] shape, bool can_refresh=False)", _reshape, has_out=True
    ),
    Composed("npu_broadcast(Tensor self, int[] size)", _broadcast, has_out=True),
    Composed("npu_pad(Tensor input, int[] paddings)", _pad),
    Composed(
        "npu_sort_v2(Tensor self, int dim=-1, bool descending=False)",
        lambda x, dim, descending: x.sort(dim, descending).values,
        has_out=True,
    ),
    Composed("npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes)", _bmm, has_backward=True),
    Composed(
        "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels)",
        _softmax_cross_entropy,
        has_backward=True,
    ),
    Composed(
        "npu_one_hot(Tensor self, int num_classes=-1, int depth=1, Scalar on_value=1,"
        " Scalar off_value=0)",
        _one_hot,
        out_of_scope=("num_classes",),  # Despite its name, it is the new axis.
    ),
    Composed(
        "npu_indexing(Tensor self, int[] begin, int[] end, int[] strides,"
        f" {', '.join(f'int {mask}=0' for mask in _MASKS)})",
        _indexing,
        has_out=True,
        out_of_scope=_MASKS,
    ),
    Composed(
        "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None,"
        " Tensor? bias=None, float eps=1e-05)",
        _layer_norm,
    ),
    Composed(f"npu_conv2d{_CONVOLUTION}", F.conv2d, has_out=True),
    Composed(f"npu_conv3d{_CONVOLUTION}", F.conv3d, has_out=True),
    Composed(f"npu_convolution{_CONVOLUTION}", _convolution, has_backward=True),
]
