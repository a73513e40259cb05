"""Runs a function of tensors, and PyTorch's backward pass through it, and keeps their steps."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from npujax.torch._private import tracing
from npujax.torch._to_jax import ascend, errors, isolation
from npujax.torch._to_jax.aten.table import Out
from npujax.torch._to_jax.checkpoints import Delay
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.functions import Functions
from npujax.torch._to_jax.history import History, PlainAutogradError
from npujax.torch._to_jax.kernels import Kernels
from npujax.torch._to_jax.recorder import Recorder
from npujax.torch._to_jax.special_cases import SPECIAL_CASES
from npujax.torch._to_jax.steps import CONSTANT, Source, Value
from npujax.torch._to_jax.tape import Layout, Tape, memory_of

# PyTorch's generator, and a module that is being traced, belong to the whole process.
LOCK = threading.RLock()
_WRITTEN_TOO_LATE = "the backward pass writes a buffer or an input, and can return only gradients"


class Given(NamedTuple):
    """One of the function's tensors.

    Attributes:
        like: A tensor of its shape, dtype and strides, which may have no values.
        refusal: Why the function may not write it, if it may not.
        original: The module's tensor, for which it stands.
        may_move: Whether the caller would trace again with it on `npu`.
    """

    like: Tensor
    device: torch.device
    source: Source
    requires_grad: bool
    refusal: str | None = None
    original: Tensor | None = None
    may_move: bool = False


class Returned(NamedTuple):
    """The tracer empties the list, so that only autograd keeps any of its tensors."""

    outputs: list[Tensor]
    description: Any  # Of the result. It holds no tensor.


# It is a context manager, since a checkpoint runs the module's code again in the backward pass.
Function = Callable[[list[Tensor]], AbstractContextManager[Returned]]


@dataclass
class Program:
    """The steps of a call. A *place* is a position among the inputs, or among the outputs.

    Attributes:
        differentiable: The places of the outputs that have a gradient.
        written: The last value of each input that is written.
        written_with_gradients: The places of those that autograd then follows.
        has_failed: Whether something is false that the module asserts.
        traced: Each value of the forward pass that is no constant. Two traces of one call list
            them alike, if they have the same `outline`.
        saved: The positions there of what outlived the forward pass, as autograd's tensors do.
        left_behind: What the tensors that outlived the whole trace depend on.
    """

    inputs: list[Value]
    key: Value
    outputs: list[Value]
    description: Any
    differentiable: list[int]
    written: dict[int, Value]
    has_failed: Value | None
    traced: list[Value]
    outline: list[Any]
    saved: list[int]
    written_with_gradients: list[int] = field(default_factory=list)
    cotangents: list[Value] = field(default_factory=list)
    gradients: dict[int, Value] = field(default_factory=dict)
    left_behind: Source = CONSTANT


def trace(function: Function, given: Sequence[Given], used: Sequence[int] | None) -> Program:
    """`used` has the places of the outputs from which the backward pass starts.

    If it is empty, a backward pass may be traced later. If it is None, none will be.
    """
    with LOCK:
        try:
            return _trace(function, given, used, has_kernels=True)
        except PlainAutogradError:
            pass
        return _trace(function, given, used, has_kernels=False)


def _trace(
    function: Function, given: Sequence[Given], used: Sequence[int] | None, has_kernels: bool
) -> Program:
    tracer = _Tracer(given, has_backward=used is not None, has_kernels=has_kernels)
    try:
        program = tracer.run(function, used or ())
    except RefusalError as error:
        raise errors.located(str(error), error.kind, error) from error
    except tracing.NEEDS_A_VALUE as error:
        raise errors.located(errors.NEEDS_A_VALUE, RuntimeError, error) from error
    except tracing.NEEDS_A_SHAPE as error:
        raise errors.located(errors.NEEDS_A_SHAPE, RuntimeError, error) from error
    finally:
        originals = dict(zip(tracer.inputs, (each.original for each in given), strict=True))
        left_behind = isolation.replace_survivors(tracer.tape, originals)
    program.left_behind = left_behind
    return program


class _Tracer:
    def __init__(self, given: Sequence[Given], *, has_backward: bool, has_kernels: bool) -> None:
        self.given = given
        self.tape = Tape([each.original for each in given if each.original is not None])
        self.inputs = [Value(Layout.of(each.like).out, each.source) for each in given]
        self.recorder = Recorder(self.tape, SPECIAL_CASES | {ascend.NAMESPACE: ascend.record})
        self.history = History(self.tape)
        self.kernels = Kernels(self.recorder, self.history, has_backward) if has_kernels else None

    def run(self, function: Function, used: Sequence[int]) -> Program:
        with ExitStack() as stack:
            progress = tqdm(desc="npujax is tracing", unit=" operators", delay=1, leave=False)
            self.recorder.before_operator = stack.enter_context(progress).update
            stack.enter_context(isolation.apart_from_the_caller())
            stack.enter_context(self.tape.fake_mode)
            leaves = list(map(self._leaf, self.given, self.inputs))
            stack.enter_context(self.recorder)
            tensors = list(map(_as_the_function_gets_it, self.given, leaves))
            pairs = zip(self.given, tensors, strict=True)
            twins = {id(each.original): twin for each, twin in pairs if each.original is not None}
            stack.callback(twins.clear)
            functions = stack.enter_context(
                Functions(self.recorder, self.history, twins, self.kernels)
            )
            functions.may_need_npu = any(each.may_move for each in self.given)
            stack.callback(self.history.clear)

            before = self._values_of(tensors)
            outputs, description = stack.enter_context(function(tensors))
            functions.require_no_refusal()
            starts = {i: _Start.of(x) for i, x in enumerate(outputs) if x.requires_grad}
            output_values, after = self._values_of(outputs), self._values_of(tensors)
            outputs.clear()
            self.history.clear()
            written = {i: value for i, value in enumerate(after) if value is not before[i]}
            program = self._program(output_values, description, list(starts), written)
            program.written_with_gradients = [i for i in written if tensors[i].grad_fn]
            if used:
                functions.is_forward = False
                _refuse_writes(tensor for i, tensor in enumerate(tensors) if i not in written)
                program.cotangents = self._backward([starts[place] for place in used])
                grads = {i: leaf.grad for i, leaf in enumerate(leaves) if leaf.grad is not None}
                program.gradients = dict(zip(grads, self._values_of(grads.values()), strict=True))
        return program

    def _leaf(self, given: Given, value: Value) -> Tensor:
        like, original = given.like, given.original
        leaf = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=given.device)
        self.tape.hold(leaf, value, given.refusal)
        if original is None:
            return leaf.requires_grad_(given.requires_grad)
        if isinstance(original, torch.nn.Parameter):
            leaf = torch.nn.Parameter(leaf, requires_grad=False)
        vars(leaf).update(vars(original) | vars(leaf))
        ascend.copy_format(original, leaf)
        if given.requires_grad:
            tracing.copy_hooks(original, leaf.requires_grad_())
        return leaf

    def _values_of(self, tensors: Iterable[Tensor]) -> list[Value]:
        with self.recorder.paused():
            return list(map(self.tape.value_of, tensors))

    def _program(
        self,
        outputs: list[Value],
        description: Any,
        differentiable: list[int],
        written: dict[int, Value],
    ) -> Program:
        tape, has_failed = self.tape, self._has_failed()
        steps = [step for step in tape.steps if any(value.sources for value in step.operands)]
        traced = [value for step in steps for value in step.results]
        held = {memory.value for memory in tape.memories} | {has_failed}
        return Program(
            inputs=self.inputs,
            key=tape.key,
            outputs=outputs,
            description=description,
            differentiable=differentiable,
            written=written,
            has_failed=has_failed,
            traced=traced,
            outline=[(s.name, repr(s.options), [value.out for value in s.results]) for s in steps],
            saved=[position for position, value in enumerate(traced) if value in held],
        )

    def _has_failed(self) -> Value | None:
        tape, flag = self.tape, Out((), np.dtype(bool))
        claims = [c for c in tracing.claims(tape.fake_mode) if c.free_symbols <= set(tape.symbols)]
        conditions = tape.conditions + [tape.value_of_formula(c, flag.dtype) for c in claims]
        if not conditions:
            return None
        return tape.apply("all", lambda out, holds: ~jnp.array(holds).all(), flag, conditions)

    def _backward(self, starts: Sequence["_Start"]) -> list[Value]:
        """Runs it from new cotangents, and gives those."""
        tape, recorder = self.tape, self.recorder
        _require_traced_leaves(start.edge.node for start in starts)
        with recorder.paused():
            cotangents = [torch.empty(s.shape, dtype=s.dtype, device=s.device) for s in starts]
            values = [Value(Layout.of(tensor).out, Source.COTANGENT) for tensor in cotangents]
            recorder.holding(cotangents, values)
        for memory in tape.memories:
            memory.read = {}  # Only its base was saved.
        delay, count = Delay(tape), recorder.before_operator

        def before_operator() -> None:
            count()
            delay.is_recomputing = torch.is_grad_enabled()

        recorder.before_operator, tape.as_read = before_operator, delay.as_read
        tracing.run_backward([start.edge for start in starts], cotangents)
        delay.is_recomputing = False
        return values


class _Start(NamedTuple):
    """An output, as much as a backward pass needs of it."""

    edge: Any
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, output: Tensor) -> "_Start":
        edge = torch.autograd.graph.get_gradient_edge(output)
        return cls(edge, output.shape, output.dtype, output.device)


def _as_the_function_gets_it(given: Given, leaf: Tensor) -> Tensor:
    """PyTorch would refuse to write a leaf that needs a gradient, as it should a parameter."""
    if not given.requires_grad or given.source == Source.PARAMETER:
        return leaf
    tensor = leaf.clone()
    _refuse_writes([tensor], given.refusal)
    return tensor


def _refuse_writes(tensors: Iterable[Tensor], refusal: str | None = _WRITTEN_TOO_LATE) -> None:
    for memory in filter(None, map(memory_of, tensors)):
        memory.refusal = refusal


def _require_traced_leaves(roots: Iterable[Any]) -> None:
    """A function mode does not see the arguments of an `autograd.Function`."""
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if hasattr(node, "variable") and not isinstance(node.variable, tracing.FakeTensor):
            raise RefusalError(
                f"an autograd.Function gets a tensor of shape {tuple(node.variable.shape)} that"
                " needs a gradient, and that the module does not read from one of its parameters."
                " Register it as one, or detach it"
            )
