"""`npu_scaled_masked_softmax` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

import numpy as np

from npujax._ascend.attention import softmax as ascend
from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, Varying


def _limits(x: Any, **_: Any) -> None:
    """`x` is float16, bfloat16 or float32. It has four axes, and the last is 32 to 4096 long."""
    card.floats(x=x)
    card.ranks(4, x=x)
    card.require(32 <= x.shape[-1] <= 4096, "x's last axis must be from 32 to 4096", x.shape[-1])


def _padding(x: Any, mask: Any, scale: float, fixed_triu_mask: bool) -> Padding | None:
    if x.ndim != 4 or scale == 0:
        return None
    batch, _, queries, keys = x.shape
    changes: dict[str, Any] = {}
    # A key that pads is shown, with a logit of -inf. Hidden, it would have one of -10000.
    if fixed_triu_mask and queries == keys:
        mask = ~np.tri(keys, dtype=bool)
        changes = {"mask": mask, "fixed_triu_mask": False}
    elif fixed_triu_mask or not 1 <= mask.ndim <= 4 or mask.shape[-1] != keys:
        return None
    layout = Varying([batch], least=1), None, Varying([queries]), Varying([keys])
    layouts = {"x": layout, "mask": layout[-mask.ndim :]}
    return Padding(layouts, {"y": layout}, {"x": -np.inf if scale > 0 else np.inf}, changes)


OPERATORS = [
    card.Operator(
        ascend.npu_scaled_masked_softmax,
        "Tensor y",
        types={"scale": "Scalar"},
        limits=_limits,
        padding=_padding,
    )
]
