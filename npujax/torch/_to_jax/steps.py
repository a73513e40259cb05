"""What tracing leaves: steps, each a JAX function from some values to others. None writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax.torch._to_jax import wide
from npujax.torch._to_jax.aten.table import Out, cast

Compute = Callable[..., Sequence[Any]]


class Source(Flag):
    """What a value depends on. A *constant* depends on none of these."""

    PARAMETER = auto()
    BUFFER = auto()
    INPUT = auto()
    KEY = auto()
    COTANGENT = auto()


CONSTANT = Source(0)


@dataclass(eq=False)
class Value:
    """An array or, if it has no `out`, any tree of arrays. One without a step is given."""

    out: Out | None
    sources: Source
    step: "Step | None" = field(default=None, repr=False)

    @property
    def is_wide(self) -> bool:
        if self.out is None:
            return self.step is not None and self.step.is_wide
        return wide.is_wide(self.out.dtype)


@dataclass(eq=False)
class Step:
    """`compute` takes the arrays of the `operands`, and gives one for each of the `results`.

    Attributes:
        compute: None if JAX has no form of the operator.
        options: Its other arguments.
        line: Where the module calls it, if an error may need that.
    """

    number: int
    name: str
    compute: Compute | None
    operands: Sequence[Value]
    options: Sequence[Any] = ()
    results: Sequence[Value] = ()
    is_wide: bool = False
    line: str = ""


def steps_for(
    values: Iterable[Value], known: Callable[[Value], bool] = lambda value: False
) -> list[Step]:
    """Those that compute the values from what is known or given, in their order."""
    needed, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.step and value.step not in needed and not known(value):
            needed.add(value.step)
            pending += value.step.operands
    return sorted(needed, key=lambda step: step.number)


def require_rules(steps: Iterable[Step]) -> None:
    lines = {step.name: step.line for step in steps if step.compute is None}
    if lines:
        names, places = ", ".join(sorted(lines)), "".join(dict.fromkeys(lines.values()))
        raise NotImplementedError(f"npujax has no JAX form of {names}{places}")


def run(steps: Iterable[Step], arrays: dict[Value, Any]) -> None:
    """Adds the array of each result to `arrays`."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for step in steps:
            operands, compute = [arrays[value] for value in step.operands], partial(_results, step)
            results = wide.with_x64(compute, *operands) if step.is_wide else compute(*operands)
            arrays.update(zip(step.results, results, strict=True))


def _results(step: Step, *operands: Any) -> list[Any]:
    assert step.compute
    results = []
    for value, result in zip(step.results, step.compute(*operands), strict=True):
        if value.out:
            result = cast(result, value.out.dtype)
            result = jnp.asarray(result) if isinstance(result, np.ndarray) else result
            assert result.shape == value.out.shape, f"{step.name} gave {result.shape}, {value.out}"
        results.append(result)
    return results


# Their integers are places or counts of elements, which fit in 32 bits.
_PLACES = {"argmax", "argmin", "multinomial", "randperm", "searchsorted", "bucketize", "histc"}
# These give no integer that is larger than those they are given.
_BOUNDED = {
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "permute", "t", "transpose", "expand"),
    *("slice", "select", "index", "index_select", "gather", "cat", "stack", "repeat", "flip"),
    *("clone", "copy", "_to_copy", "where", "masked_fill", "clamp", "remainder", "floor_divide"),
    *("write slice", "write select", "index_copy", "zeros", "zeros_like", "ones", "ones_like"),
    *("full", "full_like", "fill", "scalar_tensor", "arange", "amax", "amin"),
}
_WITH_PLACES = {"max", "min", "sort", "topk"}


def may_overflow(result: Value) -> bool:
    """Whether an int64 result might not fit in 32 bits, though what the caller gave did."""

    def fits_by_itself(value: Value) -> bool:
        assert value.step
        name, is_second = value.step.name, value is not value.step.results[0]
        is_narrow = value.out is not None and value.out.dtype.kind in "biu" and not value.is_wide
        return is_narrow or name in _PLACES or (name in _WITH_PLACES and is_second)

    def is_bounded(step: Step) -> bool:
        dtypes = [value.out.dtype if value.out else None for value in step.operands]
        largest = max((abs(n) for n in step.options if isinstance(n, int | float)), default=0)
        if any(dtype is None or dtype.kind not in "biu" for dtype in dtypes):
            return False
        if step.name in ("sum", "cumsum"):
            return dtypes == [bool]
        if step.name in ("add", "sub"):  # A counter would take 2^31 calls to overflow.
            return len(dtypes) == 1 and largest <= 1
        is_a_slice = step.name.endswith("slice")  # Its end may be the largest int64.
        return step.name in _BOUNDED | _WITH_PLACES and (largest < 2**31 or is_a_slice)

    return not all(map(is_bounded, steps_for([result], fits_by_itself)))
