"""`mhc_post`: mixes the residual streams and adds a sublayer's output to each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Array
from npujax._ops._gradients import gradient_of
from npujax._ops._tiles import map_token_tiles

_Inputs = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]
_Gradients = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
_Pair = tuple[jax.Array, jax.Array]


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
    for_x = f"for x of shape {x.shape}"
    if h_res is not None:
        _checks.floats(h_res=h_res)
        _checks.shape("h_res", h_res, (*lead, n, n), f"[..., n, n], {for_x}")
    _checks.shape("h_out", h_out, (*lead, width), f"[..., D], {for_x}")
    _checks.shape("h_post", h_post, (*lead, n), f"[..., n], {for_x}")
    _checks.same_dtype("h_out", h_out, "x", x)


@jax.jit
def mhc_post_backward(
    grad: jax.Array, x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> _Gradients:
    """All four gradients, with no forward pass. For `h_res=None`, that at the identity."""
    wide = _checks.wide_dtype(x, h_res, h_post)
    dx = grad if h_res is None else _mix(h_res.astype(wide).mT, grad)
    dh_out = _mix(h_post.astype(wide)[..., None], grad)[..., 0, :]
    dh_res, dh_post = _coefficient_gradients(grad, x, h_out, wide)
    return (
        gradient_of(x, dx),
        dh_res.astype(jnp.float32) if h_res is None else gradient_of(h_res, dh_res),
        gradient_of(h_out, dh_out),
        gradient_of(h_post, dh_post),
    )


def _forward(
    x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> jax.Array:
    wide = _checks.wide_dtype(x, h_res, h_post)
    kept = x.astype(wide) if h_res is None else _mix(h_res.astype(wide), x)
    added = h_post.astype(wide)[..., None] * h_out.astype(wide)[..., None, :]
    return (kept + added).astype(x.dtype)


def _backward(inputs: _Inputs, grad: jax.Array) -> _Inputs:
    dx, dh_res, dh_out, dh_post = mhc_post_backward(grad, *inputs)
    return dx, None if inputs[1] is None else dh_res, dh_out, dh_post


_mhc_post = jax.custom_vjp(_forward)
_mhc_post.defvjp(lambda *inputs: (_forward(*inputs), inputs), _backward)
_core = jax.jit(_mhc_post)


def _unrolls(n: int) -> bool:
    """Past 16 streams an `einsum` takes over, so that compile time stays bounded."""
    return _checks.is_static(n) and 0 < n <= 16


def _mix(weights: jax.Array, streams: jax.Array) -> jax.Array:
    """`[..., i, j]` and `[..., i, D]` to `[..., j, D]`, in the dtype of `weights`."""
    n, wide = streams.shape[-2], weights.dtype
    if not _unrolls(n):
        return jnp.einsum("...ij,...id->...jd", weights, streams.astype(wide), precision="highest")

    # Either form is one elementwise pass with no wide copy of the streams, and several times faster
    # than the `einsum`. The CPU's sum is slow, and a GPU would copy the unrolled form's slices.
    def summed() -> jax.Array:
        return jnp.sum(weights[..., None] * streams[..., None, :].astype(wide), axis=-3)

    def unrolled() -> jax.Array:
        terms = [weights[..., i, :, None] * streams[..., i, None, :].astype(wide) for i in range(n)]
        return sum(terms[1:], terms[0])

    return lax.platform_dependent(cpu=unrolled, default=summed)


def _coefficient_gradients(
    grad: jax.Array, x: jax.Array, h_out: jax.Array, wide: np.dtype
) -> _Pair:
    """The gradients of `h_res` and `h_post`: inner products over D with each stream of `grad`."""

    def by_dots(grad: jax.Array, x: jax.Array, h_out: jax.Array) -> _Pair:
        return inner(x, grad), inner(h_out[..., None, :], grad)[..., 0, :]

    def inner(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum("...id,...jd->...ij", a.astype(wide), b.astype(wide), precision="highest")

    # A GPU fuses these sums with `dx` into one pass over the streams. It would copy slices of `x`,
    # so the products are sliced instead.
    def by_sums(grad: jax.Array, x: jax.Array, h_out: jax.Array) -> _Pair:
        products = x[..., None, :].astype(wide) * grad[..., None, :, :].astype(wide)
        dh_res = [part.sum(-1) for part in jnp.unstack(products, axis=-3)]
        dh_post = (h_out[..., None, :].astype(wide) * grad.astype(wide)).sum(-1)
        # Without the barrier one sum joins the stack instead, and reads the streams again.
        return jnp.stack(lax.optimization_barrier(dh_res), axis=-2), dh_post

    # The CPU's dot needs widened operands. Widening a tile at a time keeps them in the cache,
    # which halves the time and takes the temporaries from twice the inputs to a fiftieth.
    def by_tiles(grad: jax.Array, x: jax.Array, h_out: jax.Array) -> _Pair:
        return map_token_tiles(by_dots, x.ndim - 2, wide, grad, x, h_out)

    if not _unrolls(x.shape[-2]):
        return by_dots(grad, x, h_out)
    on_cpu = by_dots if x.dtype == wide else by_tiles
    return lax.platform_dependent(grad, x, h_out, cpu=on_cpu, default=by_sums)
