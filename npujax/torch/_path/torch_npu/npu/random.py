"""Seeds. Each device has a generator of its own, apart from the CPU's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from npujax.torch._devices import COUNT, current, generators, index_of, offsets

# A state is the generator's own and then, unless it is 0, the offset as an int64.
_GENERATOR_BYTES = len(generators[0].get_state())


def _seed(index: int, seed: int) -> None:
    generators[index].manual_seed(int(seed))
    offsets[index] = 0


def manual_seed(seed: int) -> None:
    _seed(current(), seed)


def manual_seed_all(seed: int) -> None:
    for index in range(COUNT):
        _seed(index, seed)


def seed() -> None:
    manual_seed(generators[current()].seed())


def seed_all() -> None:
    manual_seed_all(generators[0].seed())


def initial_seed() -> int:
    return generators[current()].initial_seed()


def get_rng_state(device: Any = "npu") -> Tensor:
    index = index_of(device)
    state = generators[index].get_state()
    if offsets[index] == 0:
        return state
    return torch.cat([state, torch.tensor([offsets[index]], device="cpu").view(torch.uint8)])


def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
    index, state, offset = index_of(device), new_state.cpu(), 0
    if state.numel() == _GENERATOR_BYTES + 8:
        offset = int(state[_GENERATOR_BYTES:].clone().view(torch.int64))
        state = state[:_GENERATOR_BYTES]
    generators[index].set_state(state)
    offsets[index] = offset


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(COUNT)]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
