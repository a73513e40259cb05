"""Eight H100s that exist only for the compiler, so that programs can be built for them anywhere."""

import importlib.util
import logging
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jax
import pytest
from jax.experimental import topologies

from npujax._dispatch.decisions import Decision, lower_and_record

HAS_COMPILER = importlib.util.find_spec("jax_cuda13_plugin") is not None
NEEDS_COMPILER = pytest.mark.skipif(
    not HAS_COMPILER, reason="`make gpu-check` has XLA's compiler for GPUs"
)
# tokamax warns of each shape that it has not tuned.
logging.getLogger("absl").setLevel(logging.ERROR)


@cache
def cards() -> Sequence[Any]:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x8"
    ).devices


def on_card(shape: tuple[int, ...], dtype: Any = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=jax.sharding.SingleDeviceSharding(cards()[0])
    )


def lower(f: Callable[..., Any], *arguments: Any) -> tuple[Any, list[Decision]]:
    with jax.default_device(cards()[0]):
        return lower_and_record(f, *arguments)


def build(lowered: Any) -> Any:
    """Tuning would need a card."""
    return lowered.compile({"xla_gpu_autotune_level": 0})
