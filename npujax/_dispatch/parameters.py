"""Lets `vmap` add tokens to an operator before the operator is differentiated.

JAX batches a `custom_vjp`'s backward rule as it stands. Under `grad(vmap(f))`, a parameter that the
batch shares would get a gradient for each element, and only then their sum. This primitive stands
for the whole operator, so it sees the batch first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from npujax._dispatch import derivatives
from npujax._dispatch.primitive import with_batch_in_front
from npujax._dispatch.registration import new_primitive

# From a tree of arrays for the tokens and a tree of parameters to a tree of results.
Operator = Callable[[Any, Any], Any]


def with_shared_parameters(
    f: Operator, tokens: Any, parameters: Any, for_a_batch: Operator | None = None
) -> Any:
    """`f(tokens, parameters)`, which a `vmap` that shares the parameters calls just once.

    `for_a_batch` is what it calls then. Each array of its `tokens`, and each of its results, has
    the batch as one more leading axis. It may be left out if `f` takes any number of those.
    """
    jaxpr, results = jax.make_jaxpr(f, return_shape=True)(tokens, parameters)
    call = _Call(
        f=f,
        for_a_batch=for_a_batch or partial(with_shared_parameters, f),
        argument_tree=jax.tree.structure((tokens, parameters)),
        jaxpr=jaxpr,
    )
    outputs = _shared_p.bind(*jax.tree.leaves((tokens, parameters)), call=call)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


@dataclass(frozen=True, eq=False)
class _Call:
    f: Operator
    for_a_batch: Operator
    argument_tree: Any
    jaxpr: Any  # Of `f`, for these shapes.

    def __repr__(self) -> str:
        return str(self.jaxpr)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: _Call) -> Any:
    operands, count = with_batch_in_front(operands, axes)
    tokens, parameters = call.argument_tree.unflatten(operands)
    are_mapped = call.argument_tree.unflatten([axis is not None for axis in axes])
    tokens_are_mapped, parameters_are_mapped = are_mapped

    def with_batch_axis(array: jax.Array, is_mapped: bool) -> jax.Array:
        return array if is_mapped else jnp.broadcast_to(array, (count, *array.shape))

    def on_axis(axis: int, flags: Any) -> Any:
        return jax.tree.map(lambda is_mapped: axis if is_mapped else None, flags)

    if any(jax.tree.leaves(parameters_are_mapped)):
        # Each element has parameters of its own. An outer `vmap` may still share them all, and
        # then its batch comes before this one.
        parameter_axes = on_axis(0, parameters_are_mapped)
        f = jax.vmap(call.f, (on_axis(0, tokens_are_mapped), parameter_axes))
        for_a_batch = jax.vmap(call.for_a_batch, (on_axis(1, tokens_are_mapped), parameter_axes), 1)
        results = with_shared_parameters(f, tokens, parameters, for_a_batch)
    else:
        tokens = jax.tree.map(with_batch_axis, tokens, tokens_are_mapped)
        results = call.for_a_batch(tokens, parameters)
    outputs = jax.tree.leaves(results)
    return outputs, [0] * len(outputs)


def _run(*operands: Any, call: _Call) -> Any:
    return jaxpr_as_fun(call.jaxpr)(*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    return derivatives.jvp(jaxpr_as_fun(call.jaxpr), primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call) -> Any:
    return derivatives.transpose(jaxpr_as_fun(call.jaxpr), cotangents, operands)


_shared_p = new_primitive(
    "npujax_shared_parameters",
    run=_run,
    out_avals=lambda *operands, call: call.jaxpr.out_avals,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    lower=mlir.lower_fun(_run),
)
