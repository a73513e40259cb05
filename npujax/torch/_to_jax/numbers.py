"""Arithmetic on the numbers of `.item()`, which PyTorch keeps as SymPy's formulas."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from npujax.torch._to_jax.errors import RefusalError

TRACED = torch.SymInt, torch.SymFloat, torch.SymBool
_UNARY = "sqrt", "exp", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh"


def _folded(f: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: reduce(f, terms)


def _to_int(rounded: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: rounded(x).astype(int)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(jnp.maximum),
    "Min": _folded(jnp.minimum),
    "And": _folded(jnp.logical_and),
    "Or": _folded(jnp.logical_or),
    "Not": jnp.logical_not,
    "Abs": jnp.abs,
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], jnp.power),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], jnp.divide),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], jnp.floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], jnp.remainder),
    "ToFloat": lambda x: jnp.asarray(x, float),
    "TruncToInt": _to_int(jnp.trunc),
    "FloorToInt": _to_int(jnp.floor),
    "CeilToInt": _to_int(jnp.ceil),
    "RoundToInt": _to_int(jnp.round),
    "Equality": jnp.equal,
    "Unequality": jnp.not_equal,
    "LessThan": jnp.less_equal,
    "GreaterThan": jnp.greater_equal,
    "StrictLessThan": jnp.less,
    "StrictGreaterThan": jnp.greater,
    **{f"OpaqueUnaryFn_{name}": getattr(jnp, name) for name in _UNARY},
}


def dtype_of(number: Any) -> np.dtype:
    if isinstance(number, torch.SymBool):
        return np.dtype(bool)
    return np.dtype(np.int64 if isinstance(number, torch.SymInt) else np.float64)


def computing(formula: Any, symbols: Sequence[Any]) -> Callable[..., list[Any]]:
    """A step's function, from the arrays of the symbols."""
    f = _function_of(formula)

    def compute(*arrays: Any) -> list[Any]:
        numbers = [a.astype(float if jnp.issubdtype(a, jnp.floating) else int) for a in arrays]
        return [f(dict(zip(symbols, (number.reshape(()) for number in numbers), strict=True)))]

    return compute


def _function_of(formula: Any) -> Callable[[dict[Any, Any]], Any]:
    if formula.is_Symbol:
        return lambda by_symbol: by_symbol[formula]
    if formula.is_Number:
        return lambda by_symbol: int(formula) if formula.is_Integer else float(formula)
    name = type(formula).__name__
    if name not in _BY_NAME:
        message = f"{name} of a number from .item() is not implemented. Compute it on the tensor"
        raise RefusalError(message, NotImplementedError)
    terms = list(map(_function_of, formula.args))
    return lambda by_symbol: _BY_NAME[name](*(term(by_symbol) for term in terms))
