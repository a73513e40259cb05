"""The mHC operators in PyTorch, written so that `torch.compile` fuses them."""

import torch
from torch import Tensor

from benchmarks.plain_mhc import EPS


def mhc_pre(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    n, flat = x.shape[-2], x.flatten(-2).float()
    normed = flat @ phi.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + EPS)
    parts = zip(alpha, normed.split([n, n, n * n], -1), bias.split([n, n, n * n]), strict=True)
    p, q, r = (a * part + b for a, part, b in parts)
    h_in = ((p.sigmoid() + EPS)[..., None] * x.float()).sum(-2).to(x.dtype)
    return h_in, 2 * q.sigmoid(), r.unflatten(-1, (n, n))


def mhc_sinkhorn(x: Tensor) -> Tensor:
    matrix = x.softmax(-1) + EPS
    for axis in [-2] + [-1, -2] * 19:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + EPS)
    return matrix


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    kept = (h_res[..., None] * x[..., None, :].float()).sum(-3)
    return (kept + h_post[..., None] * h_out[..., None, :].float()).to(x.dtype)
