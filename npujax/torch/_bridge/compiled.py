"""Bounds the memory of the programs that the stand-in compiles, and leaves the user's own alone."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

# Each program keeps megabytes and dozens of memory maps, of which Linux allows 65530. Buckets keep
# most runs far below this number.
MOST_PROGRAMS = 512
_LIBRARIES = "npujax.", "jax."
_JITTED = type(jax.jit(abs))

_compiled = 0  # By anyone in this process.
_kept = 0  # By the stand-in, since it last dropped its programs.


def _count_compilation(event: str, duration_secs: float, **details: Any) -> None:
    global _compiled
    _compiled += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count_compilation)


@contextmanager
def bounded() -> Iterator[None]:
    """What is compiled inside counts towards `MOST_PROGRAMS`."""
    global _kept
    if _kept >= MOST_PROGRAMS:
        for function in _jitted_in_libraries():
            function.clear_cache()
        _kept = 0
    before = _compiled
    yield
    _kept += _compiled - before


def _jitted_in_libraries() -> list[Any]:
    """The jitted functions of npujax, and those by which JAX runs an operation outside `jit`."""
    # JAX makes some as it goes, which only the collector lists. It leaves out what has been frozen.
    objects = gc.get_objects()
    for name, module in sys.modules.copy().items():
        if name.startswith(_LIBRARIES):
            objects += getattr(module, "__dict__", {}).values()
    jitted = [f for f in objects if type(f) is _JITTED]
    return [f for f in jitted if str(getattr(f, "__module__", "")).startswith(_LIBRARIES)]
