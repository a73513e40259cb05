"""`scaled_dot_product_attention`, in the memory that a card would take for it.

On a device that it does not know, PyTorch stores a weight for each query and key, and a card does
not. So while memory is limited or reported, the CPU's fused kernel runs in the calls that it can.
That has no second derivative, which programs that do not ask about memory may need.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from npujax.torch import _private
from npujax.torch._device import usage
from npujax.torch._report import tally

_aten = torch.ops.aten


def register(aten: torch.library.Library) -> None:
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("scaled_dot_product_attention", _attention, key)


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    is_measured = (usage.is_limited() or tally.is_kept()) and _private.collectives.has_values(
        args[0]
    )
    if (
        is_measured
        and _private.operators.choose_attention(*args, **kwargs) == SDPBackend.FLASH_ATTENTION.value
    ):
        return _fused(*args, scale=kwargs.get("scale"))
    return _aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None,
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.full_like(mask, -torch.inf, dtype=query.dtype).masked_fill_(mask, 0)
    options = {"attn_mask": mask, "scale": scale}
    return _private.operators.fused_attention(query, key, value, dropout_p, is_causal, **options)[0]
