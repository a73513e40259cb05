"""`mhc_pre` and `mhc_post` as Ascend has them, with their backward passes as operators."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import optional_flag
from npujax._ascend.common.description import (
    Autograd,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.mhc import api, gradients
from npujax._ops.mhc.formula import Gates, PreResults, PreSaved


@ascend_operator
def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> jax.Array:
    """Mixes the streams, and adds the sublayer's result.

    In JAX: `npujax.mhc_post`. The other arguments are those of `npujax.mhc_post`.

    Returns:
        The new streams.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, h_out, h_post = jnp.array([[1.0], [2.0]]), jnp.array([10.0]), jnp.array([1.0, 0.0])
        >>> print(npu_mhc_post(x, None, h_out, h_post).ravel())
        [11.  2.]
    """
    return api.mhc_post(*read(x, h_res, h_out, h_post))


@ascend_operator
def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The gradients of `npu_mhc_post`.

    In JAX: `jax.vjp` of `npujax.mhc_post`. The other arguments are those of `npujax.mhc_post`.

    Args:
        grad_y: That of its result.

    Returns:
        `(dx, dh_res, dh_out, dh_post)`. With `h_res=None`, `dh_res` is the gradient at the
        identity, in float32.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, h_out, h_post = jnp.array([[1.0], [2.0]]), jnp.array([10.0]), jnp.array([1.0, 0.0])
        >>> print(npu_mhc_post_backward(jnp.ones((2, 1)), x, None, h_out, h_post)[3])
        [10. 10.]
    """
    grad_y, x, h_res, h_out, h_post = read(grad_y, x, h_res, h_out, h_post)
    api.check_post_types(x, h_res, h_out, h_post)
    api.check_post_shapes(x, h_res, h_out, h_post)
    checks.alike(x=x, grad_y=grad_y)
    checks.same_dtype("grad_y", grad_y, "x", x)
    return _post_backward(grad_y, x, h_res, h_out, h_post)


@jax.jit
def _post_backward(
    grad: jax.Array, x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    # `dh_res` does not depend on `h_res`, so any matrices can stand for the identity.
    matrices = h_res
    if h_res is None:
        matrices = jnp.zeros_like(h_post[..., None] * h_post[..., None, :], jnp.float32)
    _, pull = jax.vjp(api.mhc_post, x, matrices, h_out, h_post)
    dx, dh_res, dh_out, dh_post = pull(grad)
    return grad if h_res is None else dx, dh_res, dh_out, dh_post


@ascend_operator
def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
    out_flag: int = 0,
    inner_precise: int = 0,
) -> tuple[Any, ...]:
    """A hyper-connection's coefficients, and what its backward pass needs.

    In JAX: `npujax.mhc_pre`. The other arguments are those of `npujax.mhc_pre`.

    Args:
        out_flag: 1 gives the last three results, which are otherwise None.
        inner_precise: With 1, `x * gamma` and `phi` are each rounded to 10 mantissa bits, ties away
            from zero, before their product. That forward pass has no kernel.

    Returns:
        `(h_in, h_post, h_res, inv_rms, h_mix, h_pre)`. `inv_rms` has the leading axes only. With a
        two-element `alpha`, `h_res` is one float32 zero.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, phi, alpha = jnp.array([[2.0], [4.0]]), jnp.zeros((8, 2)), jnp.ones(3)
        >>> print(npu_mhc_pre(x, phi, alpha, jnp.zeros(8), hc_eps=0, out_flag=1)[5])
        [0.5 0.5]
    """
    returns_all = optional_flag("out_flag", out_flag)
    in_hf32 = optional_flag("inner_precise", inner_precise)
    x, phi, alpha, bias, gamma = read(x, phi, alpha, bias, gamma)
    epsilons = api.check_pre_types(x, phi, alpha, bias, gamma, norm_eps, hc_eps)
    results = _pre_in_full(x, phi, alpha, bias, gamma, epsilons, in_hf32=in_hf32)
    if results.h_res is None:
        results = results._replace(h_res=jnp.zeros_like(results.inv_rms, jnp.float32, (1,)))
    if returns_all:
        return tuple(results)
    return results.h_in, results.h_post, results.h_res, None, None, None


_pre_in_full = jax.jit(api.pre_in_full, static_argnames="in_hf32")


@ascend_operator
def npu_mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor | None,
    inv_rms: Tensor,
    h_mix: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None = None,
    hc_eps: Number = 1e-6,
    grad_x_post: Tensor | None = None,
) -> tuple[jax.Array, ...]:
    """The gradients of `npu_mhc_pre`, from what it gave with `out_flag=1`.

    In JAX: `jax.vjp` of `npujax.mhc_pre`. The other arguments are those of `npujax.mhc_pre`.

    Args:
        grad_h_in: The gradient of `h_in`, in `x`'s dtype.
        grad_h_post: That of `h_post`.
        grad_h_res: That of `h_res`. It is ignored with a two-element `alpha`.
        inv_rms: The forward result.
        h_mix: The forward result.
        h_pre: The forward result.
        h_post: The forward result.
        grad_x_post: Added to `dx` before it is rounded.

    Returns:
        `(dx, dphi, dalpha, dbias, dgamma)`. Without `gamma`, `dgamma` is zeros `[n, D]`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, phi, alpha = jnp.array([[2.0], [4.0]]), jnp.zeros((8, 2)), jnp.ones(3)
        >>> h_in, h_post, h_res, *saved = npu_mhc_pre(x, phi, alpha, jnp.zeros(8), out_flag=1)
        >>> grads = map(jnp.ones_like, (h_in, h_post, h_res))
        >>> print(npu_mhc_pre_backward(x, phi, alpha, *grads, *saved, h_post)[0].round(3).ravel())
        [0.5 0.5]
    """
    given_grads = grad_h_in, grad_h_post, grad_h_res, grad_x_post
    given_results = inv_rms, h_mix, h_pre, h_post
    x, phi, alpha, gamma, *rest = read(x, phi, alpha, gamma, *given_grads, *given_results)
    dh_in, dh_post, dh_res, dx_added, inv_rms, h_mix, h_pre, h_post = rest
    checks.floats(x=x, phi=phi, alpha=alpha)
    if gamma is not None:
        checks.floats(gamma=gamma)
    api.check_pre_shapes(x, phi, alpha, gamma, allowed_groups=(3, 2))
    *token_shape, n, width = x.shape

    def check_per_token(name: str, array: Tensor, *sizes: int) -> None:
        checks.floats(**{name: array})
        checks.shape(name, array, (*token_shape, *sizes), "", x=x)

    check_per_token("grad_h_in", dh_in, width)
    check_per_token("grad_h_post", dh_post, n)
    check_per_token("inv_rms", inv_rms)
    check_per_token("h_mix", h_mix, len(phi))
    check_per_token("h_pre", h_pre, n)
    check_per_token("h_post", h_post, n)
    if len(alpha) == 3:
        check_per_token("grad_h_res", dh_res, n, n)
    else:
        dh_res = None
    if dx_added is not None:
        check_per_token("grad_x_post", dx_added, n, width)
    checks.same_dtype("grad_h_in", dh_in, "x", x)

    dtype = checks.compute_dtype(x, phi, alpha, gamma, h_mix)
    epsilon = checks.narrow(checks.number("hc_eps", hc_eps), dtype)
    saved = PreSaved(h_post, inv_rms, h_mix, h_pre)
    return _pre_backward(x, phi, alpha, gamma, epsilon, saved, dh_in, dh_post, dh_res, dx_added)


@jax.jit
def _pre_backward(
    x: jax.Array,
    phi: jax.Array,
    alpha: jax.Array,
    gamma: jax.Array | None,
    hc_eps: jax.Array,
    saved: PreSaved,
    dh_in: jax.Array,
    dh_post: jax.Array,
    dh_res: jax.Array | None,
    dx_added: jax.Array | None,
) -> tuple[jax.Array, ...]:
    dtype = hc_eps.dtype
    saved, dh_post, dh_res = jax.tree.map(lambda a: a.astype(dtype), (saved, dh_post, dh_res))
    grads = PreResults(
        dh_in,
        dh_post,
        dh_res,
        inv_rms=jnp.zeros_like(saved.inv_rms),
        h_mix=jnp.zeros_like(saved.h_mix),
        h_pre=jnp.zeros_like(saved.h_pre),
    )
    (weight, scale), unfold = jax.vjp(partial(api.fold, x, dtype=dtype), phi, alpha, gamma)
    # The backward pass reads neither `bias` nor `norm_eps`. Their gradients only take their types.
    gates = Gates(weight, scale, jnp.zeros_like(scale), jnp.zeros_like(hc_eps), hc_eps)
    dx, dgates = gradients.pre_backward(x, gates, saved, grads, dx_added)
    dphi, dalpha, dgamma = unfold((dgates.weight, dgates.scale))
    if gamma is None:
        dgamma = jnp.zeros(x.shape[-2:], dtype)
    return dx, dphi, dalpha, dgates.bias, dgamma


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


def _stream_count_warnings(x: Any) -> Iterator[str]:
    if x.shape[-2] not in (4, 6, 8):
        yield f"on a card mHC's backward passes need an n of 4, 6 or 8, but got {x.shape[-2]}"


def _pre_backward_warnings(x: Any, alpha: Any, out_flag: int | None) -> Iterator[str]:
    yield from _stream_count_warnings(x)
    missing = "a card has no backward pass through npu_mhc_pre with"
    if out_flag == 0:
        yield f"{missing} out_flag=0; pass 1"
    if alpha.shape == (2,):
        yield f"{missing} a two-element alpha"
    if x.shape[-1] % 64 != 0:
        yield f"{missing} a D that is no multiple of 64, but got {x.shape[-1]}"


def _post_padding(x: Any) -> Padding:
    return by_token(
        x.shape[:-2],
        arguments=["x", "h_res", "h_out", "h_post", "grad_y"],
        results=["y", "dx", "dh_res", "dh_out", "dh_post"],
    )


# A token of zeros would have an infinite `inv_rms` where `norm_eps` is 0.
_NONZERO_TOKENS = {"x": 1}


def _pre_padding(x: Any, alpha: Any) -> Padding:
    results = ["h_in", "h_post", "inv_rms", "h_mix", "h_pre"]
    if alpha.shape == (3,):  # Otherwise `h_res` is a single zero.
        results.append("h_res")
    return by_token(x.shape[:-2], arguments=["x"], results=results, fills=_NONZERO_TOKENS)


def _pre_backward_padding(x: Any) -> Padding:
    grads = ["grad_h_in", "grad_h_post", "grad_h_res", "grad_x_post"]
    arguments = ["x", *grads, "inv_rms", "h_mix", "h_pre", "h_post"]
    return by_token(x.shape[:-2], arguments=arguments, results=["dx"], fills=_NONZERO_TOKENS)


_SAVED = "inv_rms", "h_mix", "h_pre"
OPERATORS = [
    Operator(
        npu_mhc_post,
        Schema(["y"]),
        CardRules(_post_limits, backward_warnings=_stream_count_warnings),
        Execution(_post_padding),
    ),
    Operator(
        npu_mhc_post_backward,
        Schema(["dx", "dh_res", "dh_out", "dh_post"]),
        CardRules(_post_backward_limits, warnings=_stream_count_warnings),
        Execution(_post_padding),
    ),
    Operator(
        npu_mhc_pre,
        Schema(["h_in", "h_post", "h_res", *_SAVED], result_types=dict.fromkeys(_SAVED, "Tensor?")),
        CardRules(_pre_limits, backward_warnings=_pre_backward_warnings),
        Execution(_pre_padding),
        Autograd(differentiable=3),
    ),
    Operator(
        npu_mhc_pre_backward,
        Schema(["dx", "dphi", "dalpha", "dbias", "dgamma"]),
        CardRules(_pre_backward_limits, warnings=adapted(_pre_backward_warnings, out_flag=None)),
        Execution(_pre_backward_padding),
    ),
]
