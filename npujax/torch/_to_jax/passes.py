"""The forward and the backward pass of one call, as jitted functions of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from npujax._core.spoiling import spoiled
from npujax.torch._to_jax import steps, wide
from npujax.torch._to_jax.steps import Step, Value
from npujax.torch._to_jax.tracing import Program

Arrays = Sequence[Any]
# Traces the same call again, with a backward pass from the outputs at these places.
Retrace = Callable[[tuple[int, ...]], Program]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Input:
    """It stands for an input among the results of `jit`, which would copy the array."""

    place: int


class Results(NamedTuple):
    outputs: list[Any]
    written: dict[int, Any]  # The new arrays of the inputs, by their places.
    saved: dict[int, Any]  # For the backward pass, by their positions in `Program.traced`.


class Passes:
    """Without `retrace` there is no backward pass, and nothing is saved for one."""

    def __init__(
        self, program: Program, retrace: Retrace | None, *, gives_written: bool = False
    ) -> None:
        self.program, self._retrace = program, retrace
        self._written = program.written if gives_written else {}
        results = [*program.outputs, *self._written.values(), program.has_failed]
        self._steps = steps.steps_for(filter(None, results))
        steps.require_rules(self._steps)
        self.draws = any(step.name == "key" for step in self._steps)
        self._jitted = jax.jit(self._forward, inline=True)
        self._backwards: dict[tuple[int, ...], Backward] = {}

    def forward(self, inputs: Arrays, key: Any) -> Results:
        _require_key(self._steps, key)
        results, overflows = self._jitted(inputs, key)
        outputs = [
            inputs[x.place] if isinstance(x, _Input) else wide.unless_overflowed(x, overflow)
            for x, overflow in zip(results.outputs, overflows, strict=True)
        ]
        return results._replace(outputs=outputs)

    def _forward(self, inputs: Arrays, key: Any) -> tuple[Results, list[Any]]:
        program = self.program
        arrays = _arrays_of(program.inputs, inputs) | {program.key: key}
        steps.run(self._steps, arrays)
        has_failed = arrays[program.has_failed] if program.has_failed else None
        places = {id(arrays[value]): place for place, value in enumerate(program.inputs)}

        def output(value: Value) -> Any:
            if value.step is None:
                return _Input(places[id(arrays[value])])
            return spoiled(wide.narrowed(arrays[value]), has_failed)

        def overflow(value: Value) -> Any:
            is_checked = value.is_wide and steps.may_overflow(value)
            return wide.overflows(arrays[value]) if is_checked else None

        def kept(array: Any) -> Any:
            return _Input(places[id(array)]) if id(array) in places else wide.packed(array)

        # What is held, but was not needed, is computed in the backward pass if that reads it.
        saved = {i: program.traced[i] for i in program.saved if self._retrace}
        results = Results(
            outputs=list(map(output, program.outputs)),
            written={place: wide.narrowed(arrays[v]) for place, v in self._written.items()},
            saved={i: jax.tree.map(kept, arrays[v]) for i, v in saved.items() if v in arrays},
        )
        return results, list(map(overflow, program.outputs))

    def backward(self, used: tuple[int, ...]) -> "Backward":
        """From the outputs at those places."""
        if used not in self._backwards:
            assert self._retrace
            program = self._retrace(used)
            if program.outline != self.program.outline:
                raise RuntimeError(
                    "the module computed something else when it was traced again for its gradients."
                    " It must not depend on a global, a clock or a counter that has since changed"
                )
            computed = {value for step in self._steps for value in step.results}
            saved = [i for i in self.program.saved if self.program.traced[i] in computed]
            self._backwards[used] = Backward(program, saved)
        return self._backwards[used]


class Backward:
    def __init__(self, program: Program, saved: Sequence[int]) -> None:
        self._program = program
        known = {program.traced[position] for position in saved}
        results = [*program.gradients.values(), program.has_failed]
        self._steps = steps.steps_for(filter(None, results), known.__contains__)
        steps.require_rules(self._steps)
        self._read = {*results, *(value for step in self._steps for value in step.operands)}
        self._jitted = jax.jit(self._gradients, inline=True)

    def inputs_read(self, saved: dict[int, Any]) -> set[int]:
        """Their places."""
        program = self._program
        items = [item for i, item in saved.items() if program.traced[i] in self._read]
        stand_ins = filter(_is_stored, jax.tree.leaves(items, _is_stored))
        directly = {place for place, value in enumerate(program.inputs) if value in self._read}
        return directly | {item.place for item in stand_ins if isinstance(item, _Input)}

    def __call__(self, inputs: Arrays, key: Any, saved: Any, cotangents: Arrays) -> dict[int, Any]:
        """The gradients, by the places of the inputs."""
        _require_key(self._steps, key)
        return self._jitted(inputs, key, saved, cotangents)

    def _gradients(self, inputs: Arrays, key: Any, saved: Any, cotangents: Arrays) -> Any:
        program = self._program
        arrays = _arrays_of(program.inputs, inputs) | _arrays_of(program.cotangents, cotangents)
        arrays[program.key] = key

        def restored(item: Any) -> Any:
            is_input = isinstance(item, _Input)
            return arrays[program.inputs[item.place]] if is_input else wide.unpacked(item)

        for position, item in saved.items():
            if program.traced[position] in self._read:
                arrays[program.traced[position]] = jax.tree.map(restored, item, is_leaf=_is_stored)
        steps.run(self._steps, arrays)
        has_failed = arrays[program.has_failed] if program.has_failed else None
        gradients = {place: wide.narrowed(arrays[v]) for place, v in program.gradients.items()}
        return {place: spoiled(array, has_failed) for place, array in gradients.items()}


def _is_stored(item: Any) -> bool:
    return isinstance(item, _Input | wide.Packed)


def _arrays_of(values: Sequence[Value], arrays: Arrays) -> dict[Value, Any]:
    pairs = zip(values, arrays, strict=True)
    return {value: wide.widened(array, value.out.dtype) for value, array in pairs if value.out}


def _require_key(needed: Sequence[Step], key: Any) -> None:
    draw = None if key is not None else next((s for s in needed if s.name == "key"), None)
    if draw:
        raise ValueError(
            "the module draws random numbers, so apply needs key=, such as jax.random.key(0)."
            f" If that is dropout which you do not want, call module.eval(){draw.line}"
        )
