"""A primitive for a linear function whose transpose is written separately.

An operator's tangents are such a function. Forward mode runs it, and reverse mode only transposes
it, so each half is traced only if it is used. JAX's own `linear_call` does not work under `vmap`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from npujax._core import derivatives

Arrays = Sequence[Any]


@dataclass(frozen=True, eq=False)
class LinearMap:
    """Both functions first take the constants: the arrays in which the map need not be linear."""

    name: str
    push: Callable[[Arrays, Arrays], Arrays]  # From the inputs to the outputs.
    pull: Callable[[Arrays, Arrays], Arrays]  # The transpose. None is a cotangent of zero.
    out_avals: tuple[Any, ...]

    def __call__(self, constants: Arrays, inputs: Arrays) -> Any:
        return _linear_p.bind(*constants, *inputs, linear_map=self, constant_count=len(constants))

    def __repr__(self) -> str:
        return self.name


def _split(operands: Arrays, constant_count: int) -> tuple[list[Any], list[Any]]:
    return list(operands[:constant_count]), list(operands[constant_count:])


def _run(*operands: Any, linear_map: LinearMap, constant_count: int) -> Any:
    return linear_map.push(*_split(operands, constant_count))


def _jvp(primals: Arrays, tangents: Arrays, *, linear_map: LinearMap, constant_count: int) -> Any:
    constants, inputs = _split(primals, constant_count)
    constant_tangents, input_tangents = _split(tangents, constant_count)
    if all(isinstance(tangent, ad.Zero) for tangent in constant_tangents):
        input_tangents = [ad.instantiate_zeros(tangent) for tangent in input_tangents]
        return linear_map(constants, inputs), linear_map(constants, input_tangents)

    def push(*operands: Any) -> Any:
        return linear_map.push(*_split(operands, constant_count))

    return derivatives.jvp(push, primals, tangents)


def _transpose(
    cotangents: Arrays, *operands: Any, linear_map: LinearMap, constant_count: int
) -> list[Any]:
    constants, inputs = _split(operands, constant_count)
    nonzero = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in nonzero):
        return [None] * len(operands)
    pairs = zip(inputs, linear_map.pull(constants, nonzero), strict=True)
    gradients = [gradient if ad.is_undefined_primal(given) else None for given, gradient in pairs]
    return [None] * constant_count + gradients


def _batch(operands: Arrays, axes: Arrays, *, linear_map: LinearMap, constant_count: int) -> Any:
    constants, inputs = _split(operands, constant_count)
    constant_axes, input_axes = _split(axes, constant_count)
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


_linear_p = Primitive("npujax_linear_map")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(lambda *operands, linear_map, constant_count: linear_map.out_avals)
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_run), cacheable=False)
