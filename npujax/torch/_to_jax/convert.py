"""`to_jax`'s `apply`: a call of the module, as a function from a list of tensors to another."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn

from npujax._core.sharding import spec_of, with_spec
from npujax.torch._private import tracing as private
from npujax.torch._to_jax import ascend, gradients, isolation, structure, tracing, weights
from npujax.torch._to_jax.arrays import numpy_dtype, torch_dtype
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.passes import Passes
from npujax.torch._to_jax.snapshot import Snapshot, as_it_was
from npujax.torch._to_jax.steps import Source
from npujax.torch._to_jax.structure import Structure
from npujax.torch._to_jax.tracing import Given, Program, Returned

_MOST_CALLS = 64  # That are kept, traced and compiled, for one module.
_WRITES_AN_INPUT = (
    "the module writes one of its inputs, which a JAX function cannot do. Let it write a clone, and"
    " return that, or keep the tensor in a buffer"
)
_WRITES_A_PARAMETER = (
    "the module writes its parameter {}, and the write would be lost. Convert it with"
    " to_jax(module, returns_params=True), whose apply gives (output, params, buffers)"
)


class _Result(NamedTuple):
    """The outputs are the tensors in `structure`, then these parameters, and then these buffers."""

    structure: Structure
    params: tuple[str, ...]
    buffers: tuple[str, ...]


@dataclass(frozen=True)
class _Call:
    """All that a trace depends on. Its tensors are the parameters, the buffers and the inputs."""

    buffer_names: tuple[str, ...]
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...]
    autocasts: isolation.Autocasts
    signature: Any  # Of the next two, and of PyTorch's and JAX's settings.
    inputs: Structure = field(compare=False)
    snapshot: Snapshot = field(compare=False)


class Converted:
    def __init__(self, module: nn.Module, returns_params: bool) -> None:
        self._module, self._returns_params = module, returns_params
        self._param_aliases = weights.first_names(module.named_parameters)
        self._buffer_aliases = weights.first_names(module.named_buffers)
        self._param_names = tuple(dict.fromkeys(self._param_aliases.values()))
        self._buffer_names = tuple(dict.fromkeys(self._buffer_aliases.values()))
        tensors = [*module.parameters(), *module.buffers()]
        self._device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self._passes_for = lru_cache(_MOST_CALLS)(self._new_passes)

    def apply(
        self, params: Any, buffers: Any, /, *args: Any, key: Any = None, **kwargs: Any
    ) -> Any:
        """The module's forward pass, as a pure function. `npujax.torch.to_jax` describes it."""
        with tracing.LOCK:
            call, arrays = self._call_of(params, buffers, (args, kwargs))
        outputs, program = gradients.run(partial(self._passes_for, call), arrays, _checked(key))

        result: _Result = program.description
        given_places = {n: i for i, n in enumerate([*self._param_names, *call.buffer_names])}
        names = *result.params, *result.buffers
        first_of_state = len(outputs) - len(names)
        state = {}
        for place, name in enumerate(names, first_of_state):
            state[name] = outputs[place]
            if name in given_places:
                given = arrays[given_places[name]]
                if program.outputs[place] is program.inputs[given_places[name]]:
                    state[name] = given
                elif given.shape == outputs[place].shape:
                    state[name] = with_spec(outputs[place], spec_of(given), given)
        output = result.structure.filled(outputs[:first_of_state], _as_jit_returns_it)
        new_buffers = {name: state[name] for name in result.buffers}
        if self._returns_params:
            return output, {name: state[name] for name in result.params}, new_buffers
        return output, new_buffers

    def _call_of(self, params: Any, buffers: Any, inputs: Any) -> tuple[_Call, list[jax.Array]]:
        module = self._module
        weights.require_names("params", params, dict.fromkeys(self._param_names))
        is_new_buffer = partial(weights.can_become_a_buffer, module)
        weights.require_names("buffers", buffers, dict.fromkeys(self._buffer_names), is_new_buffer)
        buffer_names = (*self._buffer_names, *sorted(set(buffers) - set(self._buffer_names)))
        arrays = [weights.as_array(name, params[name]) for name in self._param_names]
        for name, array in zip(self._param_names, arrays, strict=True):
            weights.require_shape(name, array, module.get_parameter(name))
        arrays += [weights.as_array(name, buffers[name]) for name in buffer_names]
        structure.register_classes(inputs, structure.holds_arrays)
        of_inputs, input_arrays = Structure.of(inputs)
        arrays += [weights.as_array("an input", array) for array in input_arrays]
        if not all(isinstance(size, int) for array in arrays for size in array.shape):
            raise TypeError("a module is traced for fixed shapes, and these are symbolic")

        snapshot = Snapshot(self._roots(of_inputs))
        state = [*module.parameters(), *module.buffers()]
        constants = Snapshot([list(of_inputs.leaves)]).signature(state)
        settings = torch.get_default_dtype(), jax.config.jax_enable_x64
        signature = snapshot.signature(state), of_inputs.tree, constants, settings
        shapes = tuple((array.shape, array.dtype) for array in arrays)
        autocasts = isolation.current_autocasts()
        return _Call(buffer_names, shapes, autocasts, signature, of_inputs, snapshot), arrays

    def _roots(self, inputs: Structure) -> list[Any]:
        return [*self._module.modules(), *inputs.leaves]

    def _new_passes(self, call: _Call, moving: frozenset[int] | None) -> Passes:
        """A module on the CPU that calls Ascend's operators is traced as if it were on `npu`."""
        try:
            return self._passes_on(self._device, call, moving)
        except RuntimeError as error:
            if self._device.type != "cpu" or not ascend.is_running() or "npu" not in str(error):
                raise
            if "npujax" in str(error).partition("\n")[0]:
                raise
        return self._passes_on(torch.device("npu", 0), call, moving)

    def _passes_on(
        self, device: torch.device, call: _Call, moving: frozenset[int] | None
    ) -> Passes:
        if moving is None:
            return Passes(self._without_backward(device, call), None)
        count = len(self._param_names)
        buffer_places = dict(zip(call.buffer_names, range(count, len(call.shapes)), strict=False))
        wanted = moving - set(buffer_places.values())
        while True:
            given = self._given(device, call, wanted)
            program = self._steady_program(call, given, ())
            # As in PyTorch, a buffer has a gradient only if the module leaves it with one.
            names = program.description.buffers
            returned = enumerate(names, len(program.outputs) - len(names))
            carrying = {buffer_places.get(n) for i, n in returned if i in program.differentiable}
            if carrying & moving <= wanted:
                return Passes(program, partial(self._program, call, given))
            wanted |= moving & carrying

    def _without_backward(self, device: torch.device, call: _Call) -> Program:
        """A hook needs parameters that have gradients, and code for inference may refuse them."""
        trained = frozenset(range(len(self._param_names)))
        try:
            return self._steady_program(call, self._given(device, call, trained), None)
        except RuntimeError as error:
            if "grad" not in str(error).partition("\n")[0]:
                raise
        return self._steady_program(call, self._given(device, call, frozenset()), None)

    def _given(self, device: torch.device, call: _Call, wanted: frozenset[int]) -> list[Given]:
        with tracing.LOCK, as_it_was(call.snapshot, self._roots(call.inputs)):
            own: dict[str, Tensor] = {
                **dict(self._module.named_parameters(remove_duplicate=False)),
                **dict(self._module.named_buffers(remove_duplicate=False)),
            }
        names = [*self._param_names, *call.buffer_names]
        given = []
        for place, (shape, dtype) in enumerate(call.shapes):
            original = own.get(names[place]) if place < len(names) else None
            like, requires_grad = _like(shape, dtype, original), place in wanted
            if place < len(self._param_names):
                assert original is not None
                refusal = None if self._returns_params else _WRITES_A_PARAMETER.format(names[place])
                kind = Source.PARAMETER, requires_grad and original.requires_grad, refusal
            elif place < len(names):
                kind = Source.BUFFER, requires_grad, None
            else:
                kind = Source.INPUT, requires_grad, _WRITES_AN_INPUT
            keeps_its_device = (
                original is not None and not original.is_meta and device == self._device
            )
            given.append(
                Given(like, original.device if keeps_its_device else device, *kind, original)
            )
        return given

    def _steady_program(
        self, call: _Call, given: list[Given], used: Sequence[int] | None
    ) -> Program:
        """One that the module will repeat, whatever it has cached."""
        with tracing.LOCK, as_it_was(call.snapshot, self._roots(call.inputs)):
            program = tracing.trace(partial(self._run, call), given, used)
            if Source.INPUT in program.left_behind:  # This raises if the module reads it.
                tracing.trace(partial(self._run, call), given, used)
        for place in program.written:
            if refusal := given[place].refusal:  # It was given other memory, by `.data =`.
                raise ValueError(refusal)
        is_cached_from_state = program.left_behind & ~Source.INPUT
        return self._program(call, given, used) if is_cached_from_state else program

    def _program(self, call: _Call, given: list[Given], used: Sequence[int] | None) -> Program:
        with tracing.LOCK, as_it_was(call.snapshot, self._roots(call.inputs)):
            return tracing.trace(partial(self._run, call), given, used)

    @contextmanager
    def _run(self, call: _Call, tensors: list[Tensor]) -> Iterator[Returned]:
        names = [*self._param_names, *call.buffer_names]
        state = dict(zip(names, tensors, strict=False))
        args, kwargs = call.inputs.filled(tensors[len(names) :])
        with self._holding(call, state):
            with isolation.under(call.autocasts):
                output = self._module(*args, **kwargs)
            structure.register_classes(output)
            of_output, outputs = _tensors_in(output)
            del output
            params, buffers = self._new_params(state), self._new_buffers()
            outputs += [*params.values(), *buffers.values()]
            yield Returned(outputs, _Result(of_output, tuple(params), tuple(buffers)))

    @contextmanager
    def _holding(self, call: _Call, state: Mapping[str, Tensor]) -> Iterator[None]:
        """The module has these tensors in place of its own, wherever it keeps those."""
        module, roots = self._module, self._roots(call.inputs)
        buffer_aliases = {name: name for name in call.buffer_names} | self._buffer_aliases
        slots = []
        for aliases, table_of in [
            (self._param_aliases, private.parameters_of),
            (buffer_aliases, private.buffers_of),
        ]:
            for alias, name in aliases.items():
                owner, own_name = weights.owner_of(module, alias)
                slots.append((table_of(owner), own_name, state[name]))
        originals = [table.get(own_name) for table, own_name, _ in slots]
        pairs = [
            (old, new) for old, (*_, new) in zip(originals, slots, strict=True) if old is not None
        ]
        Snapshot(roots).restore({id(old): new for old, new in pairs})
        for table, own_name, tensor in slots:
            table[own_name] = tensor
        tables = [table_of(m) for m in module.modules() for table_of in _TABLES]
        try:
            yield
        finally:
            Snapshot(roots).restore({id(new): old for old, new in pairs})
            for table in tables:
                table.update(
                    {n: None for n, t in table.items() if isinstance(t, private.FakeTensor)}
                )
            for (table, own_name, _), original in zip(slots, originals, strict=True):
                table[own_name] = original

    def _new_params(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        now = dict(self._module.named_parameters(remove_duplicate=False))
        for name in now.keys() | self._param_aliases.keys():
            if name not in now or name not in self._param_aliases:
                raise RefusalError(f"the module adds or removes its parameter {name} as it runs")
            if now[name] is not state[self._param_aliases[name]] and not self._returns_params:
                raise RefusalError(_WRITES_A_PARAMETER.format(name), ValueError)
        return {name: now[name] for name in self._param_names if self._returns_params}

    def _new_buffers(self) -> dict[str, Tensor]:
        aliases = self._buffer_aliases
        now = dict(self._module.named_buffers(remove_duplicate=False))
        for name, first in aliases.items():
            if now.get(name) is None or now[name] is not now.get(first):
                raise RefusalError(
                    f"the module removes its buffer {name}, or unties it, as it runs"
                )
        return {name: tensor for name, tensor in now.items() if aliases.get(name, name) == name}


_TABLES = private.parameters_of, private.buffers_of


def _like(shape: tuple[int, ...], dtype: np.dtype, original: Tensor | None) -> Tensor:
    """With x64 off an int32 array stands for int64, which is what PyTorch wants of indices."""
    if original is not None and jax.dtypes.canonicalize_dtype(numpy_dtype(original.dtype)) == dtype:
        own_dtype = original.dtype
    elif dtype == np.int32 and not jax.config.jax_enable_x64:
        own_dtype = torch.int64
    else:
        own_dtype = torch_dtype(dtype)
    if original is not None and original.shape == shape:
        return torch.empty_like(original.detach(), dtype=own_dtype, device="meta")
    return torch.empty(shape, dtype=own_dtype, device="meta")


def _tensors_in(output: Any) -> tuple[Structure, list[Tensor]]:
    """A traced number is returned as an array."""

    def as_tensor(leaf: Any) -> Any:
        if isinstance(leaf, torch.SymFloat):
            return torch.scalar_tensor(leaf, dtype=torch.float64)
        if isinstance(leaf, torch.SymInt | torch.SymBool):
            return torch.scalar_tensor(
                leaf, dtype=torch.int64 if type(leaf) is torch.SymInt else torch.bool
            )
        return torch.tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    return Structure.of(jax.tree.map(as_tensor, output, is_leaf=lambda x: type(x) is torch.Size))


def _as_jit_returns_it(constant: Any) -> Any:
    if isinstance(constant, torch.Size):
        return tuple(constant)
    return structure.Text(constant) if type(constant) is str else constant


def _checked(key: Any) -> Any:
    if key is None:
        return None
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    is_a_key = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_a_key or key.shape != ():
        raise TypeError(
            "key must be one JAX random key, such as jax.random.key(0). If the module has an"
            " argument of that name, pass that one by position"
        )
    return key
