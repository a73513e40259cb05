import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import npujax
from npujax._cpu import native
from npujax._dispatch import switch
from tests import pairs
from tests.helpers import by_step, by_update

# Tracing and compiling take the suite's time. These save part of it, and change no result. The
# cache holds no kernel, only its call, so it also serves the runs on other builds. It lies outside
# the clone, which a new clone can then share, and child processes find it in the environment.
CACHE = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache/npujax-tests"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
gc.set_threshold(100_000, 50, 100)

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

try:
    INSTRUCTION_SETS = native.instruction_sets()
except native.KernelsMissingError:
    if os.environ.get("NPUJAX_REQUIRE_KERNELS") == "1":
        raise
    INSTRUCTION_SETS = []

# `make test` leaves the narrower instruction sets and the accelerators' forms to `make test-all`.
SLOW, KERNEL = pytest.mark.slow, pytest.mark.kernel
WIDEST = INSTRUCTION_SETS[-1:]
KERNELS = [
    pytest.param(n, marks=[KERNEL, pytest.mark.widest if n in WIDEST else SLOW])
    for n in INSTRUCTION_SETS
]
ACCELERATOR = pytest.param("accelerator", marks=SLOW)
FORMULA_IF_NO_KERNEL = pytest.param("formula", marks=[SLOW] if WIDEST else [])


def _chosen(name):
    if name == "accelerator":
        return switch.choosing(switch.Choice(as_platform="tpu"))
    return npujax.kernels(name != "formula" and name)


def _choice_among(choices):
    @pytest.fixture(params=choices)
    def fixture(request):
        with _chosen(request.param):
            yield request.param

    return fixture


# The formula, and the kernel in each instruction set that this CPU has.
implementation = _choice_among(["formula", *KERNELS])
# Those and the form for accelerators, for a family that has one.
any_form = _choice_among(["formula", ACCELERATOR, *KERNELS])
each_kernel = _choice_among(KERNELS)
# For what does not depend on the instruction set.
formula_or_kernel = _choice_among([FORMULA_IF_NO_KERNEL, *WIDEST])
widest_kernel = _choice_among(WIDEST)
formula_or_accelerator = _choice_among(["formula", ACCELERATOR])
one_of_each_form = _choice_among(["formula", ACCELERATOR, *WIDEST])


@pytest.fixture
def default_choice():
    """For a test of what users get without asking, where the kernels were built."""
    if not INSTRUCTION_SETS or os.environ.get("NPUJAX_KERNELS") in ("0", "1"):
        pytest.skip("the kernels were not built, or NPUJAX_KERNELS overrides the default")


@pytest.fixture(params=["update", FORMULA_IF_NO_KERNEL, *WIDEST])
def advance(request):
    """Each way to the next `(params, state)`: `update`, and `step` as formula and as kernel."""
    with _chosen("formula" if request.param == "update" else request.param):
        yield by_update if request.param == "update" else by_step


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _names(item):
    return [value for value in _params(item).values() if isinstance(value, str)]


def pytest_addoption(parser):
    parser.addoption("--every-combination", action="store_true", help="and not just every pair")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    def adds_nothing(item):
        params, names = _params(item), _names(item)
        if item.get_closest_marker("kernels_only"):
            return "formula" in names or "accelerator" in names
        # In float64 a kernel's test would run the formula again.
        return params.get("dtype") == "float64" and any(n in INSTRUCTION_SETS for n in names)

    items[:] = [item for item in items if not adds_nothing(item)]
    if not config.getoption("--every-combination"):
        dropped = pairs.redundant(items)
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    # A formula's rounding is XLA's doing, so its quick tests also run as users' programs compile.
    for item in items:
        if "formula" in _names(item) and not item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.optimized)


@pytest.fixture(params=["float32", pytest.param("float16", marks=SLOW), "bfloat16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def standard_promotion():
    """For code that is not ours, such as `optax.apply_updates` across dtypes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
