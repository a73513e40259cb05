"""Joins a call's two passes into one function that JAX can differentiate and shard."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from npujax._core.sharding import automatically_sharded, vary_as
from npujax.torch._to_jax.passes import Arrays, Passes
from npujax.torch._to_jax.tracing import Program

# From the places of the inputs that JAX differentiates, or from None if it differentiates none.
PassesFor = Callable[[frozenset[int] | None], Passes]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    passes: Passes


def run(passes_for: PassesFor, inputs: Arrays, key: Any) -> tuple[list[Any], Program]:
    """The outputs, and the program that describes them."""
    programs = []

    @jax.custom_vjp
    def outputs_of(inputs: Arrays, key: Any) -> list[Any]:
        passes = passes_for(None)
        programs.append(passes.program)
        return passes.forward(inputs, key).outputs

    def forward(inputs: Any, key: Any) -> tuple[list[Any], Any]:
        moving = [i for i, x in enumerate(inputs) if x.perturbed and _is_inexact(x.value)]
        inputs, key = custom_vjp_primal_tree_values((inputs, key))
        passes = passes_for(frozenset(moving))
        programs.append(passes.program)
        results = passes.forward(_only_once(inputs), key)
        return results.outputs, (_Static(passes), inputs, key, results.saved)

    outputs_of.defvjp(forward, _backward, symbolic_zeros=True)

    def on_any_mesh(inputs: Arrays, key: Any) -> list[Any]:
        # Inside `shard_map`, the transpose of this is the sum of the devices' gradients.
        others = jax.tree.leaves((inputs, key))
        varying = [x for x in others if jax.typeof(x).manual_axis_type.varying]
        return outputs_of([vary_as(x, *varying) if _is_inexact(x) else x for x in inputs], key)

    return automatically_sharded(on_any_mesh, PartitionSpec(), inputs, key), programs[0]


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _backward(residuals: Any, cotangents: Arrays) -> tuple[list[Any], None]:
    """PyTorch starts only from the outputs that are used. A zero is not the same: `0 * inf`."""
    static, inputs, key, saved = residuals
    differentiable = static.passes.program.differentiable
    used = tuple(i for i in differentiable if not isinstance(cotangents[i], SymbolicZero))
    gradients = {}
    if used:
        # For a complex number, each library's gradient is the conjugate of the other's.
        given = _only_once([cotangents[i].conj() for i in used])
        gradients = static.passes.backward(used)(inputs, key, saved, given)
    by_place = {place: vary_as(g.conj(), inputs[place]) for place, g in gradients.items()}
    return list(map(by_place.get, range(len(inputs)))), None


@jax.custom_jvp
def _only_once(arrays: Arrays) -> Arrays:
    """JAX would differentiate the steps, which know nothing of `detach` or of hooks."""
    return arrays


@_only_once.defjvp
def _no_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "a module from to_jax has no second derivative in JAX. Take the first one inside its"
        " forward, with torch.autograd.grad(..., create_graph=True)"
    )
