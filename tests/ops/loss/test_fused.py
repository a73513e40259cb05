"""`linear_cross_entropy`, and both losses with their classes split."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax import ShapeDtypeStruct as Spec

import npujax
from npujax import reference
from tests.case import Case
from tests.helpers import (
    NATIVE_DTYPES,
    assert_near,
    assert_rounded_once,
    f64,
    in_pytorch,
    normal,
    quick_and_slow,
    with_gradients,
)
from tests.ops.table import OPERATORS
from tests.ops.test_nesting import assert_as_the_formula, generated


def in_torch(x, weight, labels, logits_soft_cap=None, reduction="none", **options):
    logits = x @ weight.T
    if logits_soft_cap:
        logits = logits_soft_cap * torch.tanh(logits / logits_soft_cap)
    target = torch.tensor(labels)
    return F.cross_entropy(logits.movedim(-1, 1), target, reduction=reduction, **options)


def check(classes, dtype=np.float32, **options):
    x, weight = normal(0, (2, 5, 7), dtype), normal(1, (classes, 7), dtype)
    labels = np.random.default_rng(0).integers(classes, size=(2, 5))
    labels[0, :3] = -100, 0, classes - 1
    shape = () if "reduction" in options else labels.shape
    grad = normal(2, shape)
    f = partial(npujax.linear_cross_entropy, labels=labels, **options)
    got = with_gradients(f, grad, x, weight)
    exact = in_pytorch(partial(in_torch, labels=labels, **options), grad, x, weight)
    assert [a.dtype for a in got] == [grad.dtype, dtype, dtype]
    assert_near(got[0], exact[0], 4)  # So the logits were not rounded.
    assert_near(got[1:], exact[1:], 8, rounded_inside=True)
    assert_near(reference.linear_cross_entropy(x, weight, labels, **options), exact[0], 4)


# In float64, PyTorch's own sum over so many classes is too far off to judge by.
@pytest.mark.edges
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.usefixtures("implementation")
def test_any_values_over_two_blocks_and_a_rest(kind):
    check(1100, kind, label_smoothing=0.125, logits_soft_cap=4)


@pytest.mark.parametrize("classes", quick_and_slow([2, 511, 512, 513, 70_001], 513))
@pytest.mark.parametrize("reduction", quick_and_slow(["sum", "mean"], "mean"))
@pytest.mark.usefixtures("formula_or_kernel")
def test_sizes_around_each_block(classes, reduction):
    check(classes, reduction=reduction)


@pytest.mark.usefixtures("formula_or_kernel")
def test_an_ignored_row_may_hold_nan_and_a_traced_label_that_is_no_class_gives_nan():
    x, weight, labels = normal(0, (3, 4)), normal(1, (600, 4)), np.array([599, 7, 2])
    f = partial(npujax.linear_cross_entropy, labels=labels, ignore_index=7)
    exact = in_pytorch(partial(in_torch, labels=labels, ignore_index=7), np.ones(3), x, weight)
    x[1] = np.nan
    assert_near(with_gradients(f, jnp.ones(3), x, weight), exact, 8)
    got = jax.jit(npujax.linear_cross_entropy)(x[::2], weight, jnp.array([600, 2]))
    np.testing.assert_allclose(got, [np.nan, exact[0][2]], rtol=1e-6)
    with pytest.raises(IndexError, match=r"labels holds 600.*600 classes of weight"):
        npujax.linear_cross_entropy(x, weight, [0, 1, 600])


def test_huge_logits_in_another_block_than_the_label():
    weight = np.zeros((1030, 1), np.float32)
    weight[[3, 600, 1029], 0] = -1e4, 1e4, 1e4
    got = npujax.linear_cross_entropy(np.ones((3, 1), np.float32), weight, [3, 600, 0])
    assert_rounded_once(got, np.log(2) + np.array([2e4, 0, 1e4]))


@pytest.mark.slow
@pytest.mark.optimized  # The optimizer is what would copy the weight.
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_large_vocabulary_takes_little_memory():
    x, weight = Spec((4096, 1024), jnp.bfloat16), Spec((151_936, 1024), jnp.bfloat16)
    loss = partial(npujax.linear_cross_entropy, reduction="mean")
    both_ways = jax.jit(jax.value_and_grad(loss, (0, 1)))
    compiled = both_ways.lower(x, weight, Spec((4096,), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.3e9


def test_a_frozen_weight_costs_no_product():
    def products(argnums):
        loss = partial(npujax.linear_cross_entropy, labels=[1], reduction="sum")
        with npujax.kernels(False):
            jaxpr = jax.make_jaxpr(jax.grad(loss, argnums))(jnp.ones((1, 3)), jnp.ones((512, 3)))
        return str(jaxpr).count("dot_general")

    assert (products(0), products((0, 1))) == (3, 4)


SEVERAL_BLOCKS = Case(
    npujax.linear_cross_entropy,
    OPERATORS["linear_cross_entropy"].exact,
    {"x": "t,4", "weight": "1100,4"},
    per_token={"labels": lambda tokens: 520 * tokens},
)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
@pytest.mark.usefixtures("widest_kernel")
def test_a_generated_nesting_of_the_loops(number):
    assert_as_the_formula(generated("loops", SEVERAL_BLOCKS, number))


@pytest.mark.slow
def test_second_derivatives_through_the_loops():
    x, weight = SEVERAL_BLOCKS.arrays()

    def along(f, t):
        return f(t * x, t * weight).sum()

    exact = [along(SEVERAL_BLOCKS.expected, t) for t in (0.99, 1.0, 1.01)]
    got = jax.jit(jax.hessian(partial(along, SEVERAL_BLOCKS)))(1.0)
    assert got == pytest.approx((exact[0] - 2 * exact[1] + exact[2]) / 1e-4, rel=1e-3)


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_run_of_classes_that_are_all_masked():
    """`vmap` can name an axis too. `on_four_devices.py` has `shard_map`."""
    logits, labels = normal(0, (3, 2, 4)), np.array([1, -100, 3])
    logits[:, 1] = -np.inf

    def split(logits):
        own = partial(npujax.cross_entropy, labels=labels, axis_name="classes")
        return jax.vmap(own, 1, axis_name="classes")(logits)[1]

    def whole(logits):
        return F.cross_entropy(logits.flatten(1), torch.tensor(labels), reduction="none")

    grad = normal(1, 3)
    assert_near(with_gradients(split, grad, logits), in_pytorch(whole, f64(grad), logits), 4)
    with pytest.raises(ValueError, match="axis_name must name an axis of an enclosing shard_map"):
        npujax.cross_entropy(logits[:, 0], labels, axis_name="classes")
