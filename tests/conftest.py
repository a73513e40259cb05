import os

import jax
import pytest
from hypothesis import HealthCheck, settings

import npujax
from npujax import _core
from npujax._core import native, switch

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

# A folder with another build of the kernels, such as the sanitizers'.
if "NPUJAX_TEST_BUILD" in os.environ:
    _core.__path__ = [os.environ["NPUJAX_TEST_BUILD"], *_core.__path__]

try:
    INSTRUCTION_SETS = native.instruction_sets()
except native.KernelsMissingError:
    if os.environ.get("NPUJAX_REQUIRE_KERNELS") == "1":
        raise
    INSTRUCTION_SETS = []
KERNELS = [pytest.param(name, marks=pytest.mark.kernel) for name in INSTRUCTION_SETS]


def _chosen(name):
    if name == "accelerator":
        return switch.choosing(switch.Choice(as_accelerator=True))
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
any_form = _choice_among(["formula", "accelerator", *KERNELS])
each_kernel = _choice_among(KERNELS)
# For what does not depend on the instruction set.
formula_or_kernel = _choice_among(["formula", *KERNELS[-1:]])
widest_kernel = _choice_among(KERNELS[-1:])
formula_or_accelerator = _choice_among(["formula", "accelerator"])


def pytest_collection_modifyitems(items):
    def repeats_the_formula(item):
        is_float64 = hasattr(item, "callspec") and item.callspec.params.get("dtype") == "float64"
        return is_float64 and item.get_closest_marker("kernel")

    items[:] = [item for item in items if not repeats_the_formula(item)]


@pytest.fixture(params=["float32", "float16", "bfloat16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def standard_promotion():
    """For code that is not ours, such as `optax.apply_updates` across dtypes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
