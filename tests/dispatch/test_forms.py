"""A pass's forms: their order, their reasons to decline, and what C++ refuses of a call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from npujax._cpu import native
from npujax._dispatch import gpu, switch
from npujax._dispatch.forms import KERNEL_FLOATS, Form, cpu_kernel, for_accelerators, gpu_library
from npujax._dispatch.passes import Pass


def formula(x):
    return jnp.sin(x)


def only_vectors(x):
    return None if x.ndim == 1 else "takes only vectors"


# Each form leaves another mark in the lowered program.
MARKS = "tanh", "exponential", "cosine", "sine"
BFLOAT16 = frozenset([np.dtype(jnp.bfloat16)])
PASS = Pass(
    formula,
    [
        Form("the first", "cuda", jnp.tanh, is_opaque=True, dtypes=BFLOAT16, least_size=8),
        Form("the second", "cuda", jnp.exp, is_opaque=True, declines=only_vectors),
        for_accelerators(jnp.cos),
    ],
    name="wave",
)


@pytest.fixture(autouse=True)
def with_a_card(monkeypatch):
    monkeypatch.setattr(gpu, "compute_capability", lambda: gpu.HOPPER)


def marks_in(text):
    return [mark for mark in MARKS if f"stablehlo.{mark} " in text]


def chosen(x, platform="cuda", transform=lambda f: f):
    traced = jax.jit(transform(lambda x: PASS(x))).trace(x)
    return marks_in(traced.lower(lowering_platforms=(platform,)).as_text())


TOO_SMALL = "the first is slower than the formula at this size"


def spec(*shape, dtype=jnp.bfloat16, **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


@pytest.mark.parametrize(
    ("x", "platform", "mark", "line"),
    [
        (spec(8), "cuda", "tanh", "the first"),
        (
            spec(8, dtype=jnp.float32),
            "cuda",
            "exponential",
            "the second, because the first does not take float32",
        ),
        (spec(7), "cuda", "exponential", f"the second, because {TOO_SMALL}"),
        (
            spec(2, 2),
            "cuda",
            "cosine",
            f"formula for accelerators, because {TOO_SMALL}; the second takes only vectors",
        ),
        (spec(8), "tpu", "cosine", "formula for accelerators"),
        (spec(8), "cpu", "sine", "formula"),
    ],
)
@pytest.mark.usefixtures("default_choice")
def test_the_first_form_that_does_not_decline_runs(x, platform, mark, line):
    assert chosen(x, platform) == [mark]
    with switch.choosing(switch.Choice(as_platform=platform)):
        assert [str(decision) for decision in npujax.explain(lambda x: PASS(x), x)] == [
            f"wave: {line}"
        ]


def test_a_library_that_raises_has_declined():
    def refuse(x):
        raise NotImplementedError("no such card\nand more")

    refusing = Pass(formula, [gpu_library("it", refuse, lambda x: None)], name="wave")
    with switch.choosing(switch.Choice(as_platform="cuda")):
        (decision,) = npujax.explain(lambda x: refusing(x), spec(8))
        assert jax.jit(refusing)(np.float32(0)) == 0
    assert decision == ("wave", "formula", ("it raised NotImplementedError: no such card",))


@pytest.mark.parametrize("error", [TypeError, ValueError, AttributeError, RuntimeError])
def test_any_other_error_around_a_library_is_a_mistake_and_is_raised(error):
    def mistaken(x):
        raise error("a slip")

    wrong = Pass(formula, [gpu_library("it", mistaken, lambda x: None)], name="wave")
    with switch.choosing(switch.Choice(as_platform="cuda")), pytest.raises(error, match="a slip"):
        jax.jit(wrong)(np.float32(0))


@pytest.mark.usefixtures("default_choice")
def test_vmap_keeps_the_order():
    assert chosen(spec(3, 8), transform=jax.vmap) == ["tanh"]
    assert chosen(spec(3, 2, 2), transform=jax.vmap) == ["cosine"]


def test_the_switch_turns_off_every_opaque_form_and_no_other():
    with npujax.kernels(False):
        assert chosen(spec(8)) == ["cosine"]


def test_an_export_has_no_opaque_form_on_any_platform():
    f = jax.jit(lambda x: PASS(x))
    assert marks_in(export.export(f, platforms=["cuda"])(spec(8)).mlir_module()) == ["cosine"]
    both = export.export(f, platforms=["cpu", "cuda"])(spec(8))
    assert marks_in(both.mlir_module()) == ["cosine", "sine"]


@pytest.mark.usefixtures("default_choice")
def test_a_sharded_program_has_an_opaque_form_only_inside_shard_map():
    mesh = AbstractMesh((2,), ("a",), (AxisType.Auto,))
    x = spec(16, sharding=NamedSharding(mesh, P("a")))
    assert chosen(x) == ["cosine"]
    assert chosen(x, transform=jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P("a"))) == [
        "tanh"
    ]


def test_a_kernel_cannot_declare_a_dtype_that_it_could_not_be_given():
    cpu_kernel(formula, [*KERNEL_FLOATS, jnp.int8, jnp.uint8])
    with pytest.raises(TypeError, match="a kernel cannot be given int16"):
        cpu_kernel(formula, [jnp.int16])


def in_xla(instruction_set, kernel, **call):
    return jax.block_until_ready(native.run_in_xla(instruction_set, [])(kernel, **call))


def on_host(instruction_set, kernel, **call):
    return native.run_on_host(instruction_set)(kernel, **call)


ROW, ONE = np.ones(4, np.float32), np.ones(1, np.float32)
NORM = {"x": ROW, "residual": None, "gamma": ROW, "epsilon": ONE}


@pytest.mark.parametrize("run", [in_xla, on_host])
@pytest.mark.parametrize(
    ("kernel", "inputs", "message"),
    [
        ("rms_norm_forwards", NORM, "no kernel has that name"),
        ("rms_norm_forward", {"x": ROW, "residual": None, "gama": ROW}, "no array is named gamma"),
        (
            "rms_norm_forward",
            {"x": ROW, "gamma": ROW, "epsilon": ONE},
            "no array is named residual",
        ),
        ("rms_norm_forward", NORM | {"gamma": None}, "gamma must not be None"),
        ("rms_norm_forward", NORM | {"x": ROW.astype(np.int8)}, "x must not have dtype int8"),
        (
            "rms_norm_forward",
            NORM | {"gamma": ROW.astype(np.float16)},
            "gamma must not have dtype float16",
        ),
    ],
)
def test_a_wrong_call_of_a_kernel_is_an_error(run, kernel, inputs, message, widest_kernel):
    results = {"y": ROW, "rstd": ONE, "total": None}
    with pytest.raises(RuntimeError, match=f"npujax's {kernel} failed: {message}"):
        run(widest_kernel, kernel, inputs=inputs, results=results)
