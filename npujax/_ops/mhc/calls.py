"""The family's rows of the table of example calls."""

from typing import Any

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.mhc.sinkhorn import mhc_sinkhorn


def calls(size: Size) -> list[Call]:
    n, width = size.streams, size.width
    streams = TOKENS, n, width

    def reading(f: Any, rows: int, alphas: int) -> Call:
        parameters = {
            "phi": (rows, n * width),
            "alpha": (alphas,),
            "gamma": (n, width),
            "bias": (rows,),
        }
        unsaturated = {"phi": 0.4 / (n * width) ** 0.5}
        numbers = {"norm_eps": 1, "hc_eps": 0.125}
        return Call(
            f, {"x": streams} | parameters, numbers, scales=unsaturated, in_float32=[*parameters]
        )

    post = {"x": streams, "h_res": (TOKENS, n, n), "h_out": (TOKENS, width), "h_post": (TOKENS, n)}
    side = max(n, 3)  # One number gives the whole of a 2 by 2 matrix whose sums are 1.
    return [
        Call(mhc_post, post, in_float32=["h_res", "h_post"]),
        reading(mhc_pre, rows=n * (n + 2), alphas=3),
        reading(mhc_head, rows=n, alphas=1),
        Call(mhc_sinkhorn, {"x": (TOKENS, side, side)}, {"eps": 0.125}, {"num_iters": 3}),
    ]
