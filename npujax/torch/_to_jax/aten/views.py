"""Views: how each is read from the array that it views, and how it is written back there.

A view that has no entry here is read and written by its strides.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core.spoiling import spoiled
from npujax.torch._to_jax.aten.table import RULES, Out, Rule, along, cast


class ViewRules(NamedTuple):
    """`read` takes the parent, and `write` the parent and the view's new values."""

    read: Rule
    write: Rule | None


class Strided(NamedTuple):
    """Where an array's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def extent(self) -> int:
        """How many elements the storage must have."""
        if 0 in self.shape:
            return 0
        axes = zip(self.shape, self.strides, strict=True)
        return 1 + self.offset + sum((size - 1) * stride for size, stride in axes)

    @property
    def is_plain(self) -> bool:
        """Whether the elements lie in their own order, from the start."""
        plain = [int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape))]
        axes = zip(self.shape, self.strides, plain, strict=True)
        return self.offset == 0 and all(size == 1 or own == usual for size, own, usual in axes)

    def places(self) -> jax.Array:
        places = jnp.full(self.shape, self.offset, int)
        for index, stride in zip(jnp.indices(self.shape, sparse=True), self.strides, strict=True):
            places += index * stride
        return places


def _storage(base: jax.Array, of_base: Strided, extent: int) -> jax.Array:
    extent = max(extent, of_base.extent)
    if of_base.is_plain:
        return jnp.pad(base.ravel(), (0, extent - base.size))
    return jnp.zeros(extent, base.dtype).at[of_base.places()].set(base)


def read_by_strides(out: Out, base: jax.Array, of_base: Any, of_view: Any) -> jax.Array:
    of_base, of_view = Strided(*of_base), Strided(*of_view)
    if of_view.extent == 0:
        return jnp.zeros(out.shape, out.dtype)
    return _storage(base, of_base, of_view.extent)[of_view.places()]


def write_by_strides(
    out: Out, base: jax.Array, new: jax.Array, of_base: Any, of_view: Any
) -> jax.Array:
    of_base, of_view = Strided(*of_base), Strided(*of_view)
    if 0 in (base.size, new.size):
        return base
    storage = _storage(base, of_base, of_view.extent).at[of_view.places()].set(new)
    return (
        storage[: base.size].reshape(base.shape) if of_base.is_plain else storage[of_base.places()]
    )


def _reshaped(out: Out, x: jax.Array, *_: Any) -> jax.Array:
    return x.reshape(out.shape)


def _expanded(out: Out, x: jax.Array, *_: Any, **options: Any) -> jax.Array:
    return jnp.broadcast_to(x, out.shape)


def _permuted(out: Out, x: jax.Array, dims: Sequence[int]) -> jax.Array:
    return x.transpose(dims) if x.ndim else x


def _write_permuted(out: Out, parent: jax.Array, new: jax.Array, dims: Sequence[int]) -> jax.Array:
    return _permuted(out, new, np.argsort([dim % len(dims) for dim in dims]).tolist())


def _transposed(out: Out, x: jax.Array, first: int = 0, second: int = -1) -> jax.Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


def _sliced(
    out: Out, x: jax.Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> jax.Array:
    if isinstance(start, jax.Array):
        return lax.dynamic_slice_in_dim(x, start, out.shape[dim], dim % x.ndim)
    return x[along(dim, slice(start, end, step))]


def write_sliced(
    out: Out,
    parent: jax.Array,
    new: jax.Array,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> jax.Array:
    new = cast(new, out.dtype)
    if step != 1:
        return parent.at[along(dim, slice(start, end, step))].set(new)
    if not isinstance(start, jax.Array):
        start = range(parent.shape[dim])[start:end].start
    return lax.dynamic_update_slice_in_dim(parent, new, start, dim % parent.ndim)


def _is_outside(index: Any, size: int) -> jax.Array | None:
    """PyTorch has checked an index that is not traced."""
    return (index < -size) | (index >= size) if isinstance(index, jax.Array) else None


def _selected(out: Out, x: jax.Array, dim: int, index: Any) -> jax.Array:
    return spoiled(x[along(dim, index)], _is_outside(index, x.shape[dim]))


def _write_selected(out: Out, parent: jax.Array, new: jax.Array, dim: int, index: Any) -> jax.Array:
    new = spoiled(cast(new, out.dtype), _is_outside(index, parent.shape[dim]))
    return lax.dynamic_update_index_in_dim(parent, new, index, dim % parent.ndim)


def _reinterpreted(out: Out, x: jax.Array, *_: Any) -> jax.Array:
    return x.ravel().view(out.dtype).reshape(out.shape)


def _its_own_inverse(read: Rule) -> ViewRules:
    return ViewRules(read, lambda out, parent, new, *arguments: read(out, new, *arguments))


_RESHAPES = "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"
VIEWS: dict[str, ViewRules] = {
    **dict.fromkeys(_RESHAPES, _its_own_inverse(_reshaped)),
    **dict.fromkeys(["t", "transpose"], _its_own_inverse(_transposed)),
    **dict.fromkeys(
        ["view.dtype", "view_as_real", "view_as_complex"], _its_own_inverse(_reinterpreted)
    ),
    "_conj": _its_own_inverse(lambda out, x: jnp.conj(x)),
    "_neg_view": _its_own_inverse(lambda out, x: -x),
    "expand": ViewRules(_expanded, None),
    "permute": ViewRules(_permuted, _write_permuted),
    "slice": ViewRules(_sliced, write_sliced),
    "select": ViewRules(_selected, _write_selected),
}
RULES |= {f"{name}_copy": VIEWS[name].read for name in VIEWS if "." not in name}
RULES["view_copy.dtype"] = _reinterpreted
RULES["slice_scatter"] = write_sliced
RULES["select_scatter"] = _write_selected
