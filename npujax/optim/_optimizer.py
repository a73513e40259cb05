"""The object that a user holds: an optax transform with `step`, which shows how it was made."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

import numpy as np
import optax

_Settings = ParamSpec("_Settings")


class Optimizer(optax.GradientTransformationExtraArgs):
    """optax's pair `(init, update)`, with `step` beside it."""

    step: Callable[..., tuple[Any, Any]]
    _made_by: partial | None = None  # A copy from `_replace` has neither this nor `step`.

    def __repr__(self) -> str:
        if self._made_by is None:
            return super().__repr__()
        make = self._made_by.func
        settings = inspect.signature(make).bind(*self._made_by.args, **self._made_by.keywords)
        settings.apply_defaults()
        shown = (f"{name}={_shown(value)}" for name, value in settings.arguments.items())
        return f"{make.__name__}({', '.join(shown)})"


def shows_its_settings(make: Callable[_Settings, Optimizer]) -> Callable[_Settings, Optimizer]:
    @wraps(make)
    def make_and_record(*args: _Settings.args, **kwargs: _Settings.kwargs) -> Optimizer:
        optimizer = make(*args, **kwargs)
        optimizer._made_by = partial(make, *args, **kwargs)
        return optimizer

    return make_and_record


def _shown(value: Any) -> str:
    if inspect.isfunction(value):
        # The function that made a schedule says more than the schedule's own name, "schedule".
        return f"<function {value.__qualname__.removesuffix('.<locals>.schedule')}>"
    if inspect.isclass(value):
        return value.__name__
    return str(value) if isinstance(value, np.number | np.dtype) else repr(value)
