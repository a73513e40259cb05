"""The dispatch mode that sees each operator below autograd, and puts it on the tape."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._private.operators import (
    OpOverload,
    arguments_by_name,
    name_of,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from npujax.torch._to_jax import decompositions, errors, steps
from npujax.torch._to_jax.arrays import array_of
from npujax.torch._to_jax.aten.draws import DRAWS
from npujax.torch._to_jax.aten.table import RULES, Out
from npujax.torch._to_jax.aten.views import VIEWS
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.steps import Value
from npujax.torch._to_jax.tape import Layout, Tape, memory_of

_aten: Any = torch.ops.aten
_DEVICE_OF = torch.ops.prim.device.default
_READS_VALUES = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_COLLECTIVE = (
    "a collective inside the module is not implemented. Convert the model of one device, and shard"
    " it with JAX"
)
# These read only the shape of their first tensor. So `x.new_ones(2)` is a constant.
_WITHOUT_FIRST = {
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
    *("zero", "fill", "copy", "bernoulli", "geometric"),
    *("uniform", "normal_functional", "random", "exponential"),
}
# Their schemas do not say that they are views.
_OTHER_VIEWS = "_unsafe_view", "set", "resize", "resize_as"
# A decomposition that has come back to its own operator this often has no end.
_MOST_NESTED = 8


class _Operator(NamedTuple):
    """What the recorder needs to know of an overload.

    Attributes:
        name: Under which a table has it, if one does. An overload that writes has that of the one
            that does not.
        targets: The names of the arguments that it writes.
    """

    name: str
    targets: list[str]
    is_view: bool
    has_tensor_results: bool


@cache
def _described(op: OpOverload) -> _Operator:
    schema, name = schema_of(op), name_of(op)
    targets = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    has_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    if op.namespace != "aten":
        return _Operator(str(op), targets, False, has_tensors)
    if targets and name.endswith("_") and not name.endswith("__"):
        name = "normal_functional" if name == "normal_" else name.removesuffix("_")
    elif targets and name.startswith("__i"):
        name = f"__{name.removeprefix('__i')}"
    with_overload = f"{name}.{schema.overload_name or 'default'}"
    if any(with_overload in table for table in (RULES, DRAWS, VIEWS)):
        name = with_overload
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in _OTHER_VIEWS
    return _Operator(name, targets, is_view, has_tensors)


def _out_of(result: Any) -> Out | None:
    return None if result is None else Layout.of(result).out


class Recorder(tracing.DispatchMode):
    """The fake mode must be on below it.

    Attributes:
        handlers: By an operator's name or namespace, what records it first. That takes the
            recorder, the operator and its arguments, and may return `NotImplemented`.
        before_operator: Called for each operator of the module's, and not for its parts.
    """

    supports_higher_order_operators = True  # So that they get this mode's error.

    def __init__(self, tape: Tape, handlers: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.tape, self.handlers = tape, handlers
        self.before_operator: Callable[[], None] = lambda: None
        self._is_paused = False
        self._decomposing: Counter[OpOverload] = Counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Operators then give fake tensors that have no value."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with tracing.without_function_modes():
                yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or op is _DEVICE_OF:
            return op(*args, **(kwargs or {}))
        if not isinstance(op, OpOverload):
            raise RefusalError(f"npujax has no JAX form of {op}", NotImplementedError)
        with tracing.without_function_modes():
            if not self._decomposing.total():
                self.before_operator()
            if op is _aten.lift_fresh.default:  # From `torch.tensor`, so the module may write it.
                return self.tape.new_tensor(self.tape.value_of(args[0]), args[0])
            args, kwargs = tree_map_only(Tensor, self.tape.as_fake, (args, kwargs or {}))
            return self._record(op, args, kwargs)

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if "c10d" in op.namespace:
            raise RefusalError(_COLLECTIVE, NotImplementedError)
        operator = _described(op)
        if handler := self.handlers.get(operator.name) or self.handlers.get(op.namespace):
            result = handler(self, op, *args, **kwargs)
            if result is not NotImplemented:
                return result
        definition = decompositions.definition_of(op)
        if definition and self._decomposing[op] < _MOST_NESTED:
            result = self._through(definition, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if operator.is_view:
            return self._view(op, operator.name, args, kwargs)
        if operator.targets:
            return self._write(op, operator, args, kwargs)
        reads_values = any(tag in op.tags for tag in _READS_VALUES)
        if reads_values and self.tape.is_constant(args, kwargs):
            return self._for_real(op, args, kwargs)
        if reads_values and not operator.has_tensor_results:
            raise RefusalError(errors.NEEDS_A_VALUE)
        result = self._on_fakes(op, args, kwargs)
        if not operator.has_tensor_results:
            return result
        outs = _out_of(result) if isinstance(result, Tensor) else list(map(_out_of, result))
        return self.holding(result, self._values(op, operator.name, outs, args, kwargs))

    def _on_fakes(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """This checks the arguments, and gives the results' shapes, dtypes and strides."""
        try:
            return op(*args, **kwargs)
        except tracing.HAS_NO_SHAPE_RULE:
            self.tape.add(str(op), None, [], [])
            steps.require_rules(self.tape.steps)
            raise

    def _through(self, f: Callable[..., Any], op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Records what `f` calls in place of `op`."""
        self._decomposing[op] += 1
        try:
            with self:
                return f(*args, **kwargs)
        finally:
            self._decomposing[op] -= 1

    def _values(self, op: OpOverload, name: str, outs: Any, args: Any, kwargs: Any) -> Any:
        """Of an operator's results, in the structure of `outs`."""
        tape, label = self.tape, name.partition(".")[0]
        if name in _WITHOUT_FIRST:
            args = None, *args[1:]
        if name in DRAWS:
            if any(isinstance(a, torch.Generator) for a in (*args, *kwargs.values())):
                raise RefusalError("a draw comes from apply's key, so it cannot take a generator")
            return tape.apply(label, DRAWS[name], outs, self.next_key(), *args, **kwargs)
        if name in RULES:
            return tape.apply(label, RULES[name], outs, *args, **kwargs)
        decomposition = decompositions.decomposition_of(op)
        parts = NotImplemented
        if decomposition and self._decomposing[op] < _MOST_NESTED:
            parts = self._through(decomposition, op, args, kwargs)
        if parts is NotImplemented:
            if torch.Tag.nondeterministic_seeded in op.tags or not tape.is_constant(args, kwargs):
                return tape.apply(str(op), None, outs, *args, **kwargs)
            parts = self._for_real(op, args, kwargs)
        if isinstance(outs, Out):
            return self._as(outs, parts)
        return [out and self._as(out, part) for out, part in zip(outs, parts, strict=True)]

    def _as(self, out: Out, part: Tensor | None) -> Value:
        """A decomposition's result may differ in dtype, in axes of 1, or by being left out."""
        if part is None or 0 in out.shape:
            return self.tape.apply("zeros", RULES["zeros"], out)
        value = self.tape.value_of(part)
        if value.out == out:
            return value
        return self.tape.apply("view", VIEWS["view"].read, out, value)

    def holding(self, result: Any, values: Any) -> Any:
        """Fake results, each with its value, in a storage of its own."""
        if isinstance(result, list | tuple):
            held = [self.holding(*pair) for pair in zip(result, values, strict=True)]
            return held if isinstance(result, list) else tuple(held)
        if result is None:
            return None
        if memory_of(result):
            return self.tape.new_tensor(values, result)
        self.tape.hold(result, values)
        return result

    def _view(self, op: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        parent = Layout.of(args[0])
        result = op(*args, **kwargs)
        if name.startswith("resize"):
            self.tape.resized(result)
        elif isinstance(result, Tensor) and not memory_of(result):
            if result.numel():  # Otherwise it is `set_()`, which gives a new and empty storage.
                raise RefusalError(f"npujax has no JAX form of {op}", NotImplementedError)
            self.tape.hold(result, self._as(Layout.of(result).out, None))
        elif name in VIEWS:
            self.tape.add_view(result, parent, name, args[1:])
        return result

    def _write(self, op: OpOverload, operator: _Operator, args: Any, kwargs: Any) -> Any:
        schema = schema_of(op)
        by_name = arguments_by_name(schema, args, kwargs)
        targets = tree_leaves([by_name[name] for name in operator.targets])
        others = {name: value for name, value in kwargs.items() if name not in operator.targets}
        is_in_place = operator.targets == [schema.arguments[0].name]
        if is_in_place and (operator.name in RULES or operator.name in DRAWS):
            result = self._on_fakes(op, args, kwargs)
            new = self._values(op, operator.name, _out_of(args[0]), args, kwargs)
            self.tape.write(args[0], new)
            return result
        functional = getattr(_aten, operator.name.partition(".")[0], None)
        are_outs = all(name in kwargs for name in operator.targets)
        if op.namespace != "aten" or not functional or not (is_in_place or are_outs):
            outs = list(map(_out_of, targets))
            missing = self.tape.apply(str(op), None, outs, *args, **kwargs)
            for target, value in zip(targets, missing, strict=True):
                self.tape.write(target, value)
            return self._on_fakes(op, args, kwargs)

        def compute_and_copy(*args: Any, **kwargs: Any) -> None:
            results = tree_leaves(functional(*args, **kwargs))
            for target, result in zip(targets, results, strict=True):
                (target if is_in_place else target.resize_(result.shape)).copy_(result)

        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(args)):  # It is a factory.
            others |= {"dtype": targets[0].dtype, "device": targets[0].device}
        self._through(compute_and_copy, op, args, others)
        return None if not schema.returns else targets[0] if len(targets) == 1 else tuple(targets)

    def _for_real(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Runs an operator whose tensors are all constants."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        args, kwargs = tree_map_only(Tensor, self.tape.as_real, (args, kwargs))
        with tracing.on_real_tensors():
            result = op(*args, **kwargs)

        def as_constant(real: Tensor) -> Tensor:
            with tracing.on_real_tensors():
                array, like = array_of(real), real.to(tensors[0].device if tensors else real.device)
            return self.tape.new_tensor(self.tape.constant(array), like)

        return tree_map_only(Tensor, as_constant, result)

    def next_key(self) -> Value:
        """Each draw has a number from PyTorch's generator, which a checkpoint winds back."""
        with tracing.on_real_tensors():
            number = int(torch.randint(2**32, (), device="cpu"))

        def folded(key: jax.Array) -> list[jax.Array]:
            return [jax.random.fold_in(key, jnp.uint32(number))]

        (key,) = self.tape.add("key", folded, [self.tape.key], [None], [number])
        self.tape.steps[-1].line = errors.current_line()
        return key
