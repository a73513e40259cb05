"""Reading and writing the arrays that `compat` updates in place."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import jax
import numpy as np

from npujax import _checks

# A `jax.Array`, a `jax.Ref` or a `numpy.ndarray`.
Tensor = Any

# Results of this many values are still in the cache when they are copied back, and reuse their
# memory. That makes an update of large NumPy arrays 2 to 3 times faster than one call does.
_SLAB = 2**18


def read(*values: Any) -> list[Any]:
    """The values, with each `Ref` replaced by its contents, once they are seen to be together."""
    arrays = [value[...] if isinstance(value, jax.Ref) else value for value in values]
    places = [
        a.sharding.device_set
        for a in arrays
        if isinstance(a, jax.Array) and not _checks.is_traced(a) and a.committed
    ]
    for place in places:
        if place != places[0]:
            first, second = (", ".join(sorted(map(str, p))) for p in (places[0], place))
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices,"
                f" {first} and {second}!"
            )
    return arrays


def check_writable(**targets: Tensor) -> None:
    for name, target in targets.items():
        if not isinstance(target, np.ndarray):
            continue
        if not target.flags.writeable:
            raise ValueError(f"{name} is written in place, but is a read-only NumPy array")
        repeats = any(s == 0 and n > 1 for s, n in zip(target.strides, target.shape, strict=True))
        if repeats and target.size:
            raise ValueError(f"{name} is written in place, but its elements share memory")
    for (name, a), (other, b) in combinations(targets.items(), 2):
        both_numpy = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
        if np.shares_memory(a, b) if both_numpy else (a is b and isinstance(a, jax.Ref)):
            raise ValueError(f"{name} and {other} are written in place, but share memory")


def to_host(name: str, result: jax.Array) -> np.ndarray:
    if _checks.is_traced(result):
        raise TypeError(
            f"{name} is a NumPy array, which cannot be written under jit, grad or vmap;"
            " pass a jax.Ref (jax.new_ref), or a jax.Array and use the result"
        )
    return np.asarray(result)


def update(
    targets: dict[str, Tensor], step: Callable[..., Sequence[jax.Array]], *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Writes the elementwise `step(*targets, *inputs)` to `targets`, as `write` does."""
    arrays = read(*targets.values(), *inputs)
    plain = all(
        type(a) is np.ndarray and a.shape == arrays[0].shape and a.flags.c_contiguous
        for a in arrays
    )
    if not plain or any(np.may_share_memory(a, b) for a, b in combinations(arrays, 2)):
        return write(targets, step(*arrays))
    # With the shapes equal, whatever is refused is refused at the first slab.
    for start in range(0, max(1, arrays[0].size), _SLAB):
        slabs = [a.reshape(-1)[start : start + _SLAB] for a in arrays]
        write(dict(zip(targets, slabs, strict=False)), step(*slabs))
    return tuple(targets.values())


def write(targets: dict[str, Tensor], results: Sequence[jax.Array]) -> tuple[Tensor, ...]:
    """Each target that can be written, holding its result, and otherwise the result."""
    # Every result is fetched before any is written: JAX may still be reading the NumPy arrays,
    # and a refusal must come before the first write.
    ready: list[Tensor] = [
        to_host(name, result) if isinstance(target, np.ndarray) else result
        for (name, target), result in zip(targets.items(), results, strict=True)
    ]
    for i, target in enumerate(targets.values()):
        if isinstance(target, np.ndarray | jax.Ref):
            target[...] = ready[i]
            ready[i] = target
    return tuple(ready)
