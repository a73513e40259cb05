"""The card that the stand-in plays, and how it answers for it. Child processes inherit both."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

_VARIABLE = "_NPUJAX_STAND_IN"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Chip(NamedTuple):
    device_name: str
    soc_version: int
    cube_cores: int
    vector_cores: int


CHIPS = {
    "910B3": Chip("Ascend910B3", 223, 20, 40),
    "910_93": Chip("Ascend910_9382", 253, 24, 48),
    "950": Chip("Ascend950DT_9582", 260, 32, 64),
}


@dataclass
class Settings:
    """`memory` is each device's bytes. `reports` has the fields of each `_report.Report`."""

    chip: str = "910B3"
    strict: bool = False
    memory: int | None = None
    reports: list[list[Any]] = field(default_factory=list)

    def pass_to_children(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))


current = Settings(**json.loads(os.environ.get(_VARIABLE, "{}")))


def chip() -> Chip:
    return CHIPS[current.chip]


def checked_chip(name: str | int) -> str:
    spelled = str(name).upper()
    if spelled not in CHIPS:
        raise ValueError(f"chip must be one of {', '.join(CHIPS)}, got {name!r}")
    return spelled


def bytes_in(size: str | float) -> int:
    """A number is bytes. "64G", "64GB" and "64 GiB" are all 64 * 2**30."""
    found = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(I?B)?", str(size).strip().upper())
    count = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    if count == 0:
        raise ValueError(f"memory must be a positive size, such as 64G or 512M, got {size!r}")
    return count
