"""The result shardings that explicit mesh axes need stated, and the sums that gradients need."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def spec_of(array: jax.Array) -> tuple:
    """The explicit mesh axes along which each axis is split."""
    return tuple(jax.typeof(array).sharding.spec)


def explicit_out_sharding(spec: tuple, *operands: jax.Array) -> NamedSharding | None:
    """`spec` as an `out_sharding`, which a sum over an explicit mesh axis must be given."""
    meshes = (jax.typeof(array).sharding.mesh for array in operands)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec))


def append_axis_spec(spec: tuple, last: Any) -> tuple:
    """`spec` and one more axis, which stays whole if `spec` already uses its mesh axes."""
    already_used = set(jax.tree.leaves(last)) & set(jax.tree.leaves(spec))
    return (*spec, None if already_used else last)


def with_spec(array: jax.Array, spec: tuple, *operands: jax.Array) -> jax.Array:
    sharding = explicit_out_sharding(spec, array, *operands)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def broadcast_param_like(param: jax.Array, like: jax.Array) -> jax.Array:
    """`param` with the leading axes of `like`, of size 1, and split as its last ones are."""
    leading_axes = like.ndim - param.ndim
    axes = zip(spec_of(like)[leading_axes:], param.shape, strict=True)
    param = with_spec(param, tuple(None if size == 1 else axis for axis, size in axes), like)
    return jnp.expand_dims(param, range(leading_axes))


def automatically_sharded(f: Callable[..., Any], specs: Any, *arguments: Any) -> Any:
    """`f(*arguments)`, with explicit mesh axes left to the compiler until the results.

    It is for code that gathers or reshapes too freely to state each sharding. `specs` is a
    `PartitionSpec` for each result.
    """
    sharding = explicit_out_sharding((), *jax.tree.leaves(arguments))
    if sharding is None:
        return f(*arguments)
    shardings = jax.tree.map(partial(NamedSharding, sharding.mesh), specs)
    automatic = jax.sharding.auto_axes(f, axes=sharding.mesh.explicit_axes, out_sharding=shardings)
    if sharding.mesh.manual_axes:
        # `shard_map` gives the wrong mesh to what such code saves for its backward pass, and so
        # nothing but the arguments may be saved.
        automatic = jax.checkpoint(automatic)
    return automatic(*arguments)


def varying_axes(array: jax.Array) -> frozenset:
    """Inside `shard_map`, the mesh axes along which it differs from device to device."""
    return jax.typeof(array).manual_axis_type.varying


def vary_as(array: jax.Array, *others: jax.Array) -> jax.Array:
    missing = frozenset().union(*map(varying_axes, others)) - varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def vary_alike(tree: Any) -> Any:
    """Inside `shard_map`, each array as differing along every mesh axis along which any does."""
    arrays = jax.tree.leaves(tree)
    return jax.tree.map(lambda array: vary_as(array, *arrays), tree)


def gradient_of(primal: jax.Array, terms: jax.Array) -> jax.Array:
    """The last step of a backward rule: sums `terms` wherever `primal` is shared, and rounds once.

    It is shared along its axes of size 1, the leading axes that it lacks and, inside `shard_map`,
    the mesh axes over which it does not vary. Transposing a broadcast addition finds them all.
    """

    def broadcast(primal: jax.Array) -> jax.Array:
        return terms + broadcast_param_like(primal.astype(terms.dtype), terms)

    _, pull = jax.vjp(broadcast, primal)
    (gradient,) = pull(terms)
    return gradient
