"""The layers of hyper-connections."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from npujax._core import checks
from npujax._core.checks import Array
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.mhc.sinkhorn import MOST_ITERATIONS, mhc_sinkhorn
from npujax.nnx._initializers import lecun_normal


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
            lecun_normal(rngs.params(), (len(bias), n * self.features), jnp.float32)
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
