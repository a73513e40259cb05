"""Reading and writing the arrays that `compat` updates in place."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import wraps
from itertools import combinations
from typing import Annotated, Any, TypeVar, cast

import jax
import numpy as np

from npujax._ascend.common.ascend_checks import is_staging
from npujax._ascend.common.targets import Targets
from npujax._core import checks
from npujax._core.wrapped import is_wrapped, unwrapped
from npujax._cpu import native
from npujax._dispatch import switch

# As a function of `compat` gets it. A caller may also pass a `jax.Ref` or an `nnx.Param`, which
# `ascend_operator` reads. The labels are the types in PyTorch's schemas.
Tensor = Annotated[jax.Array | np.ndarray, "Tensor"]
# An argument that the operator writes in place.
Written = Annotated[jax.Array | np.ndarray | jax.Ref, "Tensor(a!)"]
_Operator = TypeVar("_Operator", bound=Callable[..., Any])
# Most arguments have these types. Asking whether each is a `Ref` would slow a small call.
_PLAIN = frozenset([float, int, bool, str, type(None)])


def ascend_operator(f: _Operator) -> _Operator:
    """Gives a function of `compat` what holds for all of them.

    It may write the arguments that are annotated as `Written`. Any argument may be a `Ref` or an
    `nnx.Param`. A float64 NumPy array is written in float64, even with x64 off. When the call
    returns it has finished reading its NumPy arguments, which JAX would go on reading in place.
    """
    names = list(inspect.signature(f).parameters)
    written = written_names(f)

    @wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        leaves = jax.tree.leaves(given)
        is_traced = any(map(checks.is_traced, leaves))
        to_write = {name: given.get(name) for name in written}
        targets = Targets(to_write, caller=sys._getframe().f_back) if written else None

        def prepared(name: str, value: Any) -> Any:
            if type(value) in _PLAIN:
                return value
            if targets and name in written:
                return targets.for_operator(value)
            if isinstance(value, list | tuple) and any(map(is_wrapped, value)):
                value = [unwrapped(item) for item in value]
            value = unwrapped(value)
            if is_traced:  # No wait would help: a pullback reads NumPy's memory later still.
                value = jax.tree.map(_copy_if_numpy, value)
            return _contents(value)

        args = (*map(prepared, names, args), *args[len(names) :])
        kwargs = {name: prepared(name, value) for name, value in kwargs.items()}
        numpy_targets = _in_numpy(jax.tree.leaves(to_write))
        writes_float64 = any(target.dtype == np.float64 for target in numpy_targets)
        with jax.enable_x64() if writes_float64 else nullcontext():
            results = f(*args, **kwargs)
        if _in_numpy(leaves):
            jax.block_until_ready(results)
        return targets.finish(f.__name__, results) if targets else results

    return cast(_Operator, call)


def written_names(f: Callable[..., Any]) -> list[str]:
    """Those of the arguments that it writes in place."""
    parameters = inspect.signature(f, eval_str=True).parameters.values()
    return [
        p.name for p in parameters if p.annotation in (Written, Written | None, Sequence[Written])
    ]


def _contents(value: Any) -> Any:
    is_ref = not isinstance(value, np.ndarray) and isinstance(value, jax.Ref)
    return value[...] if is_ref else value


def _copy_if_numpy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _in_numpy(leaves: list[Any]) -> list[np.ndarray]:
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]


def read(*values: Any) -> list[Any]:
    """The values, with each `Ref` replaced by its contents, once they are seen to be together."""
    arrays = list(map(_contents, values))
    require_one_device(*arrays)
    return arrays


def require_one_device(*values: Any) -> None:
    places = [
        a.sharding.device_set
        for a in values
        if isinstance(a, jax.Array) and not checks.is_traced(a) and a.committed
    ]
    for place in places:
        if place != places[0]:
            first, second = (", ".join(sorted(map(str, p))) for p in (places[0], place))
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices,"
                f" {first} and {second}!"
            )


def check_writable(**targets: Written) -> None:
    in_numpy = {name: target for name, target in targets.items() if isinstance(target, np.ndarray)}
    if in_numpy and is_staging():  # It would be written once, and not at each run.
        raise _not_under_tracing(next(iter(in_numpy)))
    for name, target in in_numpy.items():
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
    if checks.is_traced(result):
        raise _not_under_tracing(name)
    return np.asarray(result)


def _not_under_tracing(name: str) -> TypeError:
    return TypeError(
        f"{name} is a NumPy array, which cannot be written under jit, grad or vmap;"
        " pass a jax.Ref (jax.new_ref), or a jax.Array and use the result"
    )


def host_runner(targets: Sequence[Written], inputs: Sequence[Any]) -> native.Run | None:
    """What runs a kernel on the memory of `targets` itself, or None if that cannot be done.

    XLA cannot be given NumPy's memory to write, so through it every result would be copied back.
    """
    instruction_set = switch.current().instruction_set
    in_numpy = all(
        isinstance(a, np.ndarray) and a.flags.c_contiguous and a.flags.aligned for a in targets
    )
    if not (instruction_set and in_numpy) or any(map(checks.is_traced, inputs)):
        return None
    arrays = [a for a in (*targets, *inputs) if a is not None]
    if not all(a.dtype in native.DTYPES and a.size > 0 for a in arrays):
        return None
    return native.run_on_host(instruction_set)


def host_input(value: Any, targets: Sequence[Any]) -> Any:
    """`value`, unless it is None, as a contiguous array that writing `targets` does not change."""
    if value is None:
        return None
    array = np.require(value, requirements=["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    overlaps = any(np.may_share_memory(array, target) for target in targets)
    return array.copy() if overlaps else array


def write(targets: Mapping[str, Written], results: Sequence[jax.Array]) -> tuple[Written, ...]:
    """Each target that can be written, holding its result, and otherwise the result."""
    # Every result is fetched before any is written: JAX may still be reading the NumPy arrays,
    # and a refusal must come before the first write.
    ready: list[Written] = [
        to_host(name, result) if isinstance(target, np.ndarray) else result
        for (name, target), result in zip(targets.items(), results, strict=True)
    ]
    if any(isinstance(target, jax.Ref) for target in targets.values()):
        jax.block_until_ready(ready)  # The caller cannot wait for a `Ref`.
    for i, target in enumerate(targets.values()):
        if isinstance(target, np.ndarray | jax.Ref):
            target[...] = ready[i]
            ready[i] = target
    return tuple(ready)
