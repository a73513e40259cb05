"""PyTorch's 64-bit types, in a program for which JAX's x64 is off.

A step that has them runs inside a primitive, whose rules turn x64 on. `jax.enable_x64` alone would
not do, since JAX batches and lowers a program later, when that block has ended.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from npujax._core import checks
from npujax._dispatch.registration import new_primitive

TURN_ON = 'Turn on x64, with jax.config.update("jax_enable_x64", True)'
_NARROWER = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in [("i8", "i4"), ("u8", "u4"), ("f8", "f4"), ("c16", "c8")]
}


def is_wide(dtype: Any) -> bool:
    return dtype in _NARROWER


def _is_too_wide(dtype: Any) -> bool:
    return is_wide(dtype) and not jax.enable_x64.value


def with_x64(f: Callable[..., Any], *operands: Any) -> Any:
    if jax.enable_x64.value:
        return f(*operands)
    with jax.enable_x64():
        jaxpr, results = jax.make_jaxpr(f, return_shape=True)(*operands)
    outputs = _x64_p.bind(*jax.tree.leaves(operands), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _run(*operands: Any, jaxpr: Any) -> Any:
    with jax.enable_x64():
        return jaxpr_as_fun(jaxpr)(*operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> Any:
    outputs = with_x64(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), *operands)
    return outputs, [0] * len(outputs)


def _lower(ctx: Any, *operands: Any, jaxpr: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *operands)


def _no_derivative(*arguments: Any, jaxpr: Any) -> NoReturn:
    raise AssertionError("PyTorch differentiates the steps, and JAX never does")


_x64_p = new_primitive(
    "npujax_x64",
    run=_run,
    out_avals=lambda *operands, jaxpr: jaxpr.out_avals,
    jvp=_no_derivative,
    transpose=_no_derivative,
    batch=_batch,
    lower=_lower,
)


def in_float64(f: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """For a function whose terms cancel, and which PyTorch computes so too."""
    wide = np.complex128 if jnp.iscomplexobj(x) else np.float64
    return with_x64(lambda x: f(x.astype(wide)).astype(x.dtype), x)


def widened(array: Any, dtype: np.dtype) -> Any:
    """An array from the caller, in the dtype that it stands for."""
    return array if array.dtype == dtype else with_x64(lambda x: x.astype(dtype), array)


def narrowed(array: jax.Array) -> jax.Array:
    """In the dtype that the caller's JAX has for it."""
    if not _is_too_wide(array.dtype):
        return array
    return with_x64(lambda x: x.astype(_NARROWER[x.dtype]), array)


def overflows(array: jax.Array) -> jax.Array | None:
    """Whether `narrowed` would change an integer. None if it narrows none."""
    if not _is_too_wide(array.dtype) or array.dtype.kind not in "iu":
        return None
    return with_x64(lambda x: jnp.any(x.astype(_NARROWER[x.dtype]).astype(x.dtype) != x), array)


def unless_overflowed(array: jax.Array, has_overflowed: jax.Array | None) -> jax.Array:
    """Raises, which under `jit` happens as the program runs, and only if it uses the array."""
    if has_overflowed is None:
        return array
    if not checks.is_traced(has_overflowed):
        _refuse_overflow(has_overflowed)
        return array
    flag = jax.ShapeDtypeStruct((), bool)
    checked = jax.pure_callback(_refuse_overflow, flag, has_overflowed, vmap_method="broadcast_all")
    return jnp.where(checked, np.zeros((), array.dtype), array)


def _refuse_overflow(has_overflowed: Any) -> Any:
    if np.any(has_overflowed):
        raise OverflowError(f"an int64 result of the module does not fit in 32 bits. {TURN_ON}")
    return has_overflowed


def require_to_fit(name: str, array: np.ndarray) -> None:
    """For an array that JAX is about to narrow, and would wrap in silence."""
    if _is_too_wide(array.dtype) and array.dtype.kind in "iu":
        lost = array[array.astype(_NARROWER[array.dtype]) != array]
        if lost.size:
            raise OverflowError(f"{name} holds {lost[0]}, which does not fit in 32 bits. {TURN_ON}")


@jax.tree_util.register_dataclass
@dataclass
class Packed:
    """A wide array as 32-bit words, which `scan` and the like can carry."""

    words: jax.Array
    dtype: np.dtype = field(metadata={"static": True})


def packed(array: Any) -> Any:
    if not _is_too_wide(array.dtype):
        return array
    return Packed(with_x64(lambda x: x[..., None].view(np.uint32), array), array.dtype)


def unpacked(item: Any) -> Any:
    if not isinstance(item, Packed):
        return item
    return with_x64(partial(_from_words, item.dtype), item.words)


def _from_words(dtype: np.dtype, words: jax.Array) -> jax.Array:
    return words.view(dtype)[..., 0]
