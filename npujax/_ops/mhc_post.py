"""`mhc_post`: mixes the residual streams and adds a sublayer's output to each."""

import jax
import jax.numpy as jnp

from npujax import _checks
from npujax._checks import Array
from npujax._ops._gradients import gradient_of
from npujax._ops._streams import inner_products, mix

_Inputs = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]
_Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def mhc_post(x: Array, h_res: Array | None, h_out: Array, h_post: Array) -> jax.Array:
    """The last third of a manifold-constrained hyper-connection.

        y[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i]

    `x` is `[..., n, D]`, `h_res` is `[..., n, n]`, `h_out` is `[..., D]` in `x`'s dtype and
    `h_post` is `[..., n]`. The sum runs over the first index of `h_res`; `None` stands for the
    identity. The result has `x`'s shape and dtype.

    >>> x = jnp.array([[1.0], [10.0]])
    >>> first_to_second = jnp.array([[0.0, 1.0], [0.0, 0.0]])
    >>> mhc_post(x, first_to_second, jnp.array([100.0]), jnp.array([1.0, 2.0]))
    Array([[100.],
           [201.]], dtype=float32)
    """
    check_inputs(x, h_res, h_out, h_post)
    return _core(x, h_res, h_out, h_post)


def check_inputs(x: Array, h_res: Array | None, h_out: Array, h_post: Array) -> None:
    _checks.floats(x=x, h_out=h_out, h_post=h_post)
    _checks.rank("x", x, "...", "n", "D")
    *lead, n, width = x.shape
    if h_res is not None:
        _checks.floats(h_res=h_res)
        _checks.shape("h_res", h_res, (*lead, n, n), "[..., n, n]", x=x)
    _checks.shape("h_out", h_out, (*lead, width), "[..., D]", x=x)
    _checks.shape("h_post", h_post, (*lead, n), "[..., n]", x=x)
    _checks.same_dtype("h_out", h_out, "x", x)


@jax.jit
def mhc_post_backward(
    grad: jax.Array, x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> _Gradients:
    """All four gradients, with no forward pass. For `h_res=None`, that at the identity."""
    wide = _checks.wide_dtype(x, h_res, h_post)
    dx = grad if h_res is None else mix(h_res.astype(wide).mT, grad)
    dh_out = mix(h_post.astype(wide)[..., None], grad)[..., 0, :]
    dh_res, dh_post = inner_products(wide, grad, x, h_out[..., None, :])
    return (
        gradient_of(x, dx),
        dh_res.astype(jnp.float32) if h_res is None else gradient_of(h_res, dh_res),
        gradient_of(h_out, dh_out),
        gradient_of(h_post, dh_post[..., 0, :]),
    )


def _forward(
    x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> jax.Array:
    wide = _checks.wide_dtype(x, h_res, h_post)
    kept = x.astype(wide) if h_res is None else mix(h_res.astype(wide), x)
    added = h_post.astype(wide)[..., None] * h_out.astype(wide)[..., None, :]
    return (kept + added).astype(x.dtype)


def _backward(inputs: _Inputs, grad: jax.Array) -> _Inputs:
    dx, dh_res, dh_out, dh_post = mhc_post_backward(grad, *inputs)
    return dx, None if inputs[1] is None else dh_res, dh_out, dh_post


_mhc_post = jax.custom_vjp(_forward)
_mhc_post.defvjp(lambda *inputs: (_forward(*inputs), inputs), _backward)
_core = jax.jit(_mhc_post)
