"""The operators as Flax NNX layers. It needs Flax, which the `flax` extra installs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import append_axis_spec, explicit_out_sharding, spec_of
from npujax._ops.linear.api import linear
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.renorm.formula import row_numbers
from npujax._ops.sinkhorn.api import MOST_ITERATIONS, mhc_sinkhorn

__all__ = ["Embed", "HyperConnection", "HyperHead", "Linear", "expand_streams"]


def _lecun_normal(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """`[out, in]` with a variance of 1 / in. One seed gives every dtype the same values."""
    draw = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
    return draw(key, shape, jnp.float32).astype(dtype)


class Linear(nnx.Module):
    """`npujax.linear`, with `weight` `[out_features, in_features]` and `bias` `[out_features]`.

    It computes in `dtype`, by default the one that the input and the parameters promote to.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checks.count("in_features", in_features)
        self.out_features = checks.count("out_features", out_features)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        shape = self.out_features, self.in_features
        self.weight = nnx.Param(_lecun_normal(rngs.params(), shape, self.param_dtype))
        self.bias = nnx.Param(jnp.zeros(shape[0], self.param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: Array) -> jax.Array:
        checks.floats(x=x)
        arrays = [x, self.weight[...], None if self.bias is None else self.bias[...]]
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*arrays[:2]) if self.dtype is None else self.dtype
        return linear(*jax.tree.map(lambda a: a.astype(dtype), arrays))


class Embed(nnx.Module):
    """Looks up rows of `weight` `[num_embeddings, features]`, and returns them in `dtype`.

    With `max_norm`, a call first rescales the rows that it reads, in `weight` itself, as
    `torch.nn.Embedding` does. An index out of range is an `IndexError` or, if traced, gives NaN.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.count("num_embeddings", num_embeddings)
        self.features = checks.count("features", features)
        self.max_norm = None if max_norm is None else checks.static_number("max_norm", max_norm)
        self.norm_type = checks.static_number("norm_type", norm_type)
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        shape = self.num_embeddings, self.features
        self.weight = nnx.Param(_lecun_normal(rngs.params(), shape, self.param_dtype))

    def __call__(self, indices: Indices) -> jax.Array:
        table = self.weight[...]
        indices = checks.indices(indices, len(table))
        if self.max_norm is not None:
            table = embedding_renorm(table, indices, self.max_norm, self.norm_type)
            self.weight[...] = table
        ids = row_numbers(jnp.asarray(indices), len(table))
        spec = append_axis_spec(spec_of(ids), spec_of(table)[1])
        rows = table.at[ids].get(mode="fill", out_sharding=explicit_out_sharding(spec, ids, table))
        return rows if self.dtype is None else rows.astype(self.dtype)


class _Gated(nnx.Module):
    """The parameters that `HyperConnection` and `HyperHead` share."""

    def __init__(self, features: int, num_streams: int, groups: int, rngs: nnx.Rngs) -> None:
        self.features = checks.count("features", features)
        self.num_streams = n = checks.count("num_streams", num_streams)
        # Each stream is read with weight 1/n, written with weight 1, and keeps 99% of itself.
        others = max(n - 1, 0.001)
        biases = [jnp.full(n, -math.log(others)), jnp.zeros(n), math.log(99 * others) * jnp.eye(n)]
        bias = jnp.concatenate(biases[:groups], axis=None, dtype=jnp.float32)
        # A zero `phi` would give identical streams identical gradients, and they would never part.
        self.phi = nnx.Param(
            _lecun_normal(rngs.params(), (len(bias), n * self.features), jnp.float32)
        )
        self.alpha = nnx.Param(jnp.full(groups, 0.01, jnp.float32))
        self.bias = nnx.Param(bias)

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        checks.floats(x=x)
        checks.rank("x", x, "...", "num_streams", "features")
        expected = (*x.shape[:-2], self.num_streams, self.features)
        checks.shape("x", x, expected, "[..., num_streams, features], as from expand_streams")
        return x, self.phi[...], self.alpha[...], self.bias[...]


class HyperConnection(_Gated):
    """Takes the place of `x + sublayer(x)`, for streams `[..., num_streams, features]`.

    `sublayer` maps `[..., features]` to the same shape, and gets any further arguments of the call.
    A new layer is close to the plain residual one in each stream.

    >>> layer = HyperConnection(jnp.square, 1, rngs=nnx.Rngs(0))
    >>> print(layer(expand_streams(jnp.array([2.0]), 4)).round().T)
    [[6. 6. 6. 6.]]
    """

    def __init__(
        self,
        sublayer: Callable[..., Any],
        features: int,
        *,
        num_streams: int = 4,
        num_iters: int = 20,
        rngs: nnx.Rngs,
    ) -> None:
        if not callable(sublayer):
            raise TypeError(f"sublayer must be callable, got {type(sublayer).__name__}")
        self.num_iters = checks.count("num_iters", num_iters, MOST_ITERATIONS)
        super().__init__(features, num_streams, 3, rngs)
        self.sublayer = sublayer

    def __call__(self, x: Array, /, *args: Any, **kwargs: Any) -> jax.Array:
        h_in, h_post, logits = mhc_pre(*self._arguments(x))
        assert logits is not None
        h_out = self.sublayer(h_in, *args, **kwargs)
        checks.alike(**{"its input": h_in, "the sublayer's result": h_out})
        h_res = mhc_sinkhorn(logits, num_iters=self.num_iters)
        return mhc_post(x, h_res, h_out.astype(h_in.dtype), h_post)


class HyperHead(_Gated):
    """Collapses `[..., num_streams, features]` to `[..., features]`. It starts near their mean."""

    def __init__(self, features: int, *, num_streams: int = 4, rngs: nnx.Rngs) -> None:
        super().__init__(features, num_streams, 1, rngs)

    def __call__(self, x: Array) -> jax.Array:
        return mhc_head(*self._arguments(x))


def expand_streams(x: Array, num_streams: int) -> jax.Array:
    """`[..., D]` copied to `[..., num_streams, D]`."""
    checks.floats(x=x)
    checks.rank("x", x, "...", "D")
    shape = (*x.shape[:-1], checks.count("num_streams", num_streams), x.shape[-1])
    return jnp.broadcast_to(x[..., None, :], shape)
