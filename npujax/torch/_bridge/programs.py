"""A `Call` as a JAX function from a flat list of arrays to a tuple of results."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax

from npujax import compat
from npujax._ascend.common.description import ask
from npujax._core.checks import Number
from npujax.torch._bridge.call import Call


def run(
    call: Call, arrays: Sequence[Any], drawn: Mapping[str, Any] | None = None
) -> tuple[Any, ...]:
    """`drawn` has arrays for `seed` and `offset`, if a traced program drew them."""
    if call.pullbacks and not call.uses_saved:
        # These are traced, so that a new value compiles nothing.
        traceable = _number_names(getattr(compat, call.name))
        numbers = {name: float(v) for name, v in call.constants.items() if name in traceable}
        others = {name: value for name, value in call.constants.items() if name not in traceable}
        static = call._replace(constants=others)
        return _gradients(Static(static, repr(static)), {**numbers, **(drawn or {})}, arrays)
    if drawn:
        call = call._replace(constants={**call.constants, **drawn})
    return _from_saved_results(call, arrays) if call.uses_saved else _results(call, arrays)


def update(call: Call, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """For an operator that writes. Its first results are the arrays that it was given to write."""
    computes, arguments = call.operator.execution.computes, call.arguments(arrays)
    if computes and not call.operator.schema.results:
        result = ask(computes, arguments)
    else:
        result = getattr(compat, call.name)(**arguments)
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Static:
    """A call that can be hashed."""

    call: Call = field(compare=False)
    key: str


@cache
def _number_names(f: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(f, eval_str=True).parameters
    return {name for name, p in parameters.items() if p.annotation == Number}


def _results(call: Call, arrays: Sequence[Any]) -> tuple[Any, ...]:
    computes, arguments = call.operator.execution.computes, call.arguments(arrays)
    result = ask(computes, arguments) if computes else getattr(compat, call.name)(**arguments)
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _from_saved_results(call: Call, arrays: Sequence[Any]) -> tuple[Any, ...]:
    assert call.operator.autograd.gradients
    *saved, grad = arrays[len(call.tensor_names) :]
    named = call.arguments(arrays) | dict(zip(call.saved_results.values(), saved, strict=True))
    by_name = ask(call.operator.autograd.gradients, named | {"grad": grad})
    ((_, wanted),) = call.pullbacks
    return tuple(by_name[n] if i in wanted else None for i, n in enumerate(call.tensor_names))


# Under `jit`, what the gradients do not need of the forward pass is not computed again.
@partial(jax.jit, static_argnums=0)
def _gradients(static: Static, numbers: dict[str, Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
    f = partial(_results, static.call._replace(constants={**static.call.constants, **numbers}))
    for used, wanted in static.call.pullbacks:
        f = partial(_pull_back, f, used, wanted)
    return f(arrays)


def _pull_back(
    f: Callable[..., Any], used: Sequence[int], wanted: Sequence[int], arrays: Sequence[Any]
) -> tuple[Any, ...]:
    """From `f`'s inputs and the gradients of its `used` results, those of the `wanted` inputs."""
    count = len(arrays) - len(used)
    inputs, grads = arrays[:count], list(arrays[count:])

    def used_results(moving: dict[int, Any]) -> list[Any]:
        results = f([moving.get(i, array) for i, array in enumerate(inputs)])
        return [results[i] for i in used]

    (gradients,) = jax.vjp(used_results, {i: inputs[i] for i in wanted})[1](grads)
    return tuple(map(gradients.get, range(count)))
