"""`Linear`, which keeps PyTorch's layout and takes Flax's initializers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Array
from npujax._ops.matmul.linear import linear
from npujax.nnx._initializers import initialized, lecun_normal


def _transposed(kernel: Any) -> Any:
    """Flax's `[in, out]` kernel as a weight, with any sharding that its initializer gave it."""
    if not isinstance(kernel, nnx.VariableMetadata):
        return kernel.T
    metadata = dict(kernel.metadata)
    # Flax still takes the last two, which are its older names.
    for name in metadata.keys() & {"out_sharding", "sharding_names", "sharding"}:
        metadata[name] = _transposed_sharding(metadata[name])
    return replace(kernel, raw_value=jnp.transpose(kernel.raw_value), metadata=metadata)


def _transposed_sharding(sharding: Any) -> Any:
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_transposed_sharding(sharding.spec))
    in_axis, out_axis = (*sharding, None, None)[:2]  # Trailing axes may be left out.
    if isinstance(sharding, PartitionSpec):
        return PartitionSpec(out_axis, in_axis)
    return out_axis, in_axis


def linear_in(dtype: Any, x: Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(x, weight) if dtype is None else dtype
    return linear(*jax.tree.map(lambda a: a.astype(dtype), [x, weight, bias]))


class Linear(nnx.Module):
    """`npujax.linear`, with `weight` `[out_features, in_features]` and `bias` `[out_features]`.

    Args:
        in_features: The size of the input's last axis.
        out_features: That of the result's.
        use_bias: Without it, `bias` is None.
        dtype: Of the computation. None is the one that the input and the parameters promote to.
        param_dtype: Of the parameters.
        kernel_init: Written for Flax's `[in_features, out_features]`. Its value is transposed, and
            so is a sharding from `nnx.with_partitioning`. None gives a variance of
            `1 / in_features`.
        bias_init: None gives zeros.
        rngs: Flax's random streams.

    Raises:
        ValueError: A size is below 1, or an initializer gives another shape.
        TypeError: A dtype is not a float's, or an initializer is not callable.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = Linear(3, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> print(layer.weight.shape, layer(jnp.ones(3)))
        (2, 3) [3. 3.]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checks.count("in_features", in_features)
        self.out_features = checks.count("out_features", out_features)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        ins, outs = self.in_features, self.out_features
        if kernel_init is None:
            weight = lecun_normal(rngs.params(), (outs, ins), self.param_dtype)
        else:
            kernel = initialized("kernel_init", kernel_init, rngs, (ins, outs), self.param_dtype)
            weight = _transposed(kernel)
        self.weight = nnx.Param(weight)
        if self.use_bias and bias_init is not None:
            bias = initialized("bias_init", bias_init, rngs, (outs,), self.param_dtype)
        else:
            bias = jnp.zeros(outs, self.param_dtype)
        self.bias = nnx.Param(bias) if self.use_bias else nnx.data(None)

    def __call__(self, x: Array) -> jax.Array:
        """From `[..., in_features]` to `[..., out_features]`. Another shape is a `ValueError`."""
        checks.floats(x=x)
        bias = None if self.bias is None else self.bias[...]
        return linear_in(self.dtype, x, self.weight[...], bias)
