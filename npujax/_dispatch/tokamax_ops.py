"""Every use of tokamax. Some are of its private names, so the `gpu` extra bounds its version.

tokamax is optional, so a GPU's forms get this module from `gpu.tokamax_ops`.
"""

from typing import Any

import jax
import tokamax
from tokamax._src.ops.attention import base, pallas_mosaic_gpu, pallas_mosaic_gpu_vjp

Mask = base.Mask
# Tests on a CPU put XLA's forms in the place of these three.
# Left to itself, the first would not subtract the largest logit when there is a soft cap.
ATTENTION = pallas_mosaic_gpu.PallasMosaicGpuFlashAttention(use_stable_softmax=True)
ATTENTION_VJP = pallas_mosaic_gpu_vjp.PallasMosaicGpuFlashAttentionVjp()
RAGGED_DOT = "mosaic"


def attention(*arrays: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
    """From the query, key and value, the result and its `(largest, total)`, each `[B, N, Sq]`."""
    return ATTENTION(*arrays, **options, return_residuals=True)


def attention_gradients(
    statistics: Any, out: jax.Array, dout: jax.Array, *arrays: jax.Array, **options: Any
) -> tuple[jax.Array, ...]:
    with_defaults = dict(ATTENTION.bind(*arrays, **options).kwargs)
    del with_defaults["return_residuals"]
    gradients = ATTENTION_VJP(statistics, out, dout, *arrays, **with_defaults)
    return gradients["q"], gradients["k"], gradients["v"]


def rows_product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
    """Each group of `[M, K]` rows times its `[K, N]` matrix. It may not write rows of no group."""
    return tokamax.ragged_dot(
        lhs, rhs, sizes, jax.lax.Precision.DEFAULT, dtype, implementation=RAGGED_DOT
    )


def outer_product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """`lhs[group].T @ rhs[group]` for each group of rows."""
    over_rows = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return tokamax.ragged_dot_general(
        lhs, rhs, sizes, over_rows, jax.lax.Precision.DEFAULT, lhs.dtype, implementation=RAGGED_DOT
    )
