"""Where an array lives, and the result shardings that explicit mesh axes need stated."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def is_local(array: jax.Array) -> bool:
    """Whether it is surely whole on one device. A tracer does not show automatic sharding."""
    mesh = jax.typeof(array).sharding.mesh
    return mesh.are_all_axes_manual or (jax.device_count() == 1 and not mesh.explicit_axes)


def spec_of(array: jax.Array) -> tuple:
    """The explicit mesh axes along which each axis is split."""
    return tuple(jax.typeof(array).sharding.spec)


def stated(spec: tuple, *operands: jax.Array) -> NamedSharding | None:
    """`spec` as an `out_sharding`, which a sum over an explicit mesh axis must be given."""
    meshes = (jax.typeof(array).sharding.mesh for array in operands)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec))


def beside(spec: tuple, last: Any) -> tuple:
    """`spec` and one more axis, which stays whole if `spec` already uses its mesh axes."""
    return *spec, None if set(jax.tree.leaves(last)) & set(jax.tree.leaves(spec)) else last


def with_spec(array: jax.Array, spec: tuple, *operands: jax.Array) -> jax.Array:
    sharding = stated(spec, array, *operands)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def aligned(array: jax.Array, like: jax.Array) -> jax.Array:
    """A parameter with the leading axes of `like`, of size 1, and split as its last ones are."""
    lead = like.ndim - array.ndim
    return jnp.expand_dims(with_spec(array, spec_of(like)[lead:], like), range(lead))


def varying(array: jax.Array) -> frozenset:
    """Inside `shard_map`, the mesh axes along which it differs from device to device."""
    return jax.typeof(array).manual_axis_type.varying


def vary_as(array: jax.Array, *others: jax.Array) -> jax.Array:
    missing = frozenset().union(*map(varying, others)) - varying(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array
