"""`mhc_pre` and `mhc_post` for the stand-in: the card's limits, and how a call is padded."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.mhc import streams as ascend


def _stream_limits(x: Any, arguments: dict[str, Any]) -> None:
    """Every tensor among `arguments` is a coefficient."""
    card.ranks(3, 4, x=x)
    card.dtypes("float16", "bfloat16", x=x)
    card.dtypes("float32", **{name: a for name, a in arguments.items() if hasattr(a, "dtype")})


def _post_limits(x: Any, h_res: Any, h_out: Any, h_post: Any) -> None:
    """The streams are float16 or bfloat16, with three or four axes. The coefficients are
    float32.
    """
    _stream_limits(x, {"h_res": h_res, "h_post": h_post})
    card.dtypes(card.dtype_name(x), h_out=h_out)
    *token_shape, n, width = x.shape
    card.shape("h_res", h_res, *token_shape, n, n)
    card.shape("h_out", h_out, *token_shape, width)
    card.shape("h_post", h_post, *token_shape, n)


def _post_backward_limits(grad_y: Any, x: Any, **rest: Any) -> None:
    """The streams are float16 or bfloat16, with three or four axes. They are not empty. The
    coefficients and parameters are float32.
    """
    _post_limits(x, **rest)
    card.not_empty(x)
    card.dtypes(card.dtype_name(x), grad_y=grad_y)
    rule = "grad_y shape must be the same as x shape"
    card.require(grad_y.shape == x.shape, rule, tuple(grad_y.shape))


def _pre_limits(x: Any, **rest: Any) -> None:
    """The streams are float16 or bfloat16, with three or four axes. They are not empty. The
    parameters are float32. `n` is 4, 6 or 8, and `D` is a multiple of 16, at most 16384.
    """
    _stream_limits(x, rest)
    card.not_empty(x)
    n, width = x.shape[-2:]
    card.stream_count(n)
    rule = "D must be a multiple of 16, at most 16384"
    card.require(width % 16 == 0 and width <= 16384, rule, width)


def _pre_backward_limits(x: Any, grad_h_in: Any, grad_x_post: Any, **rest: Any) -> None:
    """The streams are float16 or bfloat16, with three or four axes. They are not empty. The
    coefficients and parameters are float32.
    """
    _stream_limits(x, rest)
    card.not_empty(x)
    card.dtypes(card.dtype_name(x), grad_h_in=grad_h_in, grad_x_post=grad_x_post)


def _stream_count_warnings(x: Any, **_: Any) -> Iterator[str]:
    if x.shape[-2] not in (4, 6, 8):
        yield f"on a card mHC's backward passes need an n of 4, 6 or 8, but got {x.shape[-2]}"


def _pre_backward_warnings(x: Any, alpha: Any, out_flag: int = 1, **_: Any) -> Iterator[str]:
    yield from _stream_count_warnings(x)
    missing = "a card has no backward pass through npu_mhc_pre with"
    if not out_flag:
        yield f"{missing} out_flag=0; pass 1"
    if alpha.shape == (2,):
        yield f"{missing} a two-element alpha"
    if x.shape[-1] % 64 != 0:
        yield f"{missing} a D that is no multiple of 64, but got {x.shape[-1]}"


def _post_padding(x: Any, **_: Any) -> Padding:
    return by_token(
        x.shape[:-2],
        arguments=["x", "h_res", "h_out", "h_post", "grad_y"],
        results=["y", "dx", "dh_res", "dh_out", "dh_post"],
    )


# A token of zeros would have an infinite `inv_rms` where `norm_eps` is 0.
_NONZERO_TOKENS = {"x": 1}


def _pre_padding(x: Any, alpha: Any, **_: Any) -> Padding:
    results = ["h_in", "h_post", "inv_rms", "h_mix", "h_pre"]
    if alpha.shape == (3,):  # Otherwise `h_res` is a single zero.
        results.append("h_res")
    return by_token(x.shape[:-2], arguments=["x"], results=results, fills=_NONZERO_TOKENS)


def _pre_backward_padding(x: Any, **_: Any) -> Padding:
    grads = ["grad_h_in", "grad_h_post", "grad_h_res", "grad_x_post"]
    arguments = ["x", *grads, "inv_rms", "h_mix", "h_pre", "h_post"]
    return by_token(x.shape[:-2], arguments=arguments, results=["dx"], fills=_NONZERO_TOKENS)


OPERATORS = [
    card.Operator(
        ascend.npu_mhc_post,
        "Tensor y",
        limits=_post_limits,
        padding=_post_padding,
        backward_warnings=_stream_count_warnings,
    ),
    card.Operator(
        ascend.npu_mhc_post_backward,
        "Tensor dx, Tensor dh_res, Tensor dh_out, Tensor dh_post",
        limits=_post_backward_limits,
        padding=_post_padding,
        warnings=_stream_count_warnings,
    ),
    card.Operator(
        ascend.npu_mhc_pre,
        "Tensor h_in, Tensor h_post, Tensor h_res, Tensor? inv_rms, Tensor? h_mix, Tensor? h_pre",
        differentiable=3,
        limits=_pre_limits,
        padding=_pre_padding,
        backward_warnings=_pre_backward_warnings,
    ),
    card.Operator(
        ascend.npu_mhc_pre_backward,
        "Tensor dx, Tensor dphi, Tensor dalpha, Tensor dbias, Tensor dgamma",
        limits=_pre_backward_limits,
        padding=_pre_backward_padding,
        warnings=_pre_backward_warnings,
    ),
]
