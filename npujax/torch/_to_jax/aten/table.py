"""The table of rules, and what its topics share.

A *rule* takes `out`, and then the operator's own arguments, with arrays for its tensors. `out` is
the shape and dtype that PyTorch gives the result, or a list of them if there are several. A rule's
result is cast to that dtype, so it may be wider. PyTorch has already checked the arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

# By an operator's name, such as "add", or by that of one overload, such as "max.other".
RULES: dict[str, Rule] = {}


class Out(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def rule(*names: str) -> Callable[[_Rule], _Rule]:
    def register(f: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names, f))
        return f

    return register


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def wide_dtype(dtype: Any) -> np.dtype:
    """PyTorch computes on narrow floats in float32, and rounds once."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def widened(x: jax.Array) -> jax.Array:
    return x.astype(wide_dtype(x.dtype))


def cast(value: Any, dtype: Any) -> Any:
    """An array or a Python number in `dtype`. Complex numbers lose their imaginary part."""
    if not isinstance(value, jax.Array):
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(value).astype(dtype)
    if jnp.iscomplexobj(value) and np.dtype(dtype).kind not in "bc":
        value = value.real
    return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)


def along(dim: int, index: Any) -> tuple[Any, ...]:
    """What indexes axis `dim` by `index`, and keeps the other axes whole."""
    whole = (slice(None),)
    return (*whole * dim, index) if dim >= 0 else (..., index, *whole * (-dim - 1))
