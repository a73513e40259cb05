"""mHC's GPU kernels in Mosaic GPU's interpreter, which also looks for races."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, reference
from npujax._dispatch import switch
from npujax._ops.mhc import mosaic, passes
from tests.ascend.mhc import cases
from tests.helpers import assert_near, f64, normal
from tests.ops.mhc import test_post, test_pre

if jax.__version_info__ < (0, 11, 2):
    pytest.skip("`make gpu-check` has a JAX with these kernels", allow_module_level=True)

from jax.experimental.pallas import mosaic_gpu as plgpu

pytestmark = pytest.mark.slow
PASSES = "post_forward", "post_backward", "pre_forward", "pre_backward"


@pytest.fixture
def interpreted(monkeypatch, capfd, standard_promotion):
    """The interpreter's callbacks cannot run inside a pass's primitive, so the forms replace it."""
    called = []

    def spy(name, *arguments, **options):
        called.append(name)
        return getattr(mosaic, name)(*arguments, **options)

    for name in PASSES:
        monkeypatch.setattr(passes, name, partial(spy, name))
    jax.clear_caches()
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield called
    jax.effects_barrier()
    jax.clear_caches()
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("lead", "n", "width", "kind"),
    [((3,), 4, 1536, jnp.bfloat16), ((2, 1), 2, 384, np.float32), ((), 1, 128, np.float16)],
)
def test_mhc_post(lead, n, width, kind, interpreted):
    test_post.check(test_post.inputs(lead, n, width, kind))
    assert set(interpreted) == {"post_forward", "post_backward"}


@pytest.mark.parametrize(
    ("lead", "n", "width", "kind", "groups"),
    [
        ((2, 2), 4, 384, jnp.bfloat16, 3),
        ((3,), 2, 256, np.float32, 2),
        ((66,), 1, 128, np.float16, 1),
    ],
)
def test_mhc_pre_and_mhc_head(lead, n, width, kind, groups, interpreted):
    arrays = test_pre.inputs(lead, n, width, kind, groups)
    results, pull = jax.vjp(partial(test_pre.call, npujax), *arrays)
    jax.tree.map(test_pre.assert_close, results, test_pre.call(reference, *arrays))
    grads = test_pre.like(results)
    gradients = pull(grads)
    assert set(interpreted) == {"pre_forward", "pre_backward"}

    def exact(*arrays):
        pairs = zip(*map(jax.tree.leaves, (grads, test_pre.call(reference, *arrays))), strict=True)
        return sum((f64(grad) * result).sum() for grad, result in pairs)

    # Each gradient along a few directions, against central differences of the reference.
    for index, gradient in enumerate(gradients):
        for seed in range(3):
            direction = normal([seed, index], gradient.shape, np.float64)
            moved = (
                [*arrays[:index], f64(arrays[index]) + step * direction, *arrays[index + 1 :]]
                for step in (1e-6, -1e-6)
            )
            ahead, behind = (exact(*arrays) for arrays in moved)
            terms = f64(gradient) * direction
            allowed = 4 * max(float(jnp.finfo(gradient.dtype).eps), 1e-5) * np.linalg.norm(terms)
            assert abs(terms.sum() - (ahead - behind) / 2e-6) <= allowed


def test_every_element_of_ascends_backward_pass_with_a_gradient_added(interpreted):
    sizes = {"5": "256", "10": "512"}
    case = next(case for case in cases.ASCEND if case.f is compat.npu_mhc_pre_backward)
    shapes = {
        name: ",".join(sizes.get(axis, axis) for axis in axes.split(","))
        for name, axes in case.shapes.items()
    }
    case = replace(case, shapes=shapes)
    arrays = case.arrays(tokens=5)
    assert_near(case(*arrays), case.expected(*arrays), 8)
    assert interpreted == ["pre_backward"]


def test_the_detector_sees_two_threads_write_one_value(capfd):
    def racing(out):
        out[0] = jnp.float32(1)

    result = jax.ShapeDtypeStruct((1,), jnp.float32)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        jax.block_until_ready(
            plgpu.kernel(racing, out_type=result, num_threads=2, thread_name="t")()
        )
    assert "RACE DETECTED" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("with_mosaic", "n", "width", "reason"),
    [
        (False, 4, 128, 'is off until npujax.kernels("mosaic") turns it on'),
        (True, 4, 130, "takes only a width that is a multiple of 128"),
        (True, 9, 128, "has registers for at most 8 streams"),
    ],
)
@pytest.mark.usefixtures("on_a_hopper")
def test_what_the_kernels_decline(with_mosaic, n, width, reason):
    with switch.choosing(switch.Choice(with_mosaic=with_mosaic, as_platform="cuda")):
        (decision,) = npujax.explain(npujax.mhc_post, *test_post.inputs((2,), n, width, np.float32))
    assert decision.reasons == (f"the Mosaic kernel {reason}",)
