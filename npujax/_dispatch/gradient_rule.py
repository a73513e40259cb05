"""Gives a function a `jax.custom_vjp`, and the forward mode that JAX would then refuse.

A `jax.custom_jvp` goes around it, whose tangents are one `LinearMap`. In forward mode that map is
the derivative of the formula. In reverse mode JAX transposes it, and that runs the `custom_vjp`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.interpreters import ad

from npujax._dispatch.derivatives import of_leaves
from npujax._dispatch.linear_map import Arrays, LinearMap

Function = Callable[..., Any]


def with_gradient_rule(
    forward: Function,
    forward_and_save: Function,
    pullback: Function,
    *,
    static_count: int = 0,
    symbolic_zeros: bool = False,
    is_linear_in_first: bool = False,
    differentiated_at: Function | None = None,
) -> Function:
    """`forward`, with a reverse rule of its own. Every result must be an array of floats.

    JAX does not yet know the mode when it decides what to keep, so reverse mode also keeps what
    forward mode would read. By default that is every argument. If `forward_and_save` keeps less,
    say so with one of the last two options.

    Args:
        forward: Forward mode differentiates it as it stands.
        forward_and_save: As for `jax.custom_vjp.defvjp`. It must call `forward` or a pass, and not
            the function that is returned here.
        pullback: As for `defvjp`.
        static_count: How many of the first arguments are not arrays.
        symbolic_zeros: As for `defvjp`.
        is_linear_in_first: Whether `forward` is linear in its first array. That array is then read
            only if another is differentiated too.
        differentiated_at: From the results and the arguments that are not static, other arguments
            at which `forward` has the same derivative. Some may come from `zeros_for`. Any that it
            adds at the end are constants.
    """
    static_argnums = tuple(range(static_count))
    # The lambdas keep JAX from filling in default arguments, which the rules do not take.
    reverse = jax.custom_vjp(lambda *given: forward(*given), nondiff_argnums=static_argnums)
    reverse.defvjp(forward_and_save, pullback, symbolic_zeros=symbolic_zeros)

    def with_tangents(*arguments: Any) -> tuple[Any, Any]:
        *static, primals, tangents = arguments
        tangents = jax.tree.leaves(tangents)
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        of_moving, moving_primals = of_leaves(partial(reverse, *static), primals, moving)
        results, linearized = jax.linearize(of_moving, *moving_primals)

        point = differentiated_at(results, *primals) if differentiated_at else primals
        if is_linear_in_first and moving == [0]:
            point = zeros_for(point[0]), *point[1:]
        constants, restore = _arrays_of((point, linearized))
        in_avals = [jax.typeof(primal) for primal in moving_primals]
        out_leaves, out_tree = jax.tree.flatten(results)

        def push(constants: Arrays, tangents: Arrays) -> Arrays:
            point, _ = restore(constants)
            return _pushed(partial(forward, *static), point, moving, tangents)

        def pull(constants: Arrays, cotangents: Arrays) -> Arrays:
            _, linearized = restore(constants)
            return _pulled(linearized, in_avals, cotangents)

        out_avals = tuple(jax.typeof(result).to_tangent_aval() for result in out_leaves)
        linear_map = LinearMap(pullback.__module__, push, pull, len(constants), out_avals)
        out_tangents = linear_map(constants, [tangents[i] for i in moving])
        return results, jax.tree.unflatten(out_tree, out_tangents)

    either_mode = jax.custom_jvp(lambda *given: reverse(*given), nondiff_argnums=static_argnums)
    either_mode.defjvp(with_tangents, symbolic_zeros=True)
    return either_mode


def zeros_for(array: jax.Array) -> SymbolicZero:
    """Zeros like `array`, which take no memory until forward mode reads them."""
    return zero_from_primal(array, symbolic_zeros=True)


def _arrays_of(tree: Any) -> tuple[list[Any], Callable[[Arrays], Any]]:
    """The distinct arrays of a tree, and what builds the tree again from such a list."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {id(leaf): leaf for leaf in leaves if not isinstance(leaf, SymbolicZero)}
    places = {key: place for place, key in enumerate(arrays)}
    sources = [leaf if isinstance(leaf, SymbolicZero) else places[id(leaf)] for leaf in leaves]

    def restore(arrays: Arrays) -> Any:
        restored = [arrays[source] if isinstance(source, int) else source for source in sources]
        return jax.tree.unflatten(structure, restored)

    return list(arrays.values()), restore


def _pushed(f: Function, point: Any, moving: list[int], tangents: Arrays) -> Arrays:
    def as_array(leaf: Any) -> Any:
        return ad.zeros_like_aval(leaf.aval) if isinstance(leaf, SymbolicZero) else leaf

    of_moving, primals = of_leaves(f, jax.tree.map(as_array, point), moving)
    _, out_tangents = jax.jvp(of_moving, primals, list(tangents))
    return jax.tree.leaves(out_tangents)


def _pulled(linearized: Function, in_avals: Arrays, cotangents: Arrays) -> Arrays:
    # The results that have no cotangent are left out, so that the pullback sees symbolic zeros.
    used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]

    def used_tangents(*tangents: jax.Array) -> list[jax.Array]:
        out_tangents = jax.tree.leaves(linearized(*tangents))
        return [out_tangents[i] for i in used]

    transposed = jax.linear_transpose(used_tangents, *map(ad.zeros_like_aval, in_avals))
    return list(transposed([cotangents[i] for i in used]))
