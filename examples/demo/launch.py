"""Chooses the devices to train on, in one process or in several."""

import argparse

import jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data parallelism").add_argument
    add("--devices", type=int, help="in each process; default: all accelerators, or one CPU")
    add("--processes", type=int, default=1, help="start the same command in each")
    add("--process-id", type=int, default=0, help="from 0")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")


def start(args: argparse.Namespace, batch: int) -> int:
    """The number of devices in all the processes. This must come before any other use of JAX."""
    if not 0 <= args.process_id < args.processes:
        raise ValueError(f"--process-id must be below --processes, got {args.process_id}")
    if (args.processes > 1) != bool(args.coordinator):
        raise ValueError("--coordinator and --processes above 1 need each other")
    _check_division(args.processes * (args.devices or 1), batch)
    if args.devices:
        jax.config.update("jax_num_cpu_devices", args.devices)
    if args.coordinator:
        # By default JAX listens on every interface, and asks cloud services for what is left out.
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    found = jax.local_device_count()
    if args.devices and (args.devices > found or (args.coordinator and args.devices < found)):
        raise ValueError(f"--devices is {args.devices}, but this process sees {found}")
    devices = args.processes * (args.devices or found)
    _check_division(devices, batch)
    return devices


def _check_division(devices: int, batch: int) -> None:
    if batch % devices:
        raise ValueError(f"a batch of {batch} cannot be split over {devices} devices")
