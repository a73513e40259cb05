"""The operators as Flax NNX layers. It needs Flax, which the `flax` extra installs."""

from npujax.nnx._attention import dot_product_attention
from npujax.nnx._embed import Embed
from npujax.nnx._hyper import HyperConnection, HyperHead, expand_streams
from npujax.nnx._linear import Linear
from npujax.nnx._norm import RMSNorm
from npujax.nnx._optimizer import Optimizer

__all__ = [
    "Embed",
    "HyperConnection",
    "HyperHead",
    "Linear",
    "Optimizer",
    "RMSNorm",
    "dot_product_attention",
    "expand_streams",
]
