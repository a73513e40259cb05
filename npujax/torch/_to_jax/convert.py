"""`to_jax`'s `apply`, and the traces that it keeps."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from npujax._core.sharding import spec_of, with_spec
from npujax.torch._to_jax import ascend, gradients, isolation, structure, tracing, weights
from npujax.torch._to_jax.arrays import overlap
from npujax.torch._to_jax.module_call import ModuleCall, Names, Result, roots_of
from npujax.torch._to_jax.passes import Passes
from npujax.torch._to_jax.snapshot import Snapshot
from npujax.torch._to_jax.steps import Source
from npujax.torch._to_jax.structure import Structure
from npujax.torch._to_jax.tracing import Given, Program

_MOST_CALLS = 64  # That are kept, traced and compiled, for one module.


class Converted:
    def __init__(self, module: nn.Module, returns_params: bool) -> None:
        self._module, self._returns_params = module, returns_params
        of_params, of_buffers = map(
            weights.first_names, (module.named_parameters, module.named_buffers)
        )
        self._names = Names(of_params, of_buffers)
        self._param_names = dict.fromkeys(of_params.values())
        self._buffer_names = dict.fromkeys(of_buffers.values())
        tensors = [*module.parameters(), *module.buffers()]
        device = next(
            (tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu")
        )
        self._passes_for = lru_cache(_MOST_CALLS)(partial(_new_passes, device))

    def apply(
        self, params: Any, buffers: Any, /, *args: Any, key: Any = None, **kwargs: Any
    ) -> Any:
        """The module's forward pass, as a pure function. `npujax.torch.to_jax` describes it."""
        with tracing.LOCK:
            call, arrays = self._call_of(params, buffers, (args, kwargs))
        outputs, program = gradients.run(partial(self._passes_for, call), arrays, _checked(key))

        result: Result = program.description
        names = *result.params, *result.buffers
        first_of_state = len(outputs) - len(names)
        given_places = {name: place for place, name in enumerate(call.state_names)}

        def new_array(place: int, name: str) -> jax.Array:
            """What is unchanged is the caller's own array, and the rest is sharded as that is."""
            if name not in given_places:
                return outputs[place]
            given, new = arrays[given_places[name]], outputs[place]
            if program.outputs[place] is program.inputs[given_places[name]]:
                return given
            return with_spec(new, spec_of(given), given) if new.shape == given.shape else new

        state = {name: new_array(place, name) for place, name in enumerate(names, first_of_state)}
        output = result.structure.filled(outputs[:first_of_state], _as_jit_returns_it)
        new_buffers = {name: state[name] for name in result.buffers}
        if self._returns_params:
            return output, {name: state[name] for name in result.params}, new_buffers
        return output, new_buffers

    def _call_of(self, params: Any, buffers: Any, inputs: Any) -> tuple[ModuleCall, list[Any]]:
        module = self._module
        weights.require_names("params", params, self._param_names)
        is_new_buffer = partial(weights.can_become_a_buffer, module)
        weights.require_names("buffers", buffers, self._buffer_names, is_new_buffer)
        buffer_names = *self._buffer_names, *sorted(buffers.keys() - self._buffer_names.keys())
        state = {name: weights.as_array(name, params[name]) for name in self._param_names}
        for name, array in state.items():
            weights.require_shape(name, array, module.get_parameter(name))
        state |= {name: weights.as_array(name, buffers[name]) for name in buffer_names}
        structure.register_classes(inputs, structure.holds_arrays)
        of_inputs, input_arrays = Structure.of(inputs)
        arrays = [*state.values(), *(weights.as_array("an input", x) for x in input_arrays)]
        if not all(isinstance(size, int) for array in arrays for size in array.shape):
            raise TypeError("a module is traced for fixed shapes, and these are symbolic")

        snapshot = Snapshot([list(of_inputs.leaves), *roots_of(module, of_inputs)])
        of_python = snapshot.signature([*module.parameters(), *module.buffers()])
        settings = torch.get_default_dtype(), jax.enable_x64.value
        call = ModuleCall(
            state_names=tuple(state),
            shapes=tuple((array.shape, array.dtype) for array in arrays),
            autocasts=isolation.current_autocasts(),
            signature=(of_python, of_inputs.tree, settings),
            module=module,
            names=self._names,
            returns_params=self._returns_params,
            inputs=of_inputs,
            snapshot=snapshot,
        )
        return call, arrays


def _new_passes(device: torch.device, call: ModuleCall, moving: frozenset[int] | None) -> Passes:
    def passes(given_for: Any) -> Passes:
        if moving is None:
            return Passes(_without_backward(call, given_for), None)
        return _with_backward(call, given_for, moving)

    with tracing.LOCK:
        may_move = device.type == "cpu" and ascend.is_running()
        with suppress(ascend.NeedsNpuError):
            return passes(partial(call.given, device, may_move=may_move))
        return passes(partial(call.given, torch.device("npu", 0), may_move=False))


def _without_backward(call: ModuleCall, given_for: Any) -> Program:
    """A hook needs parameters that have gradients, and code for inference may refuse them."""
    try:
        return _steady_program(call, given_for(frozenset(call.places(Source.PARAMETER))), None)
    except RuntimeError:
        with suppress(RuntimeError):
            return _steady_program(call, given_for(frozenset()), None)
        raise


def _with_backward(call: ModuleCall, given_for: Any, moving: frozenset[int]) -> Passes:
    """As in PyTorch, a buffer has a gradient only if the module leaves it with one."""
    buffer_places = {call.state_names[place]: place for place in call.places(Source.BUFFER)}
    wanted = moving - set(buffer_places.values())
    while True:
        given = given_for(wanted)
        program = _steady_program(call, given, ())
        names = program.description.buffers
        returned = enumerate(names, len(program.outputs) - len(names))
        carrying = {buffer_places.get(name) for i, name in returned if i in program.differentiable}
        if moving & carrying <= wanted:
            return Passes(program, partial(_program, call, given))
        wanted |= moving & carrying


def _steady_program(call: ModuleCall, given: list[Given], used: Sequence[int] | None) -> Program:
    """One that the module will repeat, whatever it has cached."""
    with call.as_it_was():
        program = tracing.trace(call.run, given, used)
        if Source.INPUT in program.left_behind:  # This raises if the module reads that.
            tracing.trace(call.run, given, used)
    for place in program.written:
        if refusal := given[place].refusal:  # It was given other memory, by `.data =`.
            raise ValueError(refusal)
        _require_own_memory(call, given, place)
    is_cached_from_state = program.left_behind & ~Source.INPUT
    return _program(call, given, used) if is_cached_from_state else program


def _require_own_memory(call: ModuleCall, given: list[Given], written: int) -> None:
    target = given[written].original
    for place, other in enumerate(each.original for each in given):
        if place != written and target is not None and other is not None and overlap(target, other):
            first, second = call.state_names[written], call.state_names[place]
            raise ValueError(
                f"the module writes {first}, which shares memory with {second}, and arrays cannot."
                " Register one of them, and make the other a view in forward"
            )


def _program(call: ModuleCall, given: list[Given], used: Sequence[int] | None) -> Program:
    with tracing.LOCK, call.as_it_was():
        return tracing.trace(call.run, given, used)


def _as_jit_returns_it(constant: Any) -> Any:
    if isinstance(constant, torch.Size):
        return tuple(constant)
    return structure.Text(constant) if type(constant) is str else constant


def _checked(key: Any) -> Any:
    if key is None:
        return None
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    is_a_key = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_a_key or key.shape != ():
        raise TypeError(
            "key must be one JAX random key, such as jax.random.key(0). If the module has an"
            " argument of that name, pass that one by position"
        )
    return key
