"""Operators on each element by itself. PyTorch's promotion is not JAX's, so each casts first."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy import special

from npujax.torch._to_jax import wide
from npujax.torch._to_jax.arrays import numpy_dtype, torch_dtype
from npujax.torch._to_jax.aten.table import RULES, Out, cast, is_float, rule, wide_dtype, widened

Function = Callable[..., Any]


def _in_the_results_dtype(f: Function, out: Out, *operands: Any, **options: Any) -> Any:
    dtype = wide_dtype(out.dtype)
    operands = tuple(None if x is None else cast(x, dtype) for x in operands)
    return f(*operands, **options)


def _in_their_common_dtype(f: Function, out: Out, a: Any, b: Any) -> Any:
    def example(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return torch.empty((1,) * x.ndim, dtype=torch_dtype(x.dtype), device="meta")

    dtype = numpy_dtype(torch.result_type(example(a), example(b)))
    return f(jnp.asarray(cast(a, dtype)), cast(b, dtype))


def _as_they_are(f: Function, out: Out, *operands: Any) -> Any:
    return f(*operands)


def _scaled(x: Any, alpha: Any) -> Any:
    is_one = not isinstance(alpha, jax.Array) and alpha == 1
    return x if is_one else jnp.multiply(x, cast(alpha, x.dtype))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return jnp.divide(a, b)
    a, b = jnp.broadcast_arrays(a, b)
    if not is_float(a.dtype):
        return jnp.floor_divide(a, b) if rounding_mode == "floor" else lax.div(a, b)
    if rounding_mode == "trunc":
        return jnp.trunc(a / b)
    return jnp.where(b == 0, a / b, jnp.floor_divide(a, b))


def _round(x: Any, decimals: int = 0) -> Any:
    return jnp.round(x, decimals)


def _sign(x: Any) -> Any:
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


def _digamma(x: Any) -> Any:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), lax.digamma(x))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return jnp.clip(x, min, max)


_NAMED_AS_IN_JAX = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sqrt", "hypot"),
    *("ceil", "floor", "trunc", "fmod", "remainder", "reciprocal", "copysign", "nextafter"),
    *("maximum", "minimum", "fmax", "fmin", "gcd", "i0"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor"),
)
_ARITHMETIC: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in _NAMED_AS_IN_JAX},
    "add": lambda a, b, scale=1, alpha=1: jnp.add(a, _scaled(_scaled(b, scale), alpha)),
    "sub": lambda a, b, scale=1, alpha=1: jnp.subtract(a, _scaled(_scaled(b, scale), alpha)),
    "mul": jnp.multiply,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "neg": jnp.negative,
    "round": _round,
    "sign": _sign,
    "clamp": _clamp,
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "max.other": jnp.maximum,
    "min.other": jnp.minimum,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": _gelu,
    "bitwise_left_shift": jnp.left_shift,
    "bitwise_right_shift": jnp.right_shift,
    "__lshift__": jnp.left_shift,
    "__rshift__": jnp.right_shift,
    "conj_physical": jnp.conj,
    "_conj_physical": jnp.conj,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "lgamma": lax.lgamma,
    "digamma": _digamma,
    "igamma": special.gammainc,
    "igammac": special.gammaincc,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "special_log_ndtr": special.log_ndtr,
    "special_zeta": special.zeta,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_TESTS = {
    name: getattr(jnp, name)
    for name in (
        *("isinf", "isnan", "signbit", "angle", "frexp"),
        *("logical_and", "logical_not", "logical_or", "logical_xor"),
    )
}
RULES |= {name: partial(_in_the_results_dtype, f) for name, f in _ARITHMETIC.items()}
RULES |= {name: partial(_in_their_common_dtype, f) for name, f in _COMPARISONS.items()}
RULES |= {name: partial(_as_they_are, f) for name, f in _TESTS.items()}


@rule("abs")
def _abs(out: Out, x: jax.Array) -> jax.Array:
    return jnp.abs(x)


@rule("pow")
def _power(out: Out, base: Any, exponent: Any) -> jax.Array:
    dtype = wide_dtype(out.dtype)
    base = jnp.asarray(cast(base, dtype))
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return jnp.sqrt(base) if exponent > 0 else lax.rsqrt(base)
        if exponent in range(-2, 5):
            return lax.integer_pow(base, int(exponent))
    exponent = cast(exponent, dtype)
    if np.dtype(dtype).kind not in "iu":
        return jnp.power(base, exponent)
    # A whole number to a negative power is cut towards zero, which only 1 and -1 survive.
    is_lost = (exponent < 0) & (jnp.abs(base) != 1)
    return jnp.where(is_lost, 0, jnp.power(base, jnp.abs(exponent)))


@rule("polygamma")
def _polygamma(out: Out, order: int, x: jax.Array) -> jax.Array:
    x = cast(x, wide_dtype(out.dtype))
    return wide.in_float64(partial(_derivative_of_digamma, order), x) if order else _digamma(x)


def _derivative_of_digamma(order: int, x: jax.Array) -> jax.Array:
    """JAX's is wrong below 0, and so that half comes from the reflection formula."""

    def of_poles(x: jax.Array) -> jax.Array:
        return jnp.pi * jnp.cos(jnp.pi * x) / jnp.sin(jnp.pi * x)

    derivative = reduce(lambda f, _: jax.grad(f), range(order), of_poles)
    poles = jnp.vectorize(derivative)(x - jnp.round(x))
    reflected = (-1) ** order * special.polygamma(order, 1 - x) - poles
    return jnp.where(x < 0, reflected, special.polygamma(order, x))


@rule("complex")
def _complex(out: Out, real: jax.Array, imaginary: jax.Array) -> jax.Array:
    return lax.complex(*jnp.broadcast_arrays(widened(real), widened(imaginary)))


@rule("polar")
def _polar(out: Out, length: jax.Array, angle: jax.Array) -> jax.Array:
    return _complex(out, length * jnp.cos(angle), length * jnp.sin(angle))


@rule("where")
def _where(out: Out, condition: jax.Array, a: Any, b: Any) -> jax.Array:
    return jnp.where(condition, cast(a, out.dtype), cast(b, out.dtype))


@rule("masked_fill")
def _masked_fill(out: Out, x: jax.Array, mask: jax.Array, value: Any) -> jax.Array:
    return _where(out, mask, value, x)


@rule("hardshrink_backward", "softshrink_backward")
def _shrink_backward(out: Out, grad: jax.Array, x: jax.Array, threshold: float) -> jax.Array:
    return jnp.where(jnp.abs(x) <= threshold, 0, grad)
