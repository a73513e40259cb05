"""Seeds. Each device has a generator of its own, apart from the CPU's."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from npujax.torch._devices import current, generators, index_of


def manual_seed(seed: int) -> None:
    generators[current()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    generators[current()].seed()


def seed_all() -> None:
    manual_seed_all(generators[0].seed())


def initial_seed() -> int:
    return generators[current()].initial_seed()


def get_rng_state(device: Any = "npu") -> Tensor:
    return generators[index_of(device)].get_state()


def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
    generators[index_of(device)].set_state(new_state.cpu())


def get_rng_state_all() -> list[Tensor]:
    return [generator.get_state() for generator in generators]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
