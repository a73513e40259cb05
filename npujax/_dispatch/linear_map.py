"""A primitive for a linear function whose transpose is written separately.

An operator's tangents are such a function. Forward mode runs it, and reverse mode only transposes
it, so each half is traced only if it is used. JAX's own `linear_call` does not work under `vmap`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad, mlir

from npujax._dispatch import derivatives
from npujax._dispatch.registration import new_primitive

Arrays = Sequence[Any]


@dataclass(frozen=True, eq=False)
class LinearMap:
    """Both functions first take the constants: the arrays in which the map need not be linear."""

    name: str
    push: Callable[[Arrays, Arrays], Arrays]  # From the inputs to the outputs.
    pull: Callable[[Arrays, Arrays], Arrays]  # The transpose. None is a cotangent of zero.
    constant_count: int
    out_avals: tuple[Any, ...]

    def __call__(self, constants: Arrays, inputs: Arrays) -> Any:
        return _linear_p.bind(*constants, *inputs, linear_map=self)

    def split(self, per_operand: Arrays) -> tuple[list[Any], list[Any]]:
        """The items for the constants, and those for the inputs."""
        return list(per_operand[: self.constant_count]), list(per_operand[self.constant_count :])

    def __repr__(self) -> str:
        return self.name


def _run(*operands: Any, linear_map: LinearMap) -> Any:
    return linear_map.push(*linear_map.split(operands))


def _jvp(primals: Arrays, tangents: Arrays, *, linear_map: LinearMap) -> Any:
    constants, inputs = linear_map.split(primals)
    constant_tangents, input_tangents = linear_map.split(tangents)
    if all(isinstance(tangent, ad.Zero) for tangent in constant_tangents):
        input_tangents = [ad.instantiate_zeros(tangent) for tangent in input_tangents]
        return linear_map(constants, inputs), linear_map(constants, input_tangents)
    return derivatives.jvp(partial(_run, linear_map=linear_map), primals, tangents)


def _transpose(cotangents: Arrays, *operands: Any, linear_map: LinearMap) -> list[Any]:
    constants, inputs = linear_map.split(operands)
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in nonzero):
        return [None] * len(operands)
    pairs = zip(inputs, linear_map.pull(constants, nonzero), strict=True)
    gradients = [gradient if ad.is_undefined_primal(given) else None for given, gradient in pairs]
    return [None] * len(constants) + gradients


def _batch(operands: Arrays, axes: Arrays, *, linear_map: LinearMap) -> Any:
    constants, inputs = linear_map.split(operands)
    constant_axes, input_axes = linear_map.split(axes)
    push = jax.vmap(linear_map.push, (constant_axes, input_axes))

    def pull(constants: Arrays, cotangents: Arrays) -> list[jax.Array]:
        out_axes = [0 if axis is None else axis for axis in input_axes]
        stacks = jax.vmap(linear_map.pull, (constant_axes, 0), out_axes)(constants, cotangents)
        # An input that the batch shares gets the sum of its elements' gradients.
        pairs = zip(stacks, input_axes, strict=True)
        return [stack.sum(0) if axis is None else stack for stack, axis in pairs]

    def zero_outputs(*operands: Any) -> list[jax.Array]:
        return [ad.zeros_like_aval(aval) for aval in linear_map.out_avals]

    # This finds the outputs' types without tracing `push`.
    out_avals = jax.make_jaxpr(jax.vmap(zero_outputs, tuple(axes)))(*operands).out_avals
    batched = replace(linear_map, push=push, pull=pull, out_avals=tuple(out_avals))
    return batched(constants, inputs), [0] * len(out_avals)


_linear_p = new_primitive(
    "npujax_linear_map",
    run=_run,
    out_avals=lambda *operands, linear_map: linear_map.out_avals,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    lower=mlir.lower_fun(_run),
)
