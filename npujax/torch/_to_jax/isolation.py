"""Keeps a trace and the rest of the process from changing one another."""

import gc
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from npujax.torch import _callers
from npujax.torch._private import tracing
from npujax.torch._to_jax import ascend
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.steps import CONSTANT, Source, Value
from npujax.torch._to_jax.tape import Layout, Tape, memory_of

# For each type of device on which autocast is on, its dtype.
Autocasts = tuple[tuple[str, torch.dtype], ...]
_STATE = Source.PARAMETER | Source.BUFFER
_OTHER_DRAWS = {
    random: ("random", "uniform", "randint", "randrange", "choice", "choices", "sample", "shuffle"),
    np.random: (
        *("rand", "randn", "random", "uniform", "normal", "randint", "choice", "permutation"),
        *("shuffle", "beta", "binomial"),
    ),
}


def _device_types() -> list[str]:
    return ["cpu", "npu"] if ascend.is_running() else ["cpu"]


def current_autocasts() -> Autocasts:
    enabled = filter(torch.is_autocast_enabled, _device_types())
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


@contextmanager
def under(autocasts: Autocasts) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in autocasts:
            stack.enter_context(torch.autocast(kind, dtype))
        yield


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """The caller's modes are off, and the generators start from 0 and are then put back."""
    with ExitStack() as stack:
        stack.enter_context(tracing.without_the_callers_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(tracing.following_views())
        stack.enter_context(tracing.without_onednn())
        stack.callback(torch.clear_autocast_cache)
        for kind in _device_types():
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)
        if ascend.is_running():
            npu = torch.get_device_module("npu")
            stack.callback(npu.set_rng_state_all, npu.get_rng_state_all())
            npu.manual_seed_all(0)
        for module, names in _OTHER_DRAWS.items():
            refusing: dict[str, Any] = {name: _refusing(module, name) for name in names}
            stack.enter_context(mock.patch.multiple(module, **refusing))
        yield


def _refusing(module: Any, name: str) -> Callable[..., Any]:
    """Its one result would serve every call. Other threads, and Python's own code, may draw."""
    draw, tracing_thread = getattr(module, name), threading.get_ident()

    @wraps(draw)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        is_traced = threading.get_ident() == tracing_thread and getattr(module, name) is refusing
        caller = _callers.package_of(sys._getframe(1))
        if is_traced and caller not in ("torch", "sympy", *sys.stdlib_module_names):
            raise RefusalError(
                f"the module calls {module.__name__}.{name}, which would be drawn once and then"
                " serve every call. Draw with torch.rand or its kin, or pass the draw as an input"
            )
        return draw(*args, **kwargs)

    return refusing


def replace_survivors(tape: Tape, originals: Mapping[Value, Tensor | None]) -> Source:
    """Makes a real tensor of each fake one that is still held, as a cached mask is.

    It gets the values that it would have had, if the module's own tensors give them. Otherwise it
    goes to the `meta` device, where PyTorch refuses to read it.

    Returns:
        What they depend on, with `INPUT` for any that got no values.
    """
    if tape.memories:
        gc.collect()
    if not tape.memories:
        return CONSTANT
    known = {v: t for v, t in originals.items() if t is not None and not t.is_meta}
    has_state = len(known) == sum(t is not None for t in originals.values())
    fakes = [x for x in gc.get_objects() if type(x) is tracing.FakeTensor]
    left_behind = CONSTANT
    for fake in [fake for fake in fakes if fake.fake_mode is tape.fake_mode]:
        memory = memory_of(fake)
        if not memory or memory.value.out is None:
            continue
        sources = memory.value.sources
        has_values = not sources or (sources in _STATE and has_state and not fake.requires_grad)
        is_at_a_known_place = isinstance(fake.storage_offset(), int)
        if has_values and is_at_a_known_place and tape.can_evaluate(memory.value):
            is_own = memory.value in known and Layout.of(fake) == memory.base
            real = (
                known[memory.value].detach()
                if is_own
                else tape.as_real(fake, known).to(fake.device)
            )
            left_behind |= sources
        else:
            real = torch.empty(fake.shape, dtype=fake.dtype, device="meta")
            left_behind |= Source.INPUT
        tracing.become(fake, real)
    return left_behind
