"""Seeds. Each device has a generator of its own, apart from the CPU's."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from npujax.torch._device.devices import count, current, index_of
from npujax.torch._device.generators import DEFAULTS


def manual_seed(seed: int) -> None:
    DEFAULTS[current()].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in DEFAULTS:
        generator.manual_seed(int(seed))


def seed() -> None:
    DEFAULTS[current()].seed()


def seed_all() -> None:
    manual_seed_all(DEFAULTS[0].seed())


def initial_seed() -> int:
    return DEFAULTS[current()].initial_seed()


def get_rng_state(device: Any = "npu") -> Tensor:
    return DEFAULTS[index_of(device)].get_state()


def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
    DEFAULTS[index_of(device)].set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
