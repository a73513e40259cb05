"""PyTorch's operators in JAX, by topic. PyTorch's own decompositions reduce the others to these."""

from npujax.torch._to_jax.aten import (
    algebra,
    convolution,
    draws,
    indexing,
    pointwise,
    products,
    reductions,
    shapes,
    views,
    windows,
)

__all__ = [
    "algebra",
    "convolution",
    "draws",
    "indexing",
    "pointwise",
    "products",
    "reductions",
    "shapes",
    "views",
    "windows",
]
