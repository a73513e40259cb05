"""One call of a module, as a function from a list of tensors to another."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn

from npujax.torch._private import tracing as private
from npujax.torch._to_jax import isolation, numbers, structure, weights
from npujax.torch._to_jax.arrays import numpy_dtype, torch_dtype
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.snapshot import Snapshot, as_it_was
from npujax.torch._to_jax.steps import Source
from npujax.torch._to_jax.structure import Structure
from npujax.torch._to_jax.tracing import Given, Returned

_WRITES_AN_INPUT = (
    "the module writes one of its inputs, which a JAX function cannot do. Let it write a clone, and"
    " return that, or keep the tensor in a buffer"
)
_WRITES_A_PARAMETER = (
    "the module writes its parameter {}, and the write would be lost. Convert it with"
    " to_jax(module, returns_params=True), whose apply gives (output, params, buffers)"
)


class Names(NamedTuple):
    """For each name of a tensor, the first name of the same tensor."""

    params: Mapping[str, str]
    buffers: Mapping[str, str]


class Result(NamedTuple):
    """The outputs are the tensors in `structure`, then these parameters, and then these buffers."""

    structure: Structure
    params: tuple[str, ...]
    buffers: tuple[str, ...]


@dataclass(frozen=True)
class ModuleCall:
    """Two that are equal have the same trace. Its tensors are the state and then the inputs.

    Attributes:
        state_names: Those of the parameters, and then those of the buffers.
        signature: Of `inputs` and `snapshot`, and of PyTorch's and JAX's settings.
    """

    state_names: tuple[str, ...]
    shapes: tuple[tuple[tuple[int, ...], np.dtype], ...]
    autocasts: isolation.Autocasts
    signature: Any
    module: nn.Module = field(compare=False)
    names: Names = field(compare=False)
    returns_params: bool = field(compare=False)
    inputs: Structure = field(compare=False)
    snapshot: Snapshot = field(compare=False)

    def places(self, kind: Source) -> list[int]:
        return [place for place in range(len(self.shapes)) if self._kind_at(place) == kind]

    def _kind_at(self, place: int) -> Source:
        if place >= len(self.state_names):
            return Source.INPUT
        return Source.PARAMETER if self.state_names[place] in self.names.params else Source.BUFFER

    def as_it_was(self) -> AbstractContextManager[None]:
        """The module may have changed by the time that JAX asks for its backward pass."""
        return as_it_was(self.snapshot, roots_of(self.module, self.inputs))

    def given(self, device: torch.device, wanted: frozenset[int], *, may_move: bool) -> list[Given]:
        """`wanted` has the places of the tensors that need a gradient, unless they are frozen."""
        with self.as_it_was():
            own: dict[str, Tensor] = dict(self.module.named_parameters(remove_duplicate=False))
            own |= dict(self.module.named_buffers(remove_duplicate=False))
        is_moved = all(tensor.device != device for tensor in own.values())

        def at(place: int) -> Given:
            kind, (shape, dtype) = self._kind_at(place), self.shapes[place]
            name = self.state_names[place] if kind != Source.INPUT else ""
            original = own.get(name)
            is_frozen = isinstance(original, nn.Parameter) and not original.requires_grad
            return Given(
                like=_like(shape, dtype, original),
                device=device if is_moved or original is None else original.device,
                source=kind,
                requires_grad=place in wanted and not is_frozen,
                refusal=self._refusal(kind, name),
                original=original,
                may_move=may_move,
            )

        return list(map(at, range(len(self.shapes))))

    def _refusal(self, kind: Source, name: str) -> str | None:
        if kind == Source.PARAMETER and not self.returns_params:
            return _WRITES_A_PARAMETER.format(name)
        return _WRITES_AN_INPUT if kind == Source.INPUT else None

    @contextmanager
    def run(self, tensors: list[Tensor]) -> Iterator[Returned]:
        state = dict(zip(self.state_names, tensors, strict=False))
        args, kwargs = self.inputs.filled(tensors[len(state) :])
        with self._holding(state):
            with isolation.under(self.autocasts):
                of_output, outputs = _tensors_in(self.module(*args, **kwargs))
            params, buffers = self._new_params(state), self._new_buffers()
            outputs += [*params.values(), *buffers.values()]
            yield Returned(outputs, Result(of_output, tuple(params), tuple(buffers)))

    @contextmanager
    def _holding(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        """The module has these tensors in place of its own, wherever it keeps those.

        Afterwards its tables are as they were, and it keeps whatever else it has cached.
        """
        module, roots = self.module, roots_of(self.module, self.inputs)
        tables = [of(part) for part in module.modules() for of in _TABLES_OF]
        copies = list(map(dict, tables))
        swaps = []
        aliases = {**{name: name for name in state}, **self.names.params, **self.names.buffers}
        for alias, name in aliases.items():
            owner, own_name = weights.owner_of(module, alias)
            is_param = name in self.names.params
            table = private.parameters_of(owner) if is_param else private.buffers_of(owner)
            if table.get(own_name) is not None:
                swaps.append((table[own_name], state[name]))
            table[own_name] = state[name]
        # A submodule that has two names has been met twice.
        swaps = [(own, twin) for own, twin in swaps if own is not twin]
        Snapshot(roots).restore({id(own): twin for own, twin in swaps})
        try:
            yield
        finally:
            Snapshot(roots).restore({id(twin): own for own, twin in swaps})
            for table, copy in zip(tables, copies, strict=True):
                table.clear()
                table.update(copy)

    def _new_params(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        aliases, now = self.names.params, dict(self.module.named_parameters(remove_duplicate=False))
        for name in now.keys() ^ aliases.keys():
            raise RefusalError(f"the module has gained or lost the parameter {name} since to_jax")
        for name, first in aliases.items():
            if now[name] is not state[first] and not self.returns_params:
                raise RefusalError(_WRITES_A_PARAMETER.format(name), ValueError)
        return {name: now[name] for name in aliases.values() if self.returns_params}

    def _new_buffers(self) -> dict[str, Tensor]:
        aliases, now = self.names.buffers, dict(self.module.named_buffers(remove_duplicate=False))
        for name, first in aliases.items():
            if name not in now or now[name] is not now.get(first):
                raise RefusalError(f"the module removes its buffer {name}, or unties it")
        return {name: tensor for name, tensor in now.items() if aliases.get(name, name) == name}


_TABLES_OF = private.parameters_of, private.buffers_of


def roots_of(module: nn.Module, inputs: Structure) -> list[Any]:
    """The objects whose Python state a call may read or change."""
    return [*module.modules(), *inputs.leaves]


def _like(shape: tuple[int, ...], dtype: np.dtype, original: Tensor | None) -> Tensor:
    """With x64 off an int32 array stands for int64, which is what PyTorch wants of indices."""
    if original is not None and jax.dtypes.canonicalize_dtype(numpy_dtype(original.dtype)) == dtype:
        own_dtype = original.dtype
    elif dtype == np.int32 and not jax.enable_x64.value:
        own_dtype = torch.int64
    else:
        own_dtype = torch_dtype(dtype)
    if original is not None and original.shape == shape:
        return torch.empty_like(original.detach(), dtype=own_dtype, device="meta")
    return torch.empty(shape, dtype=own_dtype, device="meta")


def _tensors_in(output: Any) -> tuple[Structure, list[Tensor]]:
    """A traced number, or an array of NumPy's, is returned as a tensor is."""

    def as_tensor(leaf: Any) -> Any:
        if isinstance(leaf, numbers.TRACED):
            return torch.ops.aten.scalar_tensor(leaf, dtype=torch_dtype(numbers.dtype_of(leaf)))
        return torch.tensor(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    structure.register_classes(output)
    return Structure.of(jax.tree.map(as_tensor, output, is_leaf=lambda x: type(x) is torch.Size))
