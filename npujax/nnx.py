"""The operators as Flax NNX layers. It needs Flax, which the `flax` extra installs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.bits import on_bits
from npujax._core.checks import Array, Indices
from npujax._core.sharding import append_axis_spec, explicit_out_sharding, spec_of
from npujax._flax import RMSNorm, dot_product_attention
from npujax._ops.linear.api import linear
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.renorm.formula import row_numbers
from npujax._ops.sinkhorn.api import MOST_ITERATIONS, mhc_sinkhorn

__all__ = [
    "Embed",
    "HyperConnection",
    "HyperHead",
    "Linear",
    "RMSNorm",
    "dot_product_attention",
    "expand_streams",
]


def _lecun_normal(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """`[out, in]` with a variance of 1 / in. One seed gives every dtype the same values."""
    draw = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
    return draw(key, shape, jnp.float32).astype(dtype)


def _initialized(
    name: str, initializer: nnx.Initializer, rngs: nnx.Rngs, shape: tuple[int, ...], dtype: Any
) -> Any:
    """An array, or one that `nnx.with_partitioning` has wrapped with its metadata."""
    if not callable(initializer):
        raise TypeError(f"{name} must be an initializer, got {type(initializer).__name__}")
    value = initializer(rngs.params(), shape, dtype)
    array = value.raw_value if isinstance(value, nnx.VariableMetadata) else value
    checks.floats(**{f"{name}'s result": array})
    checks.shape(f"{name}'s result", array, shape, "the one that it was given")
    return value if isinstance(value, nnx.VariableMetadata) else jnp.asarray(value)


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


def _linear_in(dtype: Any, x: Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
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
            weight = _lecun_normal(rngs.params(), (outs, ins), self.param_dtype)
        else:
            kernel = _initialized("kernel_init", kernel_init, rngs, (ins, outs), self.param_dtype)
            weight = _transposed(kernel)
        self.weight = nnx.Param(weight)
        if self.use_bias and bias_init is not None:
            bias = _initialized("bias_init", bias_init, rngs, (outs,), self.param_dtype)
        else:
            bias = jnp.zeros(outs, self.param_dtype)
        self.bias = nnx.Param(bias) if self.use_bias else nnx.data(None)

    def __call__(self, x: Array) -> jax.Array:
        """From `[..., in_features]` to `[..., out_features]`. Another shape is a `ValueError`."""
        checks.floats(x=x)
        bias = None if self.bias is None else self.bias[...]
        return _linear_in(self.dtype, x, self.weight[...], bias)


class Embed(nnx.Module):
    """Looks up rows of `weight` `[num_embeddings, features]`.

    Args:
        num_embeddings: The count of rows.
        features: The size of each.
        max_norm: With it, a call first rescales the rows that it reads and **stores** them in
            `weight`, as `torch.nn.Embedding` does. `nnx.scan` drops that write from a broadcast
            argument, silently: make the layer part of the carry.
        norm_type: As in `npujax.embedding_renorm`.
        dtype: Of the result. None is the table's.
        param_dtype: Of the table.
        embedding_init: As in Flax, whose layout this has. None gives a variance of `1 / features`.
        rngs: Flax's random streams.

    Raises:
        ValueError: A size is below 1, or the initializer gives another shape.
        TypeError: A dtype is not a float's, or the initializer is not callable.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> layer = Embed(2, 4, max_norm=1, embedding_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        >>> print(layer([0]).round(4), layer.attend(jnp.ones(4)).round(4))
        [[0.5 0.5 0.5 0.5]] [2. 4.]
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
        embedding_init: nnx.Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.count("num_embeddings", num_embeddings)
        self.features = checks.count("features", features)
        self.max_norm = None if max_norm is None else checks.static_number("max_norm", max_norm)
        self.norm_type = checks.static_number("norm_type", norm_type)
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        shape = self.num_embeddings, self.features
        initializer: Any = _lecun_normal if embedding_init is None else embedding_init
        table = _initialized("embedding_init", initializer, rngs, shape, self.param_dtype)
        self.weight = nnx.Param(table)

    def __call__(self, indices: Indices) -> jax.Array:
        """The `[..., features]` rows for `[...]` indices.

        One out of range is an `IndexError` or, if it is traced, gives a row of NaN.
        """
        table = self.weight[...]
        indices = checks.indices(indices, len(table))
        if self.max_norm is not None:
            table = embedding_renorm(table, indices, self.max_norm, self.norm_type)
            self.weight[...] = table
        ids = row_numbers(jnp.asarray(indices), len(table))
        spec = append_axis_spec(spec_of(ids), spec_of(table)[1])
        sharding = explicit_out_sharding(spec, ids, table)

        def look_up(ids: jax.Array, table: jax.Array) -> jax.Array:
            # Integers are filled with all ones, which as the bits of a float are NaN too.
            return table.at[ids].get(mode="fill", out_sharding=sharding)

        rows = on_bits(look_up, ids, table)  # So a frequent row's gradient is summed in float32.
        return rows if self.dtype is None else rows.astype(self.dtype)

    def attend(self, query: Array) -> jax.Array:
        """`query @ weight.T`, from `[..., features]` to `[..., num_embeddings]`, for tied weights.

        It rescales no row. Another last axis is a `ValueError`.
        """
        checks.floats(query=query)
        checks.rank("query", query, "...", "features")
        checks.shape("query", query, (*query.shape[:-1], self.features), "[..., features]")
        return _linear_in(self.dtype, query, self.weight[...], None)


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

    A new layer is close to the plain residual one in each stream.

    Args:
        sublayer: A module or a function that keeps the shape `[..., features]`. Normalization
            belongs inside it. Its result is cast to the streams' dtype.
        features: The width of a stream.
        num_streams: Their count.
        num_iters: Of Sinkhorn's iteration.
        rngs: Flax's random streams.

    Raises:
        ValueError: A count is below 1.
        TypeError: `sublayer` is not callable.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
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
        """The new streams. `sublayer` gets the other arguments. A bad shape is a `ValueError`."""
        h_in, h_post, logits = mhc_pre(*self._arguments(x))
        assert logits is not None
        h_out = self.sublayer(h_in, *args, **kwargs)
        checks.alike(**{"its input": h_in, "the sublayer's result": h_out})
        h_res = mhc_sinkhorn(logits, num_iters=self.num_iters)
        return mhc_post(x, h_res, h_out.astype(h_in.dtype), h_post)


class HyperHead(_Gated):
    """Collapses `[..., num_streams, features]` to `[..., features]`. It starts near their mean.

    Args:
        features: The width of a stream.
        num_streams: Their count.
        rngs: Flax's random streams.

    Raises:
        ValueError: A count is below 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> head = HyperHead(1, num_streams=2, rngs=nnx.Rngs(0))
        >>> print(head(jnp.array([[2.0], [4.0]])).round())
        [3.]
    """

    def __init__(self, features: int, *, num_streams: int = 4, rngs: nnx.Rngs) -> None:
        super().__init__(features, num_streams, 1, rngs)

    def __call__(self, x: Array) -> jax.Array:
        """`[..., features]`. A wrong shape is a `ValueError`."""
        return mhc_head(*self._arguments(x))


def expand_streams(x: Array, num_streams: int) -> jax.Array:
    """Makes the streams, before the first `HyperConnection`.

    Args:
        x: `[..., D]`.
        num_streams: The count of copies.

    Returns:
        `[..., num_streams, D]`.

    Raises:
        ValueError: `x` has no axes, or `num_streams` is below 1.
        TypeError: `x` is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> expand_streams(jnp.ones((5, 8)), 4).shape
        (5, 4, 8)
    """
    checks.floats(x=x)
    checks.rank("x", x, "...", "D")
    shape = (*x.shape[:-1], checks.count("num_streams", num_streams), x.shape[-1])
    return jnp.broadcast_to(x[..., None, :], shape)
