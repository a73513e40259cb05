"""A call and what is expected of it, which feeds the tests that hold for every operator."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from npujax import reference
from npujax._ascend.common.out import written_names
from npujax._core.calls import TINY
from npujax._ops import example_calls
from tests.helpers import floats_of, normal

CALLS = example_calls(TINY)


@dataclass(eq=False)
class Case:
    f: Callable  # Called with keywords alone.
    exact: Callable  # The same in float64 NumPy.
    shapes: dict[str, str]  # Of each array. "t" is the number of tokens.
    numbers: dict = field(default_factory=dict)  # They may be traced. Each is exact in bfloat16.
    options: dict = field(default_factory=dict)
    scales: dict = field(default_factory=dict)  # For arrays whose values must be small.
    per_token: dict = field(default_factory=dict)  # Integers, as functions of the tokens' numbers.
    positive: tuple[str, ...] = ()  # The arrays that must not hold a negative number.
    is_tokenwise: bool = True  # Whether a part of the tokens gives that part of the result.
    takes_any_shape: bool = False  # Whether its first array may have any shape at all.
    updates: bool = False  # Whether its results are the next values of its first arrays.
    forward_kernels: tuple[str, ...] = ()  # The names of the C++ kernels that it calls.
    backward_kernels: tuple[str, ...] = ()  # Those that its gradient adds.
    same_rule_as: str | None = None  # The operator whose gradient rule it shares.

    @property
    def writes(self):
        """Whether it is one of Ascend's operators that write in place."""
        return bool(written_names(self.f))

    def __call__(self, /, *arrays, **changed):
        return self.f(**self.arguments(arrays) | changed)

    def floats(self, /, *arrays, **changed):
        """The results that have a gradient."""
        return floats_of(self(*arrays, **changed))

    def expected(self, /, *arrays, **changed):
        given = self.arguments(arrays) | changed
        return self.exact(**self.defaults() | given)

    def defaults(self):
        parameters = inspect.signature(self.f).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    def arguments(self, arrays):
        named = dict(zip(self.shapes, arrays, strict=True))
        if self.per_token:
            count = arrays[0].shape[0]
            tokens = (np if isinstance(count, int) else jnp).arange(count, dtype=np.int32)
            named |= {name: integers(tokens) for name, integers in self.per_token.items()}
        return named | self.numbers | self.options

    def arrays(self, seed=0, dtype=np.float32, tokens=3):
        arrays = []
        for i, (name, axes) in enumerate(self.shapes.items()):
            shape = tuple(tokens if axis == "t" else int(axis) for axis in axes.split(","))
            values = normal([seed, i], shape, dtype, self.scales.get(name, 1))
            arrays.append(jnp.array(np.abs(values) if name in self.positive else values))
        return arrays


def of_call(name, ignoring=(), **expectations):
    """The operator's row of the table of calls. Its reference lacks the arguments in `ignoring`."""
    call = CALLS[name]

    def exact(**arguments):
        return getattr(reference, call.f.__name__)(
            **{k: a for k, a in arguments.items() if k not in ignoring}
        )

    shared = "f", "numbers", "options", "scales", "per_token", "positive", "updates"
    fields = {key: getattr(call, key) for key in shared}
    shapes = {key: ",".join(map(str, axes)) for key, axes in call.shapes.items()}
    return Case(**fields | {"shapes": shapes, "exact": exact} | expectations)
