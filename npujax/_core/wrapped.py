"""Arrays that come in a wrapper, such as Flax's `nnx.Param`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Operator = TypeVar("_Operator", bound=Callable[..., Any])


def is_wrapped(value: Any) -> bool:
    return getattr(value, "__jax_array__", None) is not None  # A tracer's is None.


def unwrapped(value: Any) -> Any:
    return value.__jax_array__() if is_wrapped(value) else value


def takes_wrapped_arrays(f: _Operator) -> _Operator:
    """Lets a public operator take whatever `jax.numpy` takes by its `__jax_array__` method."""

    @wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            # This is `is_wrapped`, whose call for each argument would slow a small operator.
            if getattr(value, "__jax_array__", None) is not None:
                named = {name: unwrapped(argument) for name, argument in kwargs.items()}
                return f(*map(unwrapped, args), **named)
        return f(*args, **kwargs)

    return cast(_Operator, call)
