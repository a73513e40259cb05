"""A form of a pass, as it stands for one call between tracing and lowering."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from npujax._dispatch import gpu
from npujax._dispatch.forms import Form


class Candidate(NamedTuple):
    """A form with its `function`, or with the `reason` for which it declined the traced call."""

    form: Form
    # It takes the indices of the operands that the caller keeps, and then the operands.
    function: Callable[..., Any] | None = None
    reason: str | None = None
    traced: ClosedJaxpr | None = None  # A GPU kernel's function, for this call's operands.


def tried_in_order(
    candidates: Sequence[Candidate], operands: Sequence[Any]
) -> tuple[Candidate, ...]:
    """Traces the GPU's kernels up to the first that does not refuse, by a `NotImplementedError`.

    The rest are spared, since tracing one takes a second, and importing its library more.
    """
    tried: list[Candidate] = []
    for candidate in candidates:
        has_kernel = any(earlier.traced for earlier in tried)
        needs_trying = candidate.form.is_gpu_kernel and candidate.function and not has_kernel
        tried.append(_tried(candidate, operands) if needs_trying else candidate)
    return tuple(tried)


def _tried(candidate: Candidate, operands: Sequence[Any]) -> Candidate:
    assert candidate.function
    # Inside `shard_map`, an operand's type says whether it varies between devices. Some kernels
    # refuse such a type, and none needs it.
    plain = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    try:
        traced = jax.make_jaxpr(partial(candidate.function, ()))(*plain)
    except gpu.DeclinedError as error:
        return Candidate(candidate.form, reason=str(error))
    except NotImplementedError as error:  # Any other error is a mistake, and must not be hidden.
        return Candidate(candidate.form, reason=gpu.raised(error))
    # The way to cuDNN's backward pass leads through its forward pass, which must not run again.
    are_used = [True] * len(traced.out_avals)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, are_used, instantiate=True)
    return candidate._replace(traced=ClosedJaxpr(jaxpr, traced.consts))
