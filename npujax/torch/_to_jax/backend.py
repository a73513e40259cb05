"""The back end of `torch.compile`. Each of Dynamo's graphs runs as a jitted JAX program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from npujax.torch._private import tracing as private
from npujax.torch._private.memory import storage_identity
from npujax.torch._to_jax import ascend, isolation, tracing
from npujax.torch._to_jax.arrays import array_of
from npujax.torch._to_jax.passes import Passes
from npujax.torch._to_jax.steps import Source
from npujax.torch._to_jax.structure import Structure
from npujax.torch._to_jax.tracing import Given, Returned

_MOST_CALLS = 64  # That are kept, traced and compiled, for one graph.


class _Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_parameter: bool

    @classmethod
    def of(cls, x: Tensor) -> "_Form":
        requires_grad = x.requires_grad and torch.is_grad_enabled()
        is_parameter = isinstance(x, torch.nn.Parameter)
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device, requires_grad, is_parameter)

    def empty(self, device: Any) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class _View(NamedTuple):
    """An output as a view of a *root*, which is an input or a tensor that the program gives.

    So a later write to one of them reaches the others, as it would without compiling.
    """

    root: int  # Its place among the inputs, which the new roots follow.
    form: _Form | None  # None if the output is the root itself.
    offset: int = 0


class _Result(NamedTuple):
    structure: Structure
    views: list[_View]
    roots: list[_Form]


def compile_graph(graph: torch.fx.GraphModule, example_inputs: Any, **options: Any) -> Any:
    """`options` are those of `torch.compile`, such as `mode`, which have no effect."""
    _use_plain_checkpoints(graph)
    passes_for = lru_cache(_MOST_CALLS)(partial(_new_passes, graph))

    def call(*args: Any) -> Any:
        of_args, tensors = Structure.of(args)
        if ascend.defers(tensors):  # Then each operator becomes a step of a graph.
            return graph(*args)
        settings = torch.is_grad_enabled(), isolation.current_autocasts()
        with jax.enable_x64():
            passes = passes_for(of_args, tuple(map(_Form.of, tensors)), *settings)
        if _writes_what_is_shared(passes, tensors):
            return graph(*args)
        result: _Result = passes.program.description
        roots = [*tensors, *_Compiled.apply(passes, *tensors)]
        return result.structure.filled(_output(view, roots[view.root]) for view in result.views)

    return call


def _use_plain_checkpoints(graph: torch.fx.GraphModule) -> None:
    """Dynamo's own leaves it to Inductor to repeat the draws."""
    for part in [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]:
        for node in part.graph.nodes:
            if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
                node.target = _checkpointed
                part.recompile()


def _checkpointed(f: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return checkpoint(f, *args, use_reentrant=False)


def _new_passes(
    graph: torch.fx.GraphModule,
    of_args: Structure,
    forms: Sequence[_Form],
    records_gradients: bool,
    autocasts: isolation.Autocasts,
) -> Passes:
    @contextmanager
    def run(tensors: list[Tensor]) -> Iterator[Returned]:
        with torch.set_grad_enabled(records_gradients), isolation.under(autocasts):
            of_outputs, outputs = Structure.of(graph(*of_args.filled(tensors)))
        roots = list(tensors)
        views = [_view_of(output, roots) for output in outputs]
        del outputs, roots[: len(tensors)]
        yield Returned(roots, _Result(of_outputs, views, list(map(_Form.of, roots))))

    def given(form: _Form) -> Given:
        source = Source.PARAMETER if form.is_parameter else Source.INPUT
        return Given(form.empty("meta"), form.device, source, form.requires_grad)

    trace = partial(tracing.trace, run, list(map(given, forms)))
    if any(form.requires_grad for form in forms):
        return Passes(trace(()), trace, gives_written=True)
    return Passes(trace(None), None, gives_written=True)


def _view_of(output: Tensor, roots: list[Tensor]) -> _View:
    """It adds a root if none of them serves."""
    base = private.base_of(output)
    if base is None or (base.dtype, base.is_conj()) != (output.dtype, output.is_conj()):
        base = output

    def serves(root: Tensor) -> bool:
        is_alike = root.dtype == output.dtype and storage_identity(root) == storage_identity(output)
        return root is base or (is_alike and not output.requires_grad and not output.is_conj())

    place = next((place for place, root in enumerate(roots) if serves(root)), len(roots))
    if place == len(roots):
        roots.append(base)
    if roots[place] is output:
        return _View(place, None)
    offset = output.storage_offset() - roots[place].storage_offset()
    return _View(place, _Form.of(output), int(offset))


def _output(view: _View, root: Tensor) -> Tensor:
    if view.form is None:
        return root
    root = root if view.form.requires_grad else root.detach()
    return root.as_strided(view.form.shape, view.form.strides, root.storage_offset() + view.offset)


def _writes_what_is_shared(passes: Passes, tensors: Sequence[Tensor]) -> bool:
    """Whether a write would have to reach another input, or autograd. Such a graph runs eagerly."""
    for place in passes.program.written:
        target = tensors[place]
        shares = sum(storage_identity(tensor) == storage_identity(target) for tensor in tensors) > 1
        if shares or place in passes.program.written_with_gradients:
            return True
        if passes.program.written[place].out != passes.program.inputs[place].out:
            return True
    return False


def _array_on(tensor: Tensor) -> Any:
    return array_of(ascend.on_host(tensor))


def _tensor_of(array: Any, form: _Form | None = None) -> Tensor:
    if isinstance(array, np.ndarray):  # It is an input's memory.
        array = jnp.array(array)
    tensor = torch.from_dlpack(jax.device_put(array, jax.devices("cpu")[0]))
    if form is None:
        return tensor
    tensor = ascend.on_device(tensor, form.device)
    return tensor if tensor.stride() == form.strides else _laid_out(tensor, form)


def _laid_out(tensor: Tensor, form: _Form) -> Tensor:
    is_dense = form.empty("meta").untyped_storage().nbytes() == tensor.untyped_storage().nbytes()
    return form.empty(form.device).copy_(tensor) if is_dense else tensor


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        program = passes.program
        with jax.enable_x64():
            key = _next_key(tensors) if passes.draws else None
            results = jax.block_until_ready(passes.forward(list(map(_array_on, tensors)), key))
            roots = list(map(_tensor_of, results.outputs, program.description.roots))
            written = {place: _tensor_of(array) for place, array in results.written.items()}
            saved, ctx.saved_structure = jax.tree.flatten(results.saved)
            ctx.save_for_backward(*map(_tensor_of, saved))
        inputs = list(tensors)
        for place, new in written.items():
            if any(ctx.needs_input_grad):
                inputs[place] = tensors[place].clone()
            tensors[place].copy_(new)

        # Which of these the backward pass reads is known only then, and the others may be written.
        ctx.inputs = [(tensor.detach(), private.version_of(tensor)) for tensor in inputs]
        ctx.passes, ctx.key = passes, key
        ctx.set_materialize_grads(False)
        constant = [root for i, root in enumerate(roots) if i not in program.differentiable]
        ctx.mark_non_differentiable(*constant)
        return tuple(roots)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {i: grad for i, grad in enumerate(cotangents) if grad is not None}
        inputs = [tensor for tensor, _ in ctx.inputs]
        if not used:
            return (None,) * (1 + len(inputs))
        saved = ctx.saved_structure.unflatten(map(array_of, ctx.saved_tensors))
        with jax.enable_x64():
            backward = ctx.passes.backward(tuple(used))
            for place in backward.inputs_read(saved):
                _require_unchanged(*ctx.inputs[place])
            given = (
                list(map(_array_on, inputs)),
                ctx.key,
                saved,
                list(map(_array_on, used.values())),
            )
            gradients = jax.block_until_ready(backward(*given))
            by_place = {i: _tensor_of(array) for i, array in gradients.items()}
        by_place = {i: ascend.on_device(grad, inputs[i].device) for i, grad in by_place.items()}
        return None, *map(by_place.get, range(len(inputs)))


def _next_key(tensors: Sequence[Tensor]) -> jax.Array:
    """From the generator of the tensors' device, which `torch.manual_seed` and checkpoints set."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    return jax.random.key(int(torch.randint(2**62, (), device=device)))


def _require_unchanged(tensor: Tensor, version: int) -> None:
    if private.version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that the gradients need has been modified by"
            " an inplace operation since the forward pass"
        )
