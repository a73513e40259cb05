"""The mHC operators as a user would first write them in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

EPS = 1e-6


def mhc_pre(x: jax.Array, phi: jax.Array, alpha: jax.Array, bias: jax.Array) -> tuple:
    n, wide = x.shape[-2], x.astype(jnp.float32)
    flat = jax.lax.collapse(wide, -2)
    inv_rms = jax.lax.rsqrt(jnp.mean(flat * flat, -1, keepdims=True) + EPS)
    scale = jnp.repeat(alpha, np.array([n, n, n * n]))
    z = jnp.dot(flat, phi.T, precision="highest") * inv_rms * scale + bias
    h_pre = jax.nn.sigmoid(z[..., :n]) + EPS
    h_in = jnp.einsum("...i,...id->...d", h_pre, wide).astype(x.dtype)
    return h_in, 2 * jax.nn.sigmoid(z[..., n : 2 * n]), z[..., 2 * n :].reshape(*x.shape[:-1], n)


def mhc_sinkhorn(x: jax.Array) -> jax.Array:
    def normalize(matrix: jax.Array, axis: int) -> jax.Array:
        return matrix / (matrix.sum(axis, keepdims=True) + EPS)

    start = normalize(jax.nn.softmax(x) + EPS, -2)
    return jax.lax.fori_loop(0, 19, lambda _, m: normalize(normalize(m, -1), -2), start)


def mhc_post(x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array) -> jax.Array:
    kept = jnp.einsum("...ij,...id->...jd", h_res, x.astype(jnp.float32))
    return (kept + h_post[..., None] * h_out[..., None, :]).astype(x.dtype)
