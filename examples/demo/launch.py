"""Chooses the devices to train on, in one process or in several."""

import argparse
from dataclasses import dataclass

import jax

from common import command


@dataclass(frozen=True)
class Devices:
    devices: int | None
    processes: int
    process_id: int
    coordinator: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data parallelism").add_argument
    add("--devices", type=command.COUNT, help="for a process; default: all accelerators, or 1 CPU")
    add("--processes", type=command.COUNT, default=1, help="start the same command in each")
    add("--process-id", type=int, default=0, help="from 0")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")


def start(asked: Devices, batch: int) -> int:
    """The number of devices in all the processes. This must come before any other use of JAX."""
    if not 0 <= asked.process_id < asked.processes:
        raise ValueError(f"--process-id must be below --processes, got {asked.process_id}")
    if (asked.processes > 1) != bool(asked.coordinator):
        raise ValueError("--coordinator and --processes above 1 need each other")
    _check_division(asked.processes * (asked.devices or 1), batch)
    if asked.devices:
        jax.config.update("jax_num_cpu_devices", asked.devices)
    if asked.coordinator:
        # By default JAX listens on every interface, and asks cloud services for what is left out.
        jax.distributed.initialize(
            asked.coordinator,
            asked.processes,
            asked.process_id,
            coordinator_bind_address=asked.coordinator,
            cluster_detection_method="deactivate",
        )
    found = jax.local_device_count()
    if asked.devices and (asked.devices > found or (asked.coordinator and asked.devices < found)):
        raise ValueError(f"--devices is {asked.devices}, but this process sees {found}")
    devices = asked.processes * (asked.devices or found)
    _check_division(devices, batch)
    return devices


def _check_division(devices: int, batch: int) -> None:
    if batch % devices:
        raise ValueError(f"a batch of {batch} cannot be split over {devices} devices")
