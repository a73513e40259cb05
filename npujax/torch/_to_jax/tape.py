"""Writes steps down, and knows the value of each fake tensor.

A tensor's value belongs to its storage, as in PyTorch. So views and writes mean what they do there,
though no step writes: a write to a view gives the storage a new value, from which every view is
then read again.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._private.operators import tree_flatten, tree_leaves
from npujax.torch._to_jax import errors, numbers, steps
from npujax.torch._to_jax.arrays import array_of, numpy_dtype, overlap, tensor_of
from npujax.torch._to_jax.aten import views
from npujax.torch._to_jax.aten.table import Out, Rule
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.steps import CONSTANT, Compute, Source, Step, Value

_NOT_REGISTERED = (
    "the module writes a tensor that is neither its parameter nor its buffer, so the write would"
    " be lost. Register the tensor with register_buffer"
)
_A_VIEW_OF_STATE = (
    "the module reads a parameter or a buffer through a view that it made earlier, which would keep"
    " the old values. Make the view in forward"
)
_LEFT_BEHIND = (
    "the module reads a tensor that has no values. If an earlier call left it in an attribute or"
    " a global, that state would be lost between calls: keep it in a buffer, or return it"
)


class Layout(NamedTuple):
    """Two tensors of one storage that have the same layout have the same value."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: Any  # SymPy's formula, for a view at a traced index.
    dtype: torch.dtype
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise RefusalError(
                "JAX has no sparse, nested or quantized tensors", NotImplementedError
            )
        shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if not all(type(size) is int for size in shape):
            raise RefusalError(errors.NEEDS_A_SHAPE)
        offset = offset if type(offset) is int else tracing.formula_of(offset)
        return cls(shape, strides, offset, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    @property
    def out(self) -> Out:
        return Out(self.shape, numpy_dtype(self.dtype))

    @property
    def strided(self) -> tuple[Any, ...]:
        if type(self.offset) is not int:
            raise RefusalError(errors.NEEDS_A_VALUE)
        return self.shape, self.strides, self.offset


class View(NamedTuple):
    parent: Layout
    name: str
    arguments: Sequence[Any]


@dataclass(eq=False)
class Memory:
    """What one storage holds.

    Attributes:
        base: The layout of `value`.
        read: The values of the views that have been read since the last write.
        refusal: Why it may not be written, if it may not.
    """

    base: Layout
    value: Value
    refusal: str | None = None
    views: dict[Layout, View] = field(default_factory=dict)
    read: dict[Layout, Value] = field(default_factory=dict)


def memory_of(tensor: Tensor) -> Memory | None:
    return getattr(tensor.untyped_storage(), "traced_memory", None)


@contextmanager
def _here_and_now() -> Iterator[None]:
    """JAX computes at once and on the CPU, whatever it is tracing and for whichever devices."""
    with (
        jax.core.eval_context(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.default_device("cpu"),
        jax.enable_x64(),
    ):
        yield


class Tape:
    """Its methods are for code that runs below the recorder, or while that is paused.

    `state` has the module's own tensors, for which traced ones stand.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        self._state = state
        self.fake_mode = tracing.new_fake_mode()
        self.steps: list[Step] = []
        self.key = Value(None, Source.KEY)
        self.memories: weakref.WeakSet[Memory] = weakref.WeakSet()  # Those that a tensor still has.
        self.write_count = 0
        self.numbers: dict[Value, Any] = {}  # What `.item()` has given.
        self.symbols: dict[Any, Value] = {}  # The values of SymPy's symbols in those.
        self.conditions: list[Value] = []  # What the module asserts.
        self._constants: dict[tuple[int, int], tuple[Tensor, Value]] = {}
        self._evaluated: dict[Value, Any] = {}
        self.as_read: Callable[[Value], Value] = lambda value: value  # See `checkpoints.py`.

    def add(
        self,
        name: str,
        compute: Compute | None,
        operands: Sequence[Value],
        outs: Sequence[Out | None],
        options: Sequence[Any] = (),
    ) -> list[Value]:
        operands = list(map(self.as_read, operands))
        step = Step(len(self.steps), name, compute, operands, options)
        sources = CONSTANT
        for operand in operands:
            sources |= operand.sources
        step.results = [Value(out, sources, step) for out in outs]
        step.is_wide = any(value.is_wide for value in (*operands, *step.results))
        if compute is None:
            step.line = errors.current_line()
        self.steps.append(step)
        return list(step.results)

    def apply(self, name: str, rule: Rule | None, out: Any, *args: Any, **kwargs: Any) -> Any:
        """Adds a rule's step. The arguments may hold values, tensors and traced numbers.

        It gives a value for each `Out` in `out`, or None where that has None.
        """
        leaves, tree = tree_flatten((args, kwargs))
        leaves = list(map(self._as_operand, leaves))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Value)]
        has_one = isinstance(out, Out)
        outs = [out] if has_one else out

        def compute(*arrays: Any) -> list[Any]:
            assert rule
            given = dict(zip(places, arrays, strict=True))
            args, kwargs = tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            results = [rule(out, *args, **kwargs)] if has_one else rule(out, *args, **kwargs)
            return [result for result, own in zip(results, outs, strict=True) if own]

        operands = [leaves[i] for i in places]
        options = [leaf for leaf in leaves if not isinstance(leaf, Value)]
        values = iter(self.add(name, rule and compute, operands, list(filter(None, outs)), options))
        return next(values) if has_one else [own and next(values) for own in outs]

    def _as_operand(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.value_of(leaf)
        if isinstance(leaf, numbers.TRACED):
            return self.value_of_formula(tracing.formula_of(leaf), numbers.dtype_of(leaf))
        return leaf

    def value_of_formula(self, formula: Any, dtype: np.dtype) -> Any:
        """A Python number, if it has no symbol."""
        symbols = sorted(formula.free_symbols, key=str)
        if not symbols:
            return dtype.type(formula).item()
        if any(symbol not in self.symbols for symbol in symbols):
            raise RefusalError(errors.NEEDS_A_SHAPE)
        operands = [self.symbols[symbol] for symbol in symbols]
        (value,) = self.add(
            "number", numbers.computing(formula, symbols), operands, [Out((), dtype)]
        )
        assert value.step
        value.step.is_wide = True  # As Python's numbers are.
        return value

    def constant(self, array: np.ndarray) -> Value:
        (value,) = self.add("constant", lambda: [array], [], [Out(array.shape, array.dtype)])
        return value

    # Tensors and their memory.

    def new_tensor(self, value: Value, like: Tensor, refusal: str | None = None) -> Tensor:
        layout = Layout.of(like)
        with self.fake_mode:
            fake = torch.ops.aten.empty_strided(*layout[:2], dtype=like.dtype, device=like.device)
        self.hold(fake, value, refusal)
        return fake

    def hold(self, fake: Tensor, value: Value, refusal: str | None = None) -> None:
        """`fake` must have a storage of its own."""
        memory = Memory(Layout.of(fake), value, refusal)
        fake.untyped_storage().traced_memory = memory  # type: ignore[attr-defined]
        self.memories.add(memory)

    def as_fake(self, tensor: Tensor) -> Tensor:
        """A real tensor is a constant."""
        if isinstance(tensor, tracing.FakeTensor) and tensor.fake_mode is self.fake_mode:
            return tensor
        if tensor.is_meta or isinstance(tensor, tracing.FakeTensor):
            raise RefusalError(_LEFT_BEHIND)
        Layout.of(tensor)
        identity = id(tensor), tracing.version_of(tensor)
        if identity not in self._constants:
            with tracing.on_real_tensors():
                if any(overlap(tensor, own) for own in self._state):
                    raise RefusalError(_A_VIEW_OF_STATE)
                self._constants[identity] = tensor, self.constant(array_of(tensor).copy())
        return self.new_tensor(self._constants[identity][1], tensor, _NOT_REGISTERED)

    def _memory(self, fake: Tensor) -> Memory:
        memory = memory_of(fake)
        assert memory, "a tensor was made behind the recorder's back"
        return memory

    def value_of(self, tensor: Tensor) -> Value:
        fake = self.as_fake(tensor)
        return self._read(self._memory(fake), Layout.of(fake))

    def is_constant(self, *trees: Any) -> bool:
        operands = map(self._as_operand, tree_leaves(trees))
        return not any(isinstance(value, Value) and value.sources for value in operands)

    def add_view(self, view: Tensor, parent: Layout, name: str, arguments: Sequence[Any]) -> None:
        memory, layout = self._memory(view), Layout.of(view)
        if layout not in (memory.base, parent):
            arguments = [self._as_operand(argument) for argument in arguments]
            if not self._descends_from(memory, parent, layout):
                memory.views.setdefault(layout, View(parent, name, arguments))

    def _descends_from(self, memory: Memory, layout: Layout, ancestor: Layout) -> bool:
        while layout != ancestor and layout in memory.views:
            layout = memory.views[layout].parent
        return layout == ancestor

    def _read(self, memory: Memory, layout: Layout) -> Value:
        if layout == memory.base:
            return memory.value
        if layout not in memory.read:
            if layout in memory.views:
                parent, name, arguments = memory.views[layout]
                operands = self._read(memory, parent), *arguments
                value = self.apply(name, views.VIEWS[name].read, layout.out, *operands)
            else:
                operands = memory.value, *self._strides(memory, layout)
                value = self.apply("as_strided", views.read_by_strides, layout.out, *operands)
            memory.read[layout] = value
        return memory.read[layout]

    def _strides(self, memory: Memory, layout: Layout) -> tuple[Any, Any]:
        if layout[3:] != memory.base[3:]:
            message = "a strided view of memory that has another dtype is not implemented"
            raise RefusalError(message, NotImplementedError)
        return memory.base.strided, layout.strided

    def write(self, tensor: Tensor, new: Value) -> None:
        memory, layout = self._memory(tensor), Layout.of(tensor)
        if memory.refusal:
            raise RefusalError(memory.refusal, ValueError)
        if views.Strided(*layout[:2], 0).extent > 0:
            memory.value = self._written(memory, layout, new)
        memory.read = {layout: new}
        self.write_count += 1

    def _written(self, memory: Memory, layout: Layout, new: Value) -> Value:
        """The base's value, once the view holds `new`."""
        operands: tuple[Any, ...]
        chain, link = [], layout
        while link in memory.views and views.VIEWS[memory.views[link].name].write:
            chain.append(memory.views[link])
            link = chain[-1].parent
        if link != memory.base:
            operands = memory.value, new, *self._strides(memory, layout)
            return self.apply(
                "write as_strided", views.write_by_strides, memory.base.out, *operands
            )
        for parent, name, arguments in chain:
            operands = self._read(memory, parent), new, *arguments
            new = self.apply(f"write {name}", views.VIEWS[name].write, parent.out, *operands)
        return new

    def resized(self, tensor: Tensor) -> None:
        """After `resize_`, which may have taken the tensor past the end of its base."""
        memory, layout = self._memory(tensor), Layout.of(tensor)
        extents = [views.Strided(*each.strided).extent for each in (layout, memory.base)]
        if extents[0] > extents[1]:
            if memory.refusal:
                raise RefusalError(memory.refusal, ValueError)
            whole = layout._replace(shape=(extents[0],), strides=(1,), offset=0)
            memory.value, memory.base = self._read(memory, whole), whole
            memory.views, memory.read = {}, {}

    # What is known while tracing.

    def can_evaluate(self, value: Value) -> bool:
        return all(step.compute for step in steps.steps_for([value]))

    def evaluated(self, value: Value, given: dict[Value, Tensor] | None = None) -> np.ndarray:
        """The array of a constant, or of a value that depends only on those that are given."""
        arrays = self._evaluated
        needed = steps.steps_for([value], arrays.__contains__)
        steps.require_rules(needed)
        with tracing.on_real_tensors(), _here_and_now():
            given, read = given or {}, {value, *(v for step in needed for v in step.operands)}
            arrays = arrays | {v: jnp.array(array_of(given[v])) for v in read if v in given}
            steps.run(needed, arrays)
        if not value.sources:
            self._evaluated[value] = arrays[value]
        return np.asarray(arrays[value])

    def as_real(self, fake: Tensor, given: dict[Value, Tensor] | None = None) -> Tensor:
        """On the CPU. A view is cut from its base here, so that a loop compiles nothing."""
        memory, layout = self._memory(fake), Layout.of(fake)
        is_cut = layout[3:] == memory.base[3:] and type(layout.offset) is int
        is_cut = is_cut and views.Strided(*memory.base.strided).is_plain
        array = self.evaluated(memory.value if is_cut else self._read(memory, layout), given)
        with tracing.on_real_tensors():
            real = tensor_of(array)
            return real.as_strided(*layout.strided).clone() if is_cut else real
