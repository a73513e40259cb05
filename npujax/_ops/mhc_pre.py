"""`mhc_pre` and `mhc_head`: each token's mixing coefficients, and a sublayer's input."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Array, Number
from npujax._ops._gradients import gradient_of
from npujax._ops._products import product
from npujax._ops._projection import project, weight_gradient
from npujax._ops._sharding import aligned, spec_of, with_spec
from npujax._ops._streams import inner_products, mix


def mhc_pre(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    *,
    gamma: Array | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The first third of a hyper-connection: `(h_in, h_post, h_res)`.

        p, q, r = split((x * gamma) @ phi.T / sqrt(mean(x * x) + norm_eps))
        h_in    = sum_i (sigmoid(alpha[0] * p + bias_p) + hc_eps)[i] * x[i]
        h_post  = 2 * sigmoid(alpha[1] * q + bias_q)
        h_res   = alpha[2] * r + bias_r

    `x` is `[..., n, D]`, flattened in the first line. `phi` is `[2n + n*n, n*D]`, `alpha` is `[3]`,
    `bias` is `[2n + n*n]` and `gamma` is `[n, D]`. `h_in` is `[..., D]` in `x`'s dtype. `h_post`
    `[..., n]` and the logits `h_res` `[..., n, n]` are at least float32. With `alpha` `[2]` and
    `2n` rows in `phi` and `bias`, `h_res` is `None`.

    >>> x = jnp.array([[2.0], [4.0]])
    >>> h_in, h_post, h_res = mhc_pre(x, jnp.zeros((8, 2)), jnp.ones(3), jnp.zeros(8), hc_eps=0)
    >>> print(h_in, h_post, h_res.shape)
    [3.] [1. 1.] (2, 2)
    """
    return _core(*_checked(x, phi, alpha, bias, gamma, norm_eps, hc_eps), 3)


def mhc_head(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    *,
    gamma: Array | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
) -> jax.Array:
    """Collapses the streams after the last layer: `mhc_pre`'s `h_in` alone.

    `phi` is `[n, n*D]`, `alpha` is `[1]` and `bias` is `[n]`.

    >>> print(mhc_head(jnp.array([[2.0], [4.0]]), jnp.eye(2), jnp.zeros(1), jnp.zeros(2), hc_eps=0))
    [3.]
    """
    return _core(*_checked(x, phi, alpha, bias, gamma, norm_eps, hc_eps), 1)[0]


class Results(NamedTuple):
    """In Ascend's order. The gradients of the results have this form too."""

    h_in: jax.Array
    h_post: Any  # None with one `alpha`.
    h_res: Any  # None with fewer than three.
    inv_rms: jax.Array
    h_mix: jax.Array
    h_pre: jax.Array


def mhc_pre_in_full(*arguments: Any) -> Results:
    """Takes `mhc_pre`'s seven arguments in order."""
    return Results(*_core(*_checked(*arguments), 6))


def mhc_pre_backward(*arguments: Any) -> tuple[jax.Array, ...]:
    """Takes `compat.npu_mhc_pre_backward`'s arguments in order, but with `hc_eps` last."""
    x, phi, alpha, dh_in, dh_post, dh_res, inv_rms, h_mix, h_pre, h_post = arguments[:10]
    gamma, dx_added, hc_eps = arguments[10:]
    _check_inputs((3, 2), x, phi, alpha, gamma)
    *lead, n, width = x.shape
    expected = {
        "grad_h_in": (dh_in, width),
        "grad_h_post": (dh_post, n),
        "inv_rms": (inv_rms,),
        "h_mix": (h_mix, len(phi)),
        "h_pre": (h_pre, n),
        "h_post": (h_post, n),
        **({"grad_h_res": (dh_res, n, n)} if len(alpha) == 3 else {}),
        **({} if dx_added is None else {"grad_x_post": (dx_added, n, width)}),
    }
    for name, (array, *axes) in expected.items():
        _checks.floats(**{name: array})
        _checks.shape(name, array, (*lead, *axes), "", x=x)
    _checks.same_dtype("grad_h_in", dh_in, "x", x)
    wide = _checks.wide_dtype(x, phi, alpha, gamma, h_mix)
    inputs = x, phi, alpha, gamma, _checks.narrow(_checks.number("hc_eps", hc_eps), wide)
    grads = dh_in, dh_post, dh_res if len(alpha) == 3 else None
    return _core_backward(inputs, (h_post, inv_rms, h_mix, h_pre), grads, dx_added)


def _check_inputs(
    forms: tuple[int, ...], x: Array, phi: Array, alpha: Array, gamma: Array | None
) -> None:
    """`forms` lists the lengths that `alpha` may have."""
    _checks.floats(x=x, phi=phi, alpha=alpha)
    _checks.rank("x", x, "...", "n", "D")
    n, width = x.shape[-2:]
    if alpha.ndim != 1 or alpha.shape[0] not in forms:
        allowed = " or ".join(f"({length},)" for length in forms)
        raise ValueError(f"alpha must have shape {allowed}, got {alpha.shape}")
    form = ("[n, n*D]", "[2n, n*D]", "[2n + n*n, n*D]")[alpha.shape[0] - 1]
    _checks.shape("phi", phi, (sum(_group_sizes(n, alpha)), n * width), form, x=x, alpha=alpha)
    if gamma is not None:
        _checks.floats(gamma=gamma)
        _checks.shape("gamma", gamma, (n, width), "[n, D]", x=x)


def _checked(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    gamma: Array | None,
    norm_eps: Number,
    hc_eps: Number,
) -> tuple[Any, ...]:
    """The core's arguments. It checks their shapes itself, once for each set of them."""
    _checks.floats(x=x, phi=phi, alpha=alpha, bias=bias)
    if gamma is not None:
        _checks.floats(gamma=gamma)
    epsilons = _checks.number("norm_eps", norm_eps), _checks.number("hc_eps", hc_eps)
    wide = _checks.wide_dtype(x, phi, alpha, bias, gamma)
    return x, phi, alpha, bias, gamma, _checks.pack(epsilons, wide)


def _group_sizes(n: int, alpha: Array) -> tuple[int, ...]:
    return (n, n, n * n)[: alpha.shape[0]]


def _fold(x: jax.Array, wide: np.dtype, phi: Any, alpha: Any, gamma: Any) -> tuple[Any, Any]:
    """`phi * gamma` as `[k, n, D]`, which spares a pass over the streams, and `alpha` as `[k]`."""
    weight = with_spec(phi, ()).astype(wide).reshape(len(phi), *x.shape[-2:])
    weight = with_spec(weight, (None, *spec_of(x)[-2:]), x)
    sizes = _group_sizes(x.shape[-2], alpha)
    scale = jnp.concatenate([*map(jnp.broadcast_to, jnp.unstack(alpha.astype(wide)), zip(sizes))])
    return weight if gamma is None else weight * aligned(gamma.astype(wide), weight), scale


def _first_results(*arguments: Any) -> tuple[Any, ...]:
    x, phi, alpha, bias, gamma, epsilons, count = arguments
    _check_inputs((1,) if count == 1 else (3, 2), x, phi, alpha, gamma)
    _checks.shape("bias", bias, phi.shape[:1], "one for each row of phi")
    weight, scale = _fold(x, epsilons.dtype, phi, alpha, gamma)
    return _pre(len(alpha), x, weight, scale, bias, *jnp.unstack(epsilons))[:count]


def _forward(groups: int, *inputs: jax.Array) -> Results:
    x, weight, scale, bias, norm_eps, hc_eps = inputs
    n = x.shape[-2]
    h_mix, squares = project(x, weight)
    inv_rms = lax.rsqrt(squares / _token_size(x) + norm_eps)
    z = aligned(scale, h_mix) * (h_mix * inv_rms[..., None]) + aligned(
        bias.astype(h_mix.dtype), h_mix
    )
    h_pre = jax.nn.sigmoid(z[..., :n]) + hc_eps
    h_post = 2 * jax.nn.sigmoid(z[..., n : 2 * n]) if groups > 1 else None
    h_res = z[..., 2 * n :].reshape(*x.shape[:-1], n) if groups > 2 else None
    h_in = mix(h_pre[..., None], x)[..., 0, :].astype(x.dtype)
    return Results(h_in, h_post, h_res, inv_rms, h_mix, h_pre)


def _backward(groups: int, saved: Any, grad: Results, dx_added: Any = None) -> tuple[Any, ...]:
    """By hand, so that the three parts of `dx` are rounded once and no wide `x` is kept."""
    (x, weight, scale, bias, norm_eps, hc_eps), (_, h_post, _, inv_rms, h_mix, h_pre) = saved
    wide, n, dh_in = weight.dtype, x.shape[-2], grad.h_in[..., None, :]
    dh_pre = inner_products(wide, x, dh_in)[0][..., 0, :] + grad.h_pre
    sigmoid = h_pre - hc_eps
    parts = [dh_pre * sigmoid * (1 - sigmoid)]
    if groups > 1:
        parts.append(grad.h_post * h_post * (1 - h_post / 2))
    if groups > 2:
        parts.append(grad.h_res.reshape(*x.shape[:-2], n * n))
    dz = jnp.concatenate(parts, axis=-1)

    dnormed = dz * aligned(scale, dz)
    dmix = dnormed * inv_rms[..., None] + grad.h_mix
    # In this order an all-zero token gives 0, however small `norm_eps` is.
    dmean = ((dnormed * h_mix).sum(-1) + grad.inv_rms) * inv_rms * inv_rms * inv_rms / -2
    dx = product(dmix, weight, ((dmix.ndim - 1,), (0,)), spec=spec_of(x))
    dx += h_pre[..., None] * dh_in.astype(wide)
    dx += (2 * dmean / _token_size(x))[..., None, None] * x.astype(wide)
    return (
        gradient_of(x, dx if dx_added is None else dx + dx_added.astype(wide)),
        gradient_of(weight, weight_gradient(x, dmix)),
        gradient_of(scale, dz * (h_mix * inv_rms[..., None])),
        gradient_of(bias, dz),
        gradient_of(norm_eps, dmean),
        gradient_of(hc_eps, dh_pre),
    )


def _forward_and_save(groups: int, *inputs: jax.Array) -> tuple[Results, Any]:
    results = _forward(groups, *inputs)
    return results, (inputs, (None, results.h_post, None, *results[3:]))


_pre = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_pre.defvjp(_forward_and_save, _backward)
_core = jax.jit(_first_results, static_argnums=6)


@jax.jit
def _core_backward(inputs: Any, results: Any, grads: Any, dx_added: Any) -> tuple[jax.Array, ...]:
    x, phi, alpha, gamma, hc_eps = inputs
    wide = hc_eps.dtype
    (h_post, *rest), dcoefficients = jax.tree.map(lambda a: a.astype(wide), (results, grads[1:]))
    (weight, scale), unfold = jax.vjp(lambda *a: _fold(x, wide, *a), phi, alpha, gamma)
    # Of `bias` and `norm_eps` only the types matter, and `scale` and `hc_eps` have them.
    saved = (x, weight, scale, scale, hc_eps, hc_eps), (None, h_post, None, *rest)
    grad = Results(grads[0], *dcoefficients, *map(jnp.zeros_like, rest))
    dx, dweight, dscale, dbias, _, _ = _backward(len(alpha), saved, grad, dx_added)
    dphi, dalpha, dgamma = unfold((dweight, dscale))
    return dx, dphi, dalpha, dbias, jnp.zeros(x.shape[-2:], wide) if gamma is None else dgamma


def _token_size(x: jax.Array) -> Any:
    """The mean square of an empty token is 0."""
    return 1 if 0 in x.shape[-2:] else x.shape[-2] * x.shape[-1]
