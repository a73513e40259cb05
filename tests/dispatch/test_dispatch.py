"""Which form of a pass a program gets. Sharded programs are in `ops/on_four_devices.py`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import export
from jax.sharding import PartitionSpec as P

from tests.helpers import NATIVE_DTYPES, assert_same, both_ways, kernels_in
from tests.ops.table import OPERATORS


def all_kernels(op):
    return {*op.forward_kernels, *op.backward_kernels}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.usefixtures("widest_kernel")
@pytest.mark.slow
def test_both_passes_are_kernels(name, kind):
    op = OPERATORS[name]
    assert kernels_in(both_ways(op), *op.arrays(dtype=kind)) == all_kernels(op)


def in_shard_map(f):
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())


TRANSFORMATIONS = {
    "vmap": lambda f: lambda *arrays: jax.vmap(f)(*(a[None] for a in arrays)),
    "scan": lambda f: lambda *arrays: jax.lax.map(lambda a: f(*a), [a[None] for a in arrays]),
    "checkpoint": jax.checkpoint,
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("name", ["apply_adam", "embedding_renorm", "mhc_pre"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.usefixtures("widest_kernel")
def test_a_transformation_keeps_the_kernels(name, transformation):
    op = OPERATORS[name]
    transformed = TRANSFORMATIONS[transformation](op.__call__)
    assert kernels_in(both_ways(transformed), *op.arrays()) == all_kernels(op)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.usefixtures("widest_kernel")
def test_exports_other_platforms_and_float64_get_no_kernel(name):
    op = OPERATORS[name]
    f = jax.jit(both_ways(op))
    for_gpu = f.trace(*op.arrays()).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in for_gpu.as_text()
    assert "custom_call @npujax" not in export.export(f)(*op.arrays()).mlir_module()
    with jax.enable_x64():
        assert kernels_in(f, *op.arrays(dtype=jnp.float64)) <= {"moe_sort"}  # It has no floats.


@pytest.mark.usefixtures("default_choice")
def test_by_default_only_a_pass_that_is_large_enough_gets_its_kernel():
    op = OPERATORS["apply_adam"]
    assert not kernels_in(op.__call__, *op.arrays(tokens=1))
    assert kernels_in(op.__call__, *op.arrays(tokens=10_000))
    assert kernels_in(jax.vmap(op.__call__), *[Spec((10_000, 5), jnp.float32)] * 4)


@pytest.mark.usefixtures("widest_kernel")
def test_vmap_over_the_tokens_alone_is_one_call():
    op = OPERATORS["mhc_pre"]
    x, *parameters = op.arrays()

    def program(axes, *arrays):
        return jax.jit(jax.vmap(op.__call__, axes)).lower(*arrays).as_text()

    assert "while" not in program((0, None, None, None, None), x, *parameters)
    assert "while" in program(0, *(jnp.stack([a, a]) for a in (x, *parameters)))


@pytest.mark.parametrize("name", ["bert_apply_adam", "embedding_renorm"])
@pytest.mark.usefixtures("widest_kernel")
def test_a_kernel_writes_in_place_only_what_the_caller_gave_up(name):
    op = OPERATORS[name]
    f = partial(op.f, **op.numbers, **op.options)

    def aliases(f, **options):
        return jax.jit(f, **options).lower(*op.arrays()).as_text().count("operand_index =")

    assert aliases(f, donate_argnums=0) == 1
    assert aliases(lambda first, *rest: f(2 * first, *rest)) == 1
    if name == "bert_apply_adam":  # Otherwise XLA would copy each array before the kernel began.
        assert aliases(f) == 0


@pytest.mark.usefixtures("widest_kernel")
def test_without_jit():
    op = OPERATORS["mhc_post"]
    with jax.disable_jit():
        got = both_ways(op)(*op.arrays())
    assert_same(got, both_ways(op)(*op.arrays()))


def test_a_profile_names_the_pass():
    op = OPERATORS["mhc_post"]
    assert "npujax.post_forward" in jax.jit(op.__call__).lower(*op.arrays()).compile().as_text()
