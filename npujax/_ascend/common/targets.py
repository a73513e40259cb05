"""What one call of `compat` is given to write, beyond the arrays that its operator can write.

An operator writes a `jax.Ref` or a NumPy array, and returns the new value of a `jax.Array`. Its
first results are those of its targets, in the order of its arguments.
"""

from itertools import combinations
from types import FrameType
from typing import Any

import jax
import numpy as np

from npujax._ascend.common.caller import discards_result
from npujax._core import checks
from npujax._core.wrapped import is_wrapped, unwrapped


class Targets:
    """The written arguments of a call. A list of them, as `out` is, counts for each of its items.

    The call is *futile* if a target is a `jax.Array` and the caller throws the results away.
    """

    def __init__(self, arguments: dict[str, Any], caller: FrameType | None) -> None:
        self._named: dict[str, Any] = {}
        for name, value in arguments.items():
            if isinstance(value, list | tuple):
                self._named |= {f"{name}[{i}]": item for i, item in enumerate(value)}
            else:
                self._named[name] = value
        self._variables = {name: t for name, t in self._named.items() if _is_variable(t)}
        self._immutable = [name for name, t in self._named.items() if _is_immutable(t)]
        self._is_futile = bool(self._immutable and caller and discards_result(caller))
        if self._variables:
            self._check_variables()

    def _check_variables(self) -> None:
        for (name, a), (other, b) in combinations(self._variables.items(), 2):
            if a is b:
                raise ValueError(f"{name} and {other} are written in place, but share memory")
        # Flax refuses to write a variable from inside a transformation that it was not passed to.
        # The operator writes the other targets first, so that refusal must be found out now.
        if len(self._variables) < len(self._named):
            for variable in self._variables.values():
                variable[...] = variable[...]

    def for_operator(self, argument: Any) -> Any:
        """A written argument as the operator is to get it."""
        if isinstance(argument, list | tuple):
            return [self._for_operator(item) for item in argument]
        return self._for_operator(argument)

    def _for_operator(self, target: Any) -> Any:
        target = unwrapped(target) if _is_variable(target) else target
        # A futile call still runs, on copies, so that a wrong argument gets its own error.
        return _copied(target) if self._is_futile else target

    def finish(self, operator: str, results: Any) -> Any:
        """The caller's results, once the variables hold theirs."""
        if self._is_futile:
            name = self._immutable[0]
            raise TypeError(
                f"{name} is a jax.Array, which {operator} cannot write in place, and the call's"
                " result is thrown away, so the update would be lost. Either make each array that"
                " it writes with jax.new_ref, or use assignment to keep the arrays that it returns"
            )
        if not self._variables:
            return results
        returned = list(results) if isinstance(results, tuple) else [results]
        for i, (name, target) in enumerate(self._named.items()):
            if name in self._variables:
                target[...] = returned[i]
                returned[i] = target
        return tuple(returned) if isinstance(results, tuple) else returned[0]


def _is_variable(target: Any) -> bool:
    """Whether it holds an array that can be replaced, as Flax's `nnx.Param` does."""
    return is_wrapped(target) and hasattr(type(target), "__setitem__")


def _is_immutable(target: Any) -> bool:
    return isinstance(target, jax.Array) and checks.is_array(target)


def _copied(target: Any) -> Any:
    if isinstance(target, np.ndarray):
        return target.copy()
    return target[...] if isinstance(target, jax.Ref) else target
