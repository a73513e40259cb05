"""The passes of `mhc_pre`, `mhc_head` and `mhc_post` in plain JAX.

The streams `x` are `[..., n, D]`. Every coefficient already has the dtype to compute in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core.products import Axes, product
from npujax._core.sharding import broadcast_param_like, explicit_out_sharding, spec_of


def mix(weights: jax.Array, streams: jax.Array) -> jax.Array:
    """`[..., i, j]` and `[..., i, D]` to `[..., j, D]`, in the dtype of `weights`."""
    streams = streams.astype(weights.dtype)
    return jnp.einsum("...ij,...id->...jd", weights, streams, precision="highest")


def inner_products(dtype: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """For `[..., j, D]` streams and each other `[..., i, D]`, the `[..., i, j]` sums over D."""
    sharding = explicit_out_sharding(spec_of(streams)[:-2], streams)
    return [
        jnp.einsum(
            "...id,...jd->...ij",
            other.astype(dtype),
            streams.astype(dtype),
            precision="highest",
            out_sharding=sharding,
        )
        for other in others
    ]


def contract(x: jax.Array, other: jax.Array, summed: Axes, spec: tuple) -> jax.Array:
    """The product of the streams and a coefficient, in the latter's dtype."""
    return product(x.astype(other.dtype), other, summed, spec=spec)


class Products(NamedTuple):
    """The three sums over the streams, of which an accelerator has other forms."""

    mix: Callable[..., jax.Array]
    inner_products: Callable[..., list[jax.Array]]
    contract: Callable[..., jax.Array]


PLAIN = Products(mix, inner_products, contract)


def post_forward(
    x: jax.Array,
    h_res: jax.Array | None,
    h_out: jax.Array,
    h_post: jax.Array,
    *,
    products: Products = PLAIN,
) -> jax.Array:
    dtype = h_post.dtype
    kept = x.astype(dtype) if h_res is None else products.mix(h_res, x)
    added = h_post[..., None] * h_out.astype(dtype)[..., None, :]
    return (kept + added).astype(x.dtype)


def post_backward(
    grad: jax.Array,
    x: jax.Array,
    h_res: jax.Array | None,
    h_out: jax.Array,
    h_post: jax.Array,
    *,
    products: Products = PLAIN,
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]:
    """`(dx, dh_res, dh_out, dh_post)`."""
    dx = grad if h_res is None else products.mix(h_res.mT, grad).astype(x.dtype)
    dh_out = products.mix(h_post[..., None], grad)[..., 0, :].astype(x.dtype)
    dh_res, dh_post = products.inner_products(h_post.dtype, grad, x, h_out[..., None, :])
    return dx, None if h_res is None else dh_res, dh_out, dh_post[..., 0, :]


class Gates(NamedTuple):
    """`mhc_pre`'s parameters, or their gradients. `k` is the number of `phi`'s rows."""

    weight: jax.Array  # [k, n, D]: phi * gamma
    scale: jax.Array  # [k]: each row's alpha
    bias: jax.Array  # [k]
    norm_eps: jax.Array
    hc_eps: jax.Array


class PreResults(NamedTuple):
    """In Ascend's order. The gradients of the results have this form too."""

    h_in: jax.Array
    h_post: Any  # None with one group of rows.
    h_res: Any  # None with fewer than three.
    inv_rms: jax.Array
    h_mix: jax.Array
    h_pre: jax.Array


class PreSaved(NamedTuple):
    """The results that the backward pass reads."""

    h_post: Any
    inv_rms: jax.Array
    h_mix: jax.Array
    h_pre: jax.Array


def pre_forward(
    x: jax.Array, gates: Gates, *, groups: int, products: Products = PLAIN
) -> PreResults:
    h_mix = project(x, gates.weight, products)
    return pre_from_mix(x, gates, h_mix, groups=groups, products=products)


def project(x: jax.Array, weight: jax.Array, products: Products = PLAIN) -> jax.Array:
    """`h_mix`, the `[..., k]` products of the streams with a `[k, n, D]` weight."""
    stream_axes, columns = (x.ndim - 2, x.ndim - 1), jnp.moveaxis(weight, 0, -1)
    return products.contract(x, columns, (stream_axes, (0, 1)), spec_of(x)[:-2])


def with_ten_mantissa_bits(value: jax.Array) -> jax.Array:
    """Ascend's HF32. Ties go away from zero, where `lax.reduce_precision` would take the even."""
    info = jnp.finfo(value.dtype)
    bits, dropped = lax.bitcast_convert_type(value, f"uint{info.bits}"), info.nmant - 10
    rounded = (bits + (1 << (dropped - 1))) >> dropped << dropped
    return jnp.where(jnp.isnan(value), value, lax.bitcast_convert_type(rounded, value.dtype))


def pre_from_mix(
    x: jax.Array, gates: Gates, h_mix: jax.Array, *, groups: int, products: Products = PLAIN
) -> PreResults:
    squares = jnp.square(x.astype(gates.weight.dtype)).sum((-2, -1))
    inv_rms = lax.rsqrt(squares / _token_size(x) + gates.norm_eps)
    h_pre, h_post, h_res = coefficients(gates, h_mix, inv_rms, groups)
    h_in = products.mix(h_pre[..., None], x)[..., 0, :].astype(x.dtype)
    return PreResults(h_in, h_post, h_res, inv_rms, h_mix, h_pre)


def coefficients(gates: Gates, h_mix: jax.Array, inv_rms: jax.Array, groups: int) -> tuple:
    """`(h_pre, h_post, h_res)`."""
    n = gates.weight.shape[1]
    scale, bias = broadcast_param_like(gates.scale, h_mix), broadcast_param_like(gates.bias, h_mix)
    z = scale * (h_mix * inv_rms[..., None]) + bias
    h_pre = jax.nn.sigmoid(z[..., :n]) + gates.hc_eps
    h_post = 2 * jax.nn.sigmoid(z[..., n : 2 * n]) if groups > 1 else None
    h_res = z[..., 2 * n :].reshape(*inv_rms.shape, n, n) if groups > 2 else None
    return h_pre, h_post, h_res


def pre_backward(
    x: jax.Array,
    gates: Gates,
    saved: PreSaved,
    grads: PreResults,
    dx_added: jax.Array | None,
    *,
    products: Products = PLAIN,
) -> tuple[jax.Array, Gates]:
    """`dx`, rounded once with `dx_added` in it, and the gradients of `gates`."""
    dtype, dh_in = gates.weight.dtype, grads.h_in[..., None, :]
    (dh_pre,) = products.inner_products(dtype, x, dh_in)
    terms = token_terms(x, gates, saved, grads, dh_pre[..., 0, :])

    # `x` enters through the projection, through `h_in` and through its own mean square.
    dx = product(terms.dh_mix, gates.weight, ((x.ndim - 2,), (0,)), spec=spec_of(x))
    dx += saved.h_pre[..., None] * dh_in.astype(dtype)
    dx += terms.x_factor[..., None, None] * x.astype(dtype)
    if dx_added is not None:
        dx += dx_added.astype(dtype)
    return dx.astype(x.dtype), gate_gradients(x, gates, terms, products)


def gate_gradients(x: jax.Array, gates: Gates, terms: "TokenTerms", products: Products) -> Gates:
    token_axes = tuple(range(x.ndim - 2))
    dcolumns = products.contract(x, terms.dh_mix, (token_axes, token_axes), spec_of(x)[-2:])
    return terms.gate_gradients(gates, jnp.moveaxis(dcolumns, -1, 0), _sum_like)


def _sum_like(terms: jax.Array, param: jax.Array) -> jax.Array:
    return terms.sum(tuple(range(terms.ndim - param.ndim)))


class TokenTerms(NamedTuple):
    """The part of `pre_backward` that is a few numbers for each token. The kernel shares it."""

    dh_mix: jax.Array
    x_factor: jax.Array  # The multiple of `x` in `dx`.
    dscale: jax.Array
    dbias: jax.Array
    dnorm_eps: jax.Array
    dhc_eps: jax.Array

    def gate_gradients(
        self, gates: Gates, dweight: jax.Array, sum_like: Callable[..., jax.Array]
    ) -> Gates:
        """`sum_like(terms, param)` sums over the leading axes that `param` lacks."""
        return Gates(
            weight=dweight,
            scale=sum_like(self.dscale, gates.scale),
            bias=sum_like(self.dbias, gates.bias),
            norm_eps=sum_like(self.dnorm_eps, gates.norm_eps),
            hc_eps=sum_like(self.dhc_eps, gates.hc_eps),
        )


def token_terms(
    x: jax.Array, gates: Gates, saved: PreSaved, grads: PreResults, dh_pre: jax.Array
) -> TokenTerms:
    """`dh_pre` is what reaches `h_pre` through `h_in`."""
    n, inv_rms = x.shape[-2], saved.inv_rms
    dh_pre += grads.h_pre
    # The derivative of a sigmoid `s` is `s * (1 - s)`, and `h_post` is `2 * s`.
    sigmoid = saved.h_pre - gates.hc_eps
    dz_groups = [dh_pre * sigmoid * (1 - sigmoid)]
    if grads.h_post is not None:
        dz_groups.append(grads.h_post * saved.h_post * (1 - saved.h_post / 2))
    if grads.h_res is not None:
        dz_groups.append(grads.h_res.reshape(*x.shape[:-2], n * n))
    dz = jnp.concatenate(dz_groups, axis=-1)

    dnormed = dz * broadcast_param_like(gates.scale, dz)
    dinv_rms = (dnormed * saved.h_mix).sum(-1) + grads.inv_rms
    # inv_rms = (mean_square + norm_eps) ** -0.5 has the derivative -inv_rms ** 3 / 2. Multiplied in
    # this order, an all-zero token gives 0 however small `norm_eps` is.
    dmean_square = dinv_rms * inv_rms * inv_rms * inv_rms / -2
    return TokenTerms(
        dh_mix=dnormed * inv_rms[..., None] + grads.h_mix,
        x_factor=2 * dmean_square / _token_size(x),
        dscale=dz * (saved.h_mix * inv_rms[..., None]),
        dbias=dz,
        dnorm_eps=dmean_square,
        dhc_eps=dh_pre,
    )


def _token_size(x: jax.Array) -> Any:
    """The mean square of an empty token is 0."""
    return 1 if 0 in x.shape[-2:] else x.shape[-2] * x.shape[-1]
