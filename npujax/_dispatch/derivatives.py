"""Derivatives for our primitives, from a function of their operands that JAX can differentiate."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

Flat = Callable[..., Sequence[jax.Array]]  # From a list of operands to a list of results.


def jvp(f: Flat, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The results and their tangents."""
    # Zero tangents are left out: times an infinite derivative, they would give NaN.
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    of_moving = _of_some(f, primals, moving)
    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def transpose(f: Flat, cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """The cotangent of each operand in which `f` is linear, and None for the others."""
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    zeros = [ad.zeros_like_aval(operands[i].aval) for i in linear]
    _, pull = jax.vjp(_of_some(f, operands, linear), *zeros)
    gradients = pull([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    by_index = dict(zip(linear, gradients, strict=True))
    return [by_index.get(i) for i in range(len(operands))]


def of_leaves(
    f: Callable[..., Any], arguments: Any, chosen: list[int]
) -> tuple[Callable[..., Any], list[Any]]:
    """`f` as a function of the `chosen` leaves of its arguments, and those leaves."""
    leaves, tree = jax.tree.flatten(arguments)
    of_chosen = _of_some(lambda *leaves: f(*jax.tree.unflatten(tree, leaves)), leaves, chosen)
    return of_chosen, [leaves[i] for i in chosen]


def _of_some(f: Flat, operands: Sequence[Any], free: list[int]) -> Flat:
    """`f` as a function of the operands at the `free` indices."""

    def partially_applied(*values: jax.Array) -> Any:
        given = dict(zip(free, values, strict=True))
        return f(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return partially_applied
