"""What an Ascend card refuses although npujax could compute it.

Each rule takes the operator's arguments by name. Checks that npujax makes itself are left to it.
"""

from typing import Any

import torch
from torch import Tensor

_NAMES = {
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32",
    torch.int32: "INT32",
    torch.int64: "INT64",
}


def _require(holds: bool, rule: str, got: Any) -> None:
    if not holds:
        raise RuntimeError(f"{rule}, but got {tuple(got) if isinstance(got, torch.Size) else got}")


def _dtypes(*allowed: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            rule = f"{name} dtype must be {' or '.join(_NAMES[dtype] for dtype in allowed)}"
            _require(tensor.dtype in allowed, rule, tensor.dtype)


def _ranks(*allowed: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        rule = f"{name} dim must be {' or '.join(map(str, allowed))}"
        _require(tensor.ndim in allowed, rule, tensor.ndim)


def _shape(name: str, tensor: Tensor | None, *expected: int) -> None:
    if tensor is not None:
        _require(tensor.shape == expected, f"{name} shape must be {list(expected)}", tensor.shape)


def bert_apply_adam(var: Tensor, m: Tensor, v: Tensor, grad: Tensor, **_: Any) -> None:
    _dtypes(torch.float16, torch.float32, var=var)
    _dtypes(var.dtype, m=m, v=v, grad=grad)


def embedding_renorm(input: Tensor, indices: Tensor, **_: Any) -> None:
    _ranks(2, input=input)
    _dtypes(torch.int32, torch.int64, indices=indices)


def linear(input: Tensor, weight: Tensor, **_: Any) -> None:
    _ranks(2, input=input, weight=weight)
    _dtypes(torch.float16, torch.float32, input=input)


def _streams(x: Tensor, **coefficients: Tensor | None) -> None:
    _ranks(3, 4, x=x)
    _dtypes(torch.float16, torch.bfloat16, x=x)
    _dtypes(torch.float32, **coefficients)


def _not_empty(x: Tensor) -> None:
    _require(x.numel() > 0, "x must not be empty", x.shape)


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> None:
    _streams(x, h_res=h_res, h_post=h_post)
    _dtypes(x.dtype, h_out=h_out)
    *lead, n, width = x.shape
    _shape("h_res", h_res, *lead, n, n)
    _shape("h_out", h_out, *lead, width)
    _shape("h_post", h_post, *lead, n)


def mhc_post_backward(grad_y: Tensor, x: Tensor, **rest: Any) -> None:
    mhc_post(x, **rest)
    _not_empty(x)
    _dtypes(x.dtype, grad_y=grad_y)
    _require(grad_y.shape == x.shape, "grad_y shape must be the same as x shape", grad_y.shape)


def _stream_count(n: int) -> None:
    _require(n in (4, 6, 8), "n must be 4, 6 or 8", n)


def mhc_sinkhorn(x: Tensor, num_iters: int, **_: Any) -> None:
    _ranks(3, 4, x=x)
    _dtypes(torch.float32, x=x)
    _not_empty(x)
    _stream_count(x.shape[-1])
    _require(1 <= num_iters <= 100, "num_iters must be from 1 to 100", num_iters)


def mhc_pre(x: Tensor, **rest: Any) -> None:
    _streams(x, **{name: a for name, a in rest.items() if isinstance(a, Tensor)})
    _not_empty(x)
    n, width = x.shape[-2:]
    _stream_count(n)
    _require(width % 16 == 0 and width <= 16384, "D must be a multiple of 16, at most 16384", width)


def mhc_pre_backward(x: Tensor, grad_h_in: Tensor, grad_x_post: Tensor | None, **rest: Any) -> None:
    _streams(x, **{name: a for name, a in rest.items() if isinstance(a, Tensor)})
    _not_empty(x)
    _dtypes(x.dtype, grad_h_in=grad_h_in, grad_x_post=grad_x_post)
