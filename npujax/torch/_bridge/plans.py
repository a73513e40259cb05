"""What follows from a call's shapes alone: how it is padded, and the size of its results.

A model makes the same few calls in each layer and at each step. To work these out takes longer than
a small operator does, so each plan is kept for the next call like it.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npujax._ascend.common.padding import Padding
from npujax.torch._bridge import buckets, shapes
from npujax.torch._bridge.call import Call, parse
from npujax.torch._bridge.shapes import Kind

_MOST_PLANS = 1024
_plans: dict[Any, "Plan"] = {}


class Operands(NamedTuple):
    call: Call
    hosts: list[Tensor]


class Plan:
    """It keeps no tensor. `buckets` is None if the call is to run as it is."""

    def __init__(self, first: Operands) -> None:
        padding = first.call.padding(first.hosts)
        changed = _changed(first, padding)
        self._call, self._padded_call = first.call, changed.call
        self._kinds = [Kind(host.shape, host.dtype) for host in first.hosts]
        self._padded_dtypes = [host.dtype for host in changed.hosts]
        self._has_changes = bool(padding and padding.changes)
        self.buckets = buckets.choose(first.call, padding, changed.hosts) if padding else None

    def padded(self, given: Operands) -> Operands:
        assert self.buckets
        if self._has_changes:  # They are not kept, since one may be a large mask.
            given = _changed(given, given.call.padding(given.hosts))
        hosts = [self.buckets.pad(index, host) for index, host in enumerate(given.hosts)]
        return Operands(given.call, hosts)

    @cached_property
    def result_bytes(self) -> int:
        return shapes.result_bytes(self._call, self._kinds)

    @cached_property
    def padded_result_bytes(self) -> int:
        assert self.buckets
        pairs = zip(self.buckets.padded_shapes(), self._padded_dtypes, strict=True)
        return shapes.result_bytes(self._padded_call, [Kind(*pair) for pair in pairs])


def of(text: str, hosts: list[Tensor]) -> Plan:
    key = text, buckets.policy, *((host.shape, host.dtype) for host in hosts)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(Operands(parse(text), hosts))
    return plan


def _changed(given: Operands, padding: Padding | None) -> Operands:
    """With the padding's `changes`."""
    if padding is None:
        return given
    call, hosts, constants = given.call, list(given.hosts), dict(given.call.constants)
    for name, value in padding.changes.items():
        if isinstance(value, np.ndarray):
            hosts[call.tensor_names.index(name)] = torch.from_numpy(value)
        else:
            constants[name] = value
    return Operands(call._replace(constants=constants), hosts)
