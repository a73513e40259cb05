"""Makes a checkpoint save memory.

Its backward pass computes the forward one again. XLA would see that the two are the same, and keep
the first. On a CPU it does so across an `optimization_barrier` too. So what a checkpoint starts
from is made to depend on the latest gradient, by a condition that XLA cannot see is always true.
"""

import jax
import jax.numpy as jnp

from npujax.torch._to_jax.aten.table import is_float
from npujax.torch._to_jax.steps import Source, Value
from npujax.torch._to_jax.tape import Tape


class Delay:
    """It is made when the forward pass is on the tape, and the backward pass is not."""

    def __init__(self, tape: Tape) -> None:
        self.is_recomputing = False
        self._tape, self._forward_steps = tape, len(tape.steps)
        self._delayed: dict[tuple[Value, Value], Value] = {}

    def as_read(self, value: Value) -> Value:
        """What a step of the backward pass takes in its place."""
        is_from_forward = value.step is None or value.step.number < self._forward_steps
        is_activation = is_from_forward and Source.INPUT in value.sources and value.out is not None
        gradient = self._latest_gradient() if self.is_recomputing and is_activation else None
        if gradient is None:
            return value
        if (value, gradient) not in self._delayed:
            self.is_recomputing = False
            (delayed,) = self._tape.add("delay", _after, [value, gradient], [value.out])
            self.is_recomputing = True
            delayed.sources = value.sources  # So that what is recomputed passes for no gradient.
            self._delayed[value, gradient] = delayed
        return self._delayed[value, gradient]

    def _latest_gradient(self) -> Value | None:
        for number in range(len(self._tape.steps) - 1, self._forward_steps - 1, -1):
            for value in self._tape.steps[number].results:
                out = value.out
                is_floats = out is not None and is_float(out.dtype) and 0 not in out.shape
                if Source.COTANGENT in value.sources and is_floats:
                    return value
        return None


def _after(array: jax.Array, gradient: jax.Array) -> list[jax.Array]:
    first = gradient[(0,) * gradient.ndim]
    is_a_float = (first >= 0) | (first < 0) | (first != first)
    return [jnp.where(is_a_float, array, jnp.zeros_like(array))]
