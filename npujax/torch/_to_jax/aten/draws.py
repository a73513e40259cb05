"""Operators that draw. Each rule takes a JAX key of its own, after `out`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ops.attention import dropout
from npujax.torch._to_jax.aten.table import Out, Rule, cast, is_float, wide_dtype, widened


def _kept(key: jax.Array, shape: tuple[int, ...], share: Any) -> jax.Array:
    """On a CPU, attention's hash is several times as fast as JAX's generator."""
    size = math.prod(shape)
    if isinstance(share, jax.Array) or size >= 2**32:
        return jax.random.uniform(key, shape, jnp.float32) < share
    stream = dropout.stream(share, np.dtype(np.float32), key=dropout.key_from_jax(key))
    return dropout.is_kept(stream, jnp.arange(size, dtype=jnp.uint32)).reshape(shape)


def _dropout(out: list[Out], key: jax.Array, x: jax.Array, rate: float, train: Any) -> Any:
    rate = 0 if train is False else rate
    is_kept = _kept(key, x.shape, 1 - rate)
    return widened(x) * is_kept * (0 if rate == 1 else 1 / (1 - rate)), is_kept


def _bernoulli(out: Out, key: jax.Array, like: jax.Array, share: Any = 0.5, **options: Any) -> Any:
    return _kept(key, out.shape, share)


def _unit_uniform(out: Out, key: jax.Array, *_: Any, **options: Any) -> jax.Array:
    return jax.random.uniform(key, out.shape, out.dtype)


def _uniform(
    out: Out, key: jax.Array, like: Any, low: Any = 0, high: Any = 1, **options: Any
) -> Any:
    return jax.random.uniform(key, out.shape, wide_dtype(out.dtype), low, high)


def _unit_normal(out: Out, key: jax.Array, *_: Any, **options: Any) -> jax.Array:
    return jax.random.normal(key, out.shape, wide_dtype(out.dtype))


def _normal(out: Out, key: jax.Array, mean: Any = 0, std: Any = 1, *_: Any, **options: Any) -> Any:
    dtype = wide_dtype(out.dtype)
    return cast(mean, dtype) + cast(std, dtype) * _unit_normal(out, key)


def _integers(out: Out, key: jax.Array, *bounds: Any) -> jax.Array:
    """`bounds` is the upper one, or both. One that is missing is the most that the dtype holds."""
    low = bounds[0] if len(bounds) == 2 else 0
    high = bounds[-1] if bounds else None
    if high is None and out.dtype == bool:
        high = 2
    elif high is None:
        is_whole = not is_float(out.dtype)
        high = jnp.iinfo(out.dtype).max if is_whole else 2 ** (jnp.finfo(out.dtype).nmant + 1)
    return jax.random.randint(key, out.shape, low, high)


def _exponential(out: Out, key: jax.Array, like: Any, rate: Any = 1, **options: Any) -> jax.Array:
    """It is never 0, since programs take its logarithm."""
    drawn = jax.random.exponential(key, out.shape, wide_dtype(out.dtype)) / rate
    return jnp.maximum(drawn, jnp.finfo(out.dtype).tiny.astype(drawn.dtype))


def _multinomial(
    out: Out, key: jax.Array, weights: jax.Array, count: int, repeats: bool = False, **options: Any
) -> jax.Array:
    weights = widened(weights)
    if not repeats:
        noise = jax.random.gumbel(key, weights.shape, weights.dtype)
        return jax.lax.top_k(jnp.log(weights) + noise, count)[1]
    totals = jnp.cumsum(weights, -1)
    marks = totals[..., -1:] * (1 - jax.random.uniform(key, out.shape, weights.dtype))
    return jnp.vectorize(jnp.searchsorted, signature="(n),(m)->(m)")(totals, marks)


DRAWS: dict[str, Rule] = {
    "native_dropout": _dropout,
    "bernoulli": _bernoulli,
    "bernoulli.default": lambda out, key, shares, **options: _kept(key, out.shape, shares),
    **dict.fromkeys(["rand", "rand_like"], _unit_uniform),
    "uniform": _uniform,
    **dict.fromkeys(["randn", "randn_like"], _unit_normal),
    "normal": _normal,
    "normal_functional": lambda out, key, like, *moments, **options: _normal(out, key, *moments),
    "randint": lambda out, key, *bounds_and_size, **options: _integers(
        out, key, *bounds_and_size[:-1]
    ),
    **dict.fromkeys(
        ["randint_like", "random"],
        lambda out, key, like, *bounds, **options: _integers(out, key, *bounds),
    ),
    "randperm": lambda out, key, count, **options: jax.random.permutation(key, count),
    "exponential": _exponential,
    "geometric": lambda out, key, like, p, **options: jax.random.geometric(key, p, out.shape),
    "multinomial": _multinomial,
    "poisson": lambda out, key, rates, *_: jax.random.poisson(key, widened(rates)),
    "_standard_gamma": lambda out, key, shapes, *_: jax.random.gamma(key, widened(shapes)),
}
