"""Sums, extremes, running totals and orders."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax.torch._to_jax import wide
from npujax.torch._to_jax.aten.table import RULES, Out, cast, is_float, rule, wide_dtype, widened

Dims = int | Sequence[int] | None
Function = Callable[..., Any]


def _axes(x: jax.Array, dim: Dims) -> Any:
    """To PyTorch an empty list means every axis, and a number has an axis 0."""
    return None if x.ndim == 0 or dim in (None, [], ()) else dim


def _arithmetic(
    f: Function, out: Out, x: jax.Array, dim: Dims = None, *_: Any, **options: Any
) -> Any:
    x = widened(cast(x, out.dtype))
    return f(x, _axes(x, dim)).reshape(out.shape)


def _logical(f: Function, out: Out, x: jax.Array, dim: Dims = None, *_: Any) -> Any:
    """For these an empty list does mean no axis."""
    return f(x != 0, dim if x.ndim else None).reshape(out.shape)


def _extreme(f: Function, out: Out, x: jax.Array, dim: Dims = None, *_: Any) -> Any:
    found = f(x, _axes(x, dim))
    if is_float(x.dtype):  # XLA's CPU code drops a NaN from a long row.
        found = jnp.where(jnp.isnan(x).any(_axes(x, dim)), jnp.nan, found)
    return found.reshape(out.shape)


def _place(f: Function, out: Out, x: jax.Array, dim: int | None = None, *_: Any) -> Any:
    return f(x, _axes(x, dim)).reshape(out.shape)


def _extreme_and_place(
    of_value: Function, of_place: Function, out: list[Out], x: jax.Array, dim: int, *_: Any
) -> Any:
    return _extreme(of_value, out[0], x, dim), _place(of_place, out[1], x, dim)


RULES |= {name: partial(_arithmetic, getattr(jnp, name)) for name in ("sum", "mean", "prod")}
RULES |= {
    "any": partial(_logical, jnp.any),
    "all": partial(_logical, jnp.all),
    "_is_any_true": partial(_logical, jnp.any),
    "_is_all_true": partial(_logical, jnp.all),
    "amax": partial(_extreme, jnp.max),
    "amin": partial(_extreme, jnp.min),
    "max": partial(_extreme, jnp.max),
    "min": partial(_extreme, jnp.min),
    "argmax": partial(_place, jnp.argmax),
    "argmin": partial(_place, jnp.argmin),
    "max.dim": partial(_extreme_and_place, jnp.max, jnp.argmax),
    "min.dim": partial(_extreme_and_place, jnp.min, jnp.argmin),
}


@rule("var.correction")
def _variance(
    out: Out, x: jax.Array, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> jax.Array:
    x, axes = widened(x), _axes(x, dim)
    deviations = x - x.mean(axes, keepdims=True)
    squares = (deviations * deviations.conj()).real.sum(axes)
    count = x.size // max(squares.size, 1)
    freedom = max(count - (1 if correction is None else correction), 0)
    return (squares / freedom).reshape(out.shape)


@rule("var_mean.correction")
def _variance_and_mean(out: list[Out], x: jax.Array, dim: Dims = None, **options: Any) -> Any:
    return _variance(out[0], x, dim, **options), _arithmetic(jnp.mean, out[1], x, dim)


def _running_log_sum(x: jax.Array, axis: int) -> jax.Array:
    return wide.in_float64(partial(lax.cumlogsumexp, axis=axis), x)


def _along_one(f: Function, out: Out, x: jax.Array, dim: int, *_: Any, **options: Any) -> Any:
    """For an operator that keeps the shape."""
    if x.size == 0:
        return x
    x = jnp.atleast_1d(cast(x, wide_dtype(out.dtype)))
    return f(x, axis=dim % x.ndim).reshape(out.shape)


RULES |= {
    "cumsum": partial(_along_one, jnp.cumsum),
    "cumprod": partial(_along_one, jnp.cumprod),
    "logcumsumexp": partial(_along_one, _running_log_sum),
    "_softmax": partial(_along_one, jax.nn.softmax),
    "_log_softmax": partial(_along_one, jax.nn.log_softmax),
}


def _running_extreme(f: Function, out: list[Out], x: jax.Array, dim: int) -> Any:
    def last_place(x: jax.Array, axis: int) -> jax.Array:
        is_extreme = (x == f(x, axis=axis)) | (x != x)
        places = lax.broadcasted_iota(jnp.int32, x.shape, axis)
        return lax.cummax(jnp.where(is_extreme, places, 0), axis)

    x = x.astype(jnp.int8) if x.dtype == bool else x
    own = Out(x.shape, x.dtype)
    return _along_one(f, own, x, dim), _along_one(last_place, own, x, dim)


RULES["cummax"] = partial(_running_extreme, lax.cummax)
RULES["cummin"] = partial(_running_extreme, lax.cummin)


def _picked(out: list[Out], x: jax.Array, dim: int, pick: Function) -> Any:
    """The values and places that `pick` chooses along the last axis, to which `dim` is moved."""
    rows = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    places = pick(rows)
    results = jnp.take_along_axis(rows, places, -1), places
    return [jnp.moveaxis(result, -1, dim).reshape(out[0].shape) for result in results]


@rule("sort")
def _sort(
    out: list[Out], x: jax.Array, dim: int = -1, descending: bool = False, stable: Any = None
) -> Any:
    return _picked(out, x, dim, partial(jnp.argsort, stable=True, descending=descending))


@rule("topk")
def _top_k(
    out: list[Out], x: jax.Array, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    def pick(rows: jax.Array) -> jax.Array:
        if is_float(rows.dtype):  # To PyTorch a NaN of either sign is the largest number.
            rows = jnp.where(jnp.isnan(rows), jnp.inf, rows)
            return lax.top_k(rows if largest else -rows, k)[1]
        return lax.top_k(rows if largest else ~rows, k)[1]

    return _picked(out, x, dim, pick)


@rule("kthvalue")
def _kth_value(out: list[Out], x: jax.Array, k: int, dim: int = -1, *_: Any) -> Any:
    return _picked(out, x, dim, lambda rows: jnp.argsort(rows)[..., k - 1 : k])


def _median(skips_nan: bool, out: Any, x: jax.Array, dim: int | None = None, *_: Any) -> Any:
    """Of two values in the middle it is the lower. NaN is sorted last."""

    def pick(rows: jax.Array) -> jax.Array:
        numbers = jnp.sum(rows == rows, -1, keepdims=True)
        rank = jnp.maximum(numbers - 1, 0) // 2
        if not skips_nan:
            rank = jnp.where(numbers < rows.shape[-1], numbers, rank)
        return jnp.take_along_axis(jnp.argsort(rows), rank, -1)

    return _picked([out], x.ravel(), 0, pick)[0] if dim is None else _picked(out, x, dim, pick)


RULES["median"] = partial(_median, False)
RULES["nanmedian"] = partial(_median, True)
