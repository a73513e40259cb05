"""What follows from a call's shapes alone: how it is padded, and the size of its results.

A model makes the same few calls in each layer and at each step. To work these out takes longer than
a small operator does, so each plan is kept for the next call like it.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npujax.torch._bridge import buckets, shapes
from npujax.torch._bridge.call import Call, parse


class Operands(NamedTuple):
    call: Call
    hosts: list[Tensor]


class Plan:
    """It is made from tensors with no values. `buckets` is None if the call is to run as it is."""

    def __init__(self, blank: Operands) -> None:
        self._blank = blank
        padding = blank.call.padding(blank.hosts)
        self._has_changes = bool(padding and padding.changes)
        self.buckets: buckets.Buckets | None = None
        if padding:
            self.buckets = buckets.choose(blank.call, padding, self._changed(blank).hosts)

    def padded(self, given: Operands) -> Operands:
        assert self.buckets
        call, hosts = self._changed(given)
        return Operands(call, [self.buckets.pad(index, host) for index, host in enumerate(hosts)])

    @cached_property
    def result_bytes(self) -> int:
        return shapes.result_bytes(*self._blank)

    @cached_property
    def padded_result_bytes(self) -> int:
        return shapes.result_bytes(*self.padded(self._blank))

    def _changed(self, given: Operands) -> Operands:
        """With the padding's `changes`. They are not kept, since one may be a large mask."""
        if not self._has_changes:
            return given
        call, hosts = given.call, list(given.hosts)
        padding, constants = call.padding(hosts), dict(call.constants)
        assert padding
        for name, value in padding.changes.items():
            if isinstance(value, np.ndarray):
                hosts[call.tensor_names.index(name)] = torch.from_numpy(value)
            else:
                constants[name] = value
        return Operands(call._replace(constants=constants), hosts)


def of(text: str, hosts: Sequence[Tensor]) -> Plan:
    return _plan(text, tuple((host.shape, host.dtype) for host in hosts), buckets.policy)


@lru_cache(1024)
def _plan(text: str, kinds: tuple[tuple[torch.Size, torch.dtype], ...], _: buckets.Policy) -> Plan:
    """The policy is an argument so that a new one gets new plans."""
    blanks = [torch.ops.aten.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds]
    return Plan(Operands(parse(text), blanks))
