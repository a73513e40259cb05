"""What a user of JAX expects of `x @ w.T`, and so of every operator."""

import json
import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import ShapeDtypeStruct as Spec
from jax.experimental import serialize_executable

import npujax
from npujax import reference
from tests.helpers import (
    assert_near,
    assert_same,
    floats_of,
    kernels_in,
    normal,
    quick_and_slow,
    run_python,
)
from tests.ops.table import ASCEND, OPERATORS


def temporary_bytes(f, *arrays):
    return jax.jit(f).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


def weights_gradient(f):
    """From `f(x, weight)`, the gradient of a loss with respect to the weight."""
    return jax.grad(lambda x, weight: sum((y * y).sum() for y in floats_of(f(x, weight))), 1)


def over_a_batch(f):
    return jax.vmap(f, (0, None))


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_vmapped_linear_needs_no_more_memory_than_plain_jax():
    arrays = Spec((320, 32, 1024), jnp.float32), Spec((4096, 1024), jnp.float32)
    plain = temporary_bytes(weights_gradient(over_a_batch(lambda x, w: x @ w.T)), *arrays)
    assert temporary_bytes(weights_gradient(over_a_batch(npujax.linear)), *arrays) <= plain


def routed(x, weights):
    """Each example has sizes of its own, which follow from its values."""
    first = (x[:, 0] > 0).sum(dtype=jnp.int32)
    return npujax.grouped_matmul(x, weights, jnp.stack([first, 1, x.shape[0] - first - 2]))


def pre(x, phi):
    return npujax.mhc_pre(x, phi, jnp.ones(3), jnp.zeros(phi.shape[0]))


def ensemble(x, weights):
    return jax.vmap(npujax.linear, (None, 0))(x, weights)


# Each has the shape of one example, and that of a weight which is much larger.
SHARING = {
    "grouped_matmul": (
        partial(npujax.grouped_matmul, group_sizes=[3, 0, 4]),
        (8, 64),
        (3, 64, 512),
    ),
    "grouped_matmul, routed": (routed, (8, 64), (3, 64, 512)),
    "mhc_pre": (pre, (6, 64), (48, 384)),
    "linear, under two vmaps": (over_a_batch(npujax.linear), (2, 256), (256, 256)),
    "linear, in an ensemble": (ensemble, (256,), (2, 128, 256)),
    "linear, in jit": (jax.jit(jax.checkpoint(npujax.linear)), (256,), (256, 256)),
}


@pytest.mark.parametrize("name", quick_and_slow(SHARING, "grouped_matmul, routed"))
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_weight_that_a_batch_shares_gets_one_gradient(name):
    f, example_shape, weight_shape = SHARING[name]
    x, weight = normal(0, (256, *example_shape)), normal(1, weight_shape, scale=0.1)
    gradient = weights_gradient(over_a_batch(f))
    assert temporary_bytes(gradient, x, weight) < len(x) * weight.nbytes / 4

    of_one = jax.jit(weights_gradient(f))
    expected = sum(np.float64(of_one(example, weight)) for example in x[:5])
    assert_near(jax.jit(gradient)(x[:5], weight), expected, 4)


@pytest.mark.usefixtures("formula_or_kernel")
def test_each_example_keeps_its_own_groups_and_its_zero_rows():
    lhs, rhs, bias = normal(0, (4, 6, 5)), normal(1, (3, 5, 2)), normal(2, (3, 2))
    sizes = np.array([[2, 0, 4], [0, 0, 0], [1, 3, 1], [5, 9, 9]], np.int32)
    lhs[1] = lhs[2, 5] = np.nan  # These rows are in no group.
    got = jax.jit(jax.vmap(npujax.grouped_matmul, (0, None, 0, None)))(lhs, rhs, sizes, bias)
    got.block_until_ready()  # JAX reads the NumPy arrays in place.
    sizes[3], lhs[3, 5] = (5, 1, 0), np.nan  # Its second group does not fit.
    expected = [reference.grouped_matmul(a, rhs, n, bias) for a, n in zip(lhs, sizes, strict=True)]
    assert_near(got, np.stack(expected), 4)


def saved_shapes(layer, policy, *arrays):
    """Of what two checkpointed layers keep for the backward pass, besides their arguments."""

    def loss(x, first, second):
        return jnp.tanh(layer(jnp.tanh(layer(x, first)), second)).sum()

    pullback = jax.eval_shape(
        lambda *a: jax.vjp(jax.checkpoint(loss, policy=policy), *a)[1], *arrays
    )
    shapes = [saved.shape for saved in jax.tree.leaves(pullback) if saved.ndim >= 2]
    return sorted(set(shapes) - {array.shape for array in arrays})


@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
def test_dots_saveable_saves_linears_products_without_kernels(kind):
    arrays = [Spec(shape, kind) for shape in [(64, 128), (256, 128), (96, 256)]]
    policies = jax.checkpoint_policies
    with npujax.kernels(False):
        assert saved_shapes(npujax.linear, policies.dots_saveable, *arrays) == [(64, 96), (64, 256)]
        assert saved_shapes(npujax.linear, policies.nothing_saveable, *arrays) == []


@pytest.mark.parametrize(
    ("layer", "first", "second"),
    [
        (npujax.linear, (256, 128), (96, 256)),
        (lambda x, weight: x @ weight.T, (256, 128), (96, 256)),
        (partial(npujax.grouped_matmul, group_sizes=[60, 4]), (2, 128, 256), (2, 256, 96)),
    ],
    ids=["linear", "plain", "grouped_matmul"],
)
@pytest.mark.usefixtures("one_of_each_form")
def test_products_saveable_saves_them_in_every_form(layer, first, second):
    arrays = [Spec(shape, jnp.bfloat16) for shape in [(64, 128), first, second]]
    assert saved_shapes(layer, npujax.products_saveable, *arrays) == [(64, 96), (64, 256)]


@pytest.mark.usefixtures("widest_kernel")
def test_products_saveable_saves_attention_and_recomputes_a_norm():
    def layer(x, gamma):
        x = npujax.rms_norm(x, gamma)
        return jnp.tanh(npujax.attention(x, x, x)).sum()

    gradient = jax.grad(jax.checkpoint(layer, policy=npujax.products_saveable))
    jaxpr = str(jax.make_jaxpr(gradient)(normal(0, (5, 2, 4)), normal(1, 4)))
    assert sorted(re.findall(r"call=(\w+)\s", jaxpr)) == ["attention", "rms_norm", "rms_norm"]


LOAD_AND_RUN = """
import pickle, sys
import numpy as np
from jax.experimental import serialize_executable
import npujax

compiled = serialize_executable.deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
print(compiled(np.array([0, 1, 50, 2], np.float32)).tolist())
"""


@pytest.mark.slow
@pytest.mark.usefixtures("each_kernel")
def test_a_compiled_program_runs_in_a_process_that_has_only_imported_npujax(tmp_path):
    x = Spec((4,), jnp.float32)
    assert kernels_in(npujax.swiglu, x)
    program = serialize_executable.serialize(jax.jit(npujax.swiglu).lower(x).compile())
    (tmp_path / "program").write_bytes(pickle.dumps(program))
    done = run_python("-c", LOAD_AND_RUN, tmp_path / "program")
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), reference.swiglu([0, 1, 50, 2]), rtol=1e-6)


CASES = {name: case for name, case in (OPERATORS | ASCEND).items() if not case.writes}


@pytest.mark.parametrize("name", quick_and_slow(CASES, "linear", "attention", "npu_linear"))
def test_an_nnx_param_is_an_array(name):
    case = CASES[name]
    arrays = case.arrays()
    assert_same(floats_of(case(*map(nnx.Param, arrays))), floats_of(case(*arrays)))


def test_a_module_may_pass_its_parameters_as_they_are():
    class Layer(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.array(normal(0, (4, 5))))

    x = normal(1, (3, 5))
    gradients = nnx.jit(nnx.grad(lambda layer: npujax.linear(x, layer.weight).sum()))(Layer())
    assert_near(gradients.weight[...], np.tile(x.sum(0, np.float64), (4, 1)), 3)
