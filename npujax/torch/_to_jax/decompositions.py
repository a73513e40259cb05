"""Operators in terms of others, where PyTorch has no such form, or none that serves."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._private.operators import OpOverload, name_of

_aten: Any = torch.ops.aten


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"split_with_sizes: {list(sizes)} must sum to {x.shape[dim]}")
    ends = accumulate(sizes)
    return [_aten.slice(x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


def _split(x: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(size, 1))
    return [_aten.slice(x, dim, start, start + size) for start in starts]


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


def _through_autograd(op: Any, grad: Tensor, inputs: Sequence[Tensor], *options: Any) -> Any:
    """The gradients of an operator that PyTorch decomposes, though not its backward operator."""
    with tracing.with_autograd():
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = decomposition_of(op)(*leaves, *options)  # type: ignore[misc]
        return torch.autograd.grad(result, leaves, grad, materialize_grads=True)


def _resize_backward(op: Any, grad: Tensor, size: Any, input_size: Any, *options: Any) -> Tensor:
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return _through_autograd(op, wide, [wide.new_zeros(input_size)], size, *options)[0]


def _pad_backward(op: Any, grad: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    return _through_autograd(op, grad, [x], padding)[0]


def _grid_sampler_backward(grad: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return _through_autograd(_aten.grid_sampler_2d.default, grad, [x, grid], *options[:3])


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    others = [axis for axis in range(v.ndim) if axis != dim]
    along_v = (grad * v).sum(others, keepdim=True) if others else grad * v
    return g / norms * (grad - v * along_v / norms**2), along_v / norms


def _as_strided_scatter(x: Tensor, source: Tensor, *layout: Any) -> Tensor:
    result = x.clone()
    result.as_strided(*layout).copy_(source)
    return result


def _randomized_relu(
    x: Tensor, slopes: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> Tensor:
    if not training:
        return F.leaky_relu(x, (low + high) / 2)
    return x * slopes.copy_(torch.where(x <= 0, torch.empty_like(x).uniform_(low, high), 1))


@cache
def _transposes_before_factoring(name: str) -> bool:
    """PyTorch may do so to spare a copy, and its backward pass then counts on it."""
    with tracing.on_real_tensors():
        a = torch.tensor([[4.0, 1.0], [2.0, 3.0]], dtype=torch.float32, device="cpu")
        results = getattr(_aten, name)(*[a] * (2 if "solve" in name else 1))
        factors = [result for result in results if result.ndim == 2][-1]
        return not torch.allclose(factors, torch.linalg.lu_factor(a).LU)


def _factored(name: str, a: Tensor) -> tuple[bool, Any]:
    """Whether it is the transpose that is factored, and the factors, the pivots and `info`."""
    is_transposed = a.is_contiguous() and not a.is_complex() and _transposes_before_factoring(name)
    return is_transposed, torch.linalg.lu_factor_ex(a.mT if is_transposed else a)


def _sign_and_diagonal(name: str, a: Tensor) -> tuple[Tensor, Tensor, Any]:
    _, (factors, pivots, _) = _factored(name, a)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return 1 - 2 * (swaps % 2), factors.diagonal(0, -2, -1), (factors, pivots)


def _determinant(a: Tensor) -> Any:
    sign, diagonal, factorization = _sign_and_diagonal("_linalg_det", a)
    return sign * diagonal.prod(-1), *factorization


def _log_determinant(a: Tensor) -> Any:
    sign, diagonal, factorization = _sign_and_diagonal("_linalg_slogdet", a)
    return sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *factorization


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    is_transposed, (factors, pivots, info) = _factored("_linalg_solve_ex", a)
    are_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b[..., None] if are_vectors else b
    solved = torch.linalg.lu_solve(factors, pivots, columns, left=left, adjoint=is_transposed)
    return solved, factors, pivots, info


_MEAN, _MAX = 1, 2  # The modes of `embedding_bag`, beside the sum.


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scales_by_count: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    """Beside the result: each id's bag, each bag's size, and the id of each largest value."""
    count, width = len(offsets) - has_last_offset, table.shape[1]
    bags = torch.searchsorted(offsets, torch.arange(len(ids), device=ids.device), right=True) - 1
    # What does not count goes to one more bag.
    counted = torch.where((ids == padding) | (bags < 0), count, bags)
    sizes = ids.new_zeros(count + 1).index_add(0, counted, torch.ones_like(ids))[:count]
    rows = F.embedding(ids, table)
    rows = rows if weights is None else rows * weights[:, None]
    places, zeros = counted[:, None].expand(-1, width), table.new_zeros(count + 1, width)
    if mode != _MAX:
        sums = zeros.scatter_add(0, places, rows)[:count]
        result = sums / sizes.clamp(min=1)[:, None] if mode == _MEAN else sums
        return result, counted, sizes, sizes
    largest = zeros.scatter_reduce(0, places, rows, "amax", include_self=False)
    order = torch.arange(len(ids), device=ids.device)[:, None]
    candidates = torch.where(rows == largest[counted], order, len(ids))
    first = torch.full_like(zeros, len(ids), dtype=order.dtype)
    first = first.scatter_reduce(0, places, candidates, "amin")
    return largest[:count], counted, sizes, F.pad(ids, (0, 1))[first[:count]]


def _embedding_bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    bags: Tensor,
    sizes: Tensor,
    largest_ids: Tensor,
    rows: int,
    scales_by_count: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if mode == _MAX:
        terms = torch.where(sizes[:, None] > 0, grad, 0)
        return grad.new_zeros(rows, grad.shape[1]).scatter_add(0, largest_ids.long(), terms)
    grad = grad / sizes.clamp(min=1)[:, None] if mode == _MEAN else grad
    terms = F.pad(grad, (0, 0, 0, 1))[bags]
    terms = terms if weights is None else terms * weights[:, None]
    return _aten.embedding_dense_backward(terms, ids, rows, padding, scales_by_count)


def _bag_weights_backward(
    grad: Tensor, table: Tensor, ids: Tensor, _: Any, bags: Tensor, *__: Any
) -> Any:
    return (F.pad(grad, (0, 0, 0, 1))[bags] * F.embedding(ids, table)).sum(1)


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    """`_foreach_add` and its kin: `name` on each tensor, with its own item of every other list."""
    columns = [a if isinstance(a, list) else [a] * len(args[0]) for a in args]
    results = [getattr(_aten, name)(*row, **kwargs) for row in zip(*columns, strict=True)]
    return None if name.endswith("_") else results


def _each_with_factor(name: str, xs: Any, firsts: Any, seconds: Any, factor: Any = 1) -> Any:
    factors = factor if isinstance(factor, list | Tensor) else [factor] * len(xs)
    rows = zip(xs, firsts, seconds, factors, strict=True)
    results = [getattr(x, name)(first, second, value=value) for x, first, second, value in rows]
    return None if name.endswith("_") else results


# These stand in the operator's place, and their results keep their own shapes and strides.
_DEFINITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["split", "unsafe_split"], _split),
    **dict.fromkeys(["split_with_sizes", "unsafe_split_with_sizes"], _split_with_sizes),
    "unbind": _unbind,
    "rrelu_with_noise": _randomized_relu,
    "rrelu_with_noise_": lambda x, *others: x.copy_(_randomized_relu(x, *others)),
    **dict.fromkeys(["_embedding_bag", "_embedding_bag_forward_only"], _embedding_bag),
    "_embedding_bag_backward": _embedding_bag_backward,
    "_embedding_bag_per_sample_weights_backward": _bag_weights_backward,
    "_linalg_check_errors": lambda *args, **kwargs: None,
    "_assert_tensor_metadata": lambda *args, **kwargs: None,
    **{
        f"_foreach_{name}": partial(_each_with_factor, name)
        for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")
    },
}
# They write the running statistics, which not all of their schemas say.
_BATCH_NORMS = "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"
_RESIZES = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_PADS = [f"replication_pad{rank}d" for rank in "123"]
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{f"{n}_backward": partial(_resize_backward, getattr(_aten, n).default) for n in _RESIZES},
    **{f"{n}_backward": partial(_pad_backward, getattr(_aten, n).default) for n in _PADS},
    "linalg_lu": lambda a, pivot=True: torch.lu_unpack(*torch.linalg.lu_factor_ex(a)[:2]),
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "_linalg_solve_ex": _solve,
    "as_strided_scatter": _as_strided_scatter,
    "cholesky": lambda a, upper=False: torch.linalg.cholesky(a, upper=upper),
    "grid_sampler_2d_backward": _grid_sampler_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
}


def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    """What is run in place of the operator."""
    name = name_of(op)
    if op.namespace != "aten":
        return tracing.definition_of(op)
    if name in _DEFINITIONS:
        return _DEFINITIONS[name]
    if name.startswith("_foreach_"):
        return partial(_for_each, name.removeprefix("_foreach_"))
    return tracing.decomposition_of(op) if name in _BATCH_NORMS else tracing.definition_of(op)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """What gives the values of its results. Their strides are the operator's own."""
    own = _DECOMPOSITIONS.get(name_of(op)) if op.namespace == "aten" else None
    return own or tracing.decomposition_of(op)
