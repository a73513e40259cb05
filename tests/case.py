"""A row of a family's `cases.py`, which feeds the contract, bad-input and sharding tests."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from tests.helpers import normal


@dataclass(eq=False)
class Case:
    f: Callable  # Called with keywords alone.
    exact: Callable  # The same in float64 NumPy.
    shapes: dict[str, str]  # Of each array. "t" is the number of tokens.
    numbers: dict = field(default_factory=dict)  # They may be traced. Each is exact in bfloat16.
    options: dict = field(default_factory=dict)
    scales: dict = field(default_factory=dict)  # For arrays whose values must be small.
    is_tokenwise: bool = True  # Whether a part of the tokens gives that part of the result.

    def __call__(self, *arrays, **changed):
        return self.f(**self.arguments(arrays) | changed)

    def expected(self, *arrays, **changed):
        return self.exact(**self.arguments(arrays) | changed)

    def arguments(self, arrays):
        return dict(zip(self.shapes, arrays, strict=True)) | self.numbers | self.options

    def arrays(self, seed=0, dtype=np.float32, tokens=3):
        arrays = []
        for i, (name, axes) in enumerate(self.shapes.items()):
            shape = tuple(tokens if axis == "t" else int(axis) for axis in axes.split(","))
            values = normal([seed, i], shape, dtype, self.scales.get(name, 1))
            arrays.append(jnp.array(np.abs(values)))
        return arrays
