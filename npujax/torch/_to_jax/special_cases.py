"""Operators that the recorder cannot take as they come. Each function may say `NotImplemented`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._private.operators import OpOverload
from npujax.torch._to_jax import errors
from npujax.torch._to_jax.aten.table import Out
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.recorder import Recorder

_aten: Any = torch.ops.aten


def _number_of(recorder: Recorder, op: OpOverload, x: Tensor) -> Any:
    """`.item()`. For `n` and then `n + 4` it has one symbol, so that they differ by a known 4."""
    tape = recorder.tape
    value = tape.value_of(x)
    if not value.sources:
        return NotImplemented
    if x.is_complex():
        raise RefusalError(errors.NEEDS_A_VALUE)
    step = value.step
    if step and step.name == "add" and len(step.operands) == 1 and x.dtype == torch.int64:
        (first,), offsets = step.operands, step.options
        if first in tape.numbers and len(offsets) == 1:
            return tape.numbers[first] + offsets[0]
    if value not in tape.numbers:
        tape.numbers[value] = tracing.new_number(tape.fake_mode, x.dtype)
        (symbol,) = tracing.formula_of(tape.numbers[value]).free_symbols
        tape.symbols[symbol] = value
    return tape.numbers[value]


def _assertion(recorder: Recorder, op: OpOverload, condition: Any, *_: Any) -> None:
    def holds(out: Out, condition: Any) -> jax.Array:
        return jnp.all(jnp.asarray(condition))

    tape = recorder.tape
    tape.conditions.append(tape.apply("all", holds, Out((), jnp.dtype(bool)), condition))


def _true_or_failed(recorder: Recorder, op: OpOverload, conditions: Tensor) -> Any:
    """`torch.distributions` checks its arguments so."""
    if recorder.tape.is_constant(conditions):
        return NotImplemented
    _assertion(recorder, op, conditions)
    with recorder:
        return conditions.new_ones(())


def _against_a_draw(recorder: Recorder, op: OpOverload, x: Any, bound: Any = None, **_: Any) -> Any:
    """`torch.rand([]) < 0` is false. A model asks so whether to drop a layer, at a rate of 0."""
    if op not in (_aten.lt.Scalar, _aten.ge.Scalar) or type(bound) not in (int, float) or bound > 0:
        return NotImplemented
    step = recorder.tape.value_of(x).step
    if not step or step.name not in ("rand", "rand_like"):
        return NotImplemented
    with recorder:
        return torch.full_like(x, op is _aten.ge.Scalar, dtype=torch.bool)


def _with_masks(recorder: Recorder, op: OpOverload, x: Tensor, places: Any, *rest: Any) -> Any:
    """A mask among indices stands for the places where it is true."""

    def is_mask(index: Tensor | None) -> bool:
        return index is not None and index.dtype in (torch.bool, torch.uint8)

    if not any(map(is_mask, places)):
        return NotImplemented
    given = [index for index in places if index is not None]
    if rest and len(given) == 1 and given[0].dtype == torch.bool and rest[0].numel() == 1:
        return NotImplemented
    with recorder:
        parts = [index.nonzero().unbind(1) if is_mask(index) else [index] for index in places]
        return op(x, [index for part in parts for index in part], *rest)


def _counted(recorder: Recorder, op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Unlike a card, the CPU's `histc` takes no integers."""
    if x.is_floating_point() or kwargs:
        return NotImplemented
    with recorder:
        return op(x.float(), *args).to(x.dtype)


def _conjugate(recorder: Recorder, op: OpOverload, x: Any) -> Any:
    """A factor that autograd saved may arrive as a Python number."""
    if isinstance(x, Tensor):
        return NotImplemented
    with recorder:
        return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)


SPECIAL_CASES: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": _number_of,
    **dict.fromkeys(["_assert_async", "_assert_scalar"], _assertion),
    "_is_all_true": _true_or_failed,
    **dict.fromkeys(["lt", "ge"], _against_a_draw),
    "index": _with_masks,
    "index_put": _with_masks,
    "_index_put_impl": _with_masks,
    "histc": _counted,
    "_conj": _conjugate,
}
