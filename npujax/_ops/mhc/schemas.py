"""`mhc_pre` and `mhc_post` for the stand-in: their schemas, padding and the card's limits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from npujax._core import card
from npujax._core.padding import Padding, by_token


def _stream_limits(x: Any, arguments: dict[str, Any]) -> None:
    """Every tensor among `arguments` is a coefficient."""
    card.ranks(3, 4, x=x)
    card.dtypes("float16", "bfloat16", x=x)
    card.dtypes("float32", **{name: a for name, a in arguments.items() if hasattr(a, "dtype")})


def _post_limits(x: Any, h_res: Any, h_out: Any, h_post: Any) -> None:
    _stream_limits(x, {"h_res": h_res, "h_post": h_post})
    card.dtypes(card.dtype_name(x), h_out=h_out)
    *token_shape, n, width = x.shape
    card.shape("h_res", h_res, *token_shape, n, n)
    card.shape("h_out", h_out, *token_shape, width)
    card.shape("h_post", h_post, *token_shape, n)


def _post_backward_limits(grad_y: Any, x: Any, **rest: Any) -> None:
    _post_limits(x, **rest)
    card.not_empty(x)
    card.dtypes(card.dtype_name(x), grad_y=grad_y)
    rule = "grad_y shape must be the same as x shape"
    card.require(grad_y.shape == x.shape, rule, tuple(grad_y.shape))


def _pre_limits(x: Any, **rest: Any) -> None:
    _stream_limits(x, rest)
    card.not_empty(x)
    n, width = x.shape[-2:]
    card.stream_count(n)
    rule = "D must be a multiple of 16, at most 16384"
    card.require(width % 16 == 0 and width <= 16384, rule, width)


def _pre_backward_limits(x: Any, grad_h_in: Any, grad_x_post: Any, **rest: Any) -> None:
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


def _padding(results: list[bool], /, x: Any, **_: Any) -> Padding:
    of_post = "x h_res h_out h_post grad_y"
    of_pre = "grad_h_in grad_h_post grad_h_res inv_rms h_mix h_pre grad_x_post"
    # A token of zeros would have an infinite `inv_rms` where `norm_eps` is 0.
    return by_token(x.shape[:-2], f"{of_post} {of_pre}", results, x=1)


def _pre_padding(x: Any, alpha: Any, **_: Any) -> Padding:
    has_h_res = alpha.shape == (3,)
    return _padding([True, True, has_h_res, True, True, True], x)


OPERATORS = [
    card.Operator(
        "npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor",
        _post_limits,
        padding=partial(_padding, [True]),
        backward_warnings=_stream_count_warnings,
    ),
    card.Operator(
        "npu_mhc_post_backward(Tensor grad_y, Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        _post_backward_limits,
        padding=partial(_padding, [True] * 4),
        warnings=_stream_count_warnings,
    ),
    card.Operator(
        "npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None,"
        " float norm_eps=1e-6, float hc_eps=1e-6, int out_flag=0, int inner_precise=0)"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
        _pre_limits,
        differentiable=3,
        padding=_pre_padding,
        backward_warnings=_pre_backward_warnings,
    ),
    card.Operator(
        "npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in,"
        " Tensor grad_h_post, Tensor? grad_h_res, Tensor inv_rms, Tensor h_mix, Tensor h_pre,"
        " Tensor h_post, Tensor? gamma=None, float hc_eps=1e-6, Tensor? grad_x_post=None)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        _pre_backward_limits,
        padding=partial(_padding, [True]),
        warnings=_pre_backward_warnings,
    ),
]
