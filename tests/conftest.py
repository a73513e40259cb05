import jax
import pytest
from hypothesis import HealthCheck, settings
from jax import lax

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


@pytest.fixture(scope="module", params=["cpu", "default"])
def formulation(request):
    """Runs a module with the CPU's formulations and with the accelerators', on any machine."""

    def choose(*args, **branches):
        return branches[request.param](*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "platform_dependent", choose)
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


@pytest.fixture(params=["float32", "float16", "bfloat16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def standard_promotion():
    """For code that is not ours, such as `optax.apply_updates` across dtypes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
