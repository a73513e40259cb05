from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import npujax
from npujax import compat, reference
from tests.helpers import (
    around,
    assert_near,
    f64,
    in_pytorch,
    normal,
    quick_and_slow,
    with_gradients,
)

LOGITS, LABELS = np.log(np.array([[1, 3], [1, 1], [1, 1]], np.float32)), [1, 0, -100]


def check(rows, classes, dtype=np.float32, reduction="none", smoothing=0.125):
    logits, weight = normal(0, (rows, classes), dtype, 3), np.abs(normal(1, classes)) + 0.5
    labels = np.random.default_rng(0).integers(classes, size=rows)
    labels[1] = -100
    options = {"label_smoothing": smoothing, "reduction": reduction}
    grad = normal(2, (rows,) if reduction == "none" else ())
    grad = grad.astype(np.float64 if dtype == np.float64 else np.float32)
    f = partial(npujax.cross_entropy, labels=labels, weight=weight, **options)
    targets = {"target": torch.tensor(labels), "weight": torch.tensor(f64(weight))}
    exact = in_pytorch(partial(F.cross_entropy, **targets, **options), grad, logits)
    assert_near(with_gradients(f, grad, logits), exact, 4)
    assert_near(reference.cross_entropy(logits, labels, weight=weight, **options), exact[0], 4)


def test_the_worked_values():
    f = partial(npujax.cross_entropy, LOGITS, LABELS)
    options = {"weight": np.array([1, 0.5]), "label_smoothing": 0.1}
    np.testing.assert_allclose(f(), [0.28768, 0.69315, 0], atol=1e-5)
    np.testing.assert_allclose(f(**options), [0.20596, 0.67582, 0], atol=1e-5)
    np.testing.assert_allclose(f(**options, reduction="mean"), 0.58785, atol=1e-5)


@pytest.mark.edges
@pytest.mark.parametrize("reduction", quick_and_slow(["none", "sum", "mean"], "mean"))
@pytest.mark.usefixtures("implementation")
def test_any_values_and_their_gradients(reduction, dtype):
    check(9, 37, dtype, reduction)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("classes", [*around(3, 16, 2048), 50_001])
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_vector_and_stretch(classes):
    check(23, classes)


@pytest.mark.usefixtures("formula_or_kernel")
def test_what_does_not_count_may_hold_anything():
    logits = jnp.array([[0, 0, -np.inf], [np.nan, np.inf, 1], [1e30, 1e30, -1e30]])

    def loss(logits, weight, smoothing):
        labels = [0, 1, 0]
        return npujax.cross_entropy(
            logits, labels, weight=weight, ignore_index=1, label_smoothing=smoothing
        )

    y, dlogits, dweight, _ = with_gradients(loss, jnp.ones(3), logits, jnp.ones(3), 0.0)
    np.testing.assert_allclose(y, [np.log(2), 0, np.log(2)], rtol=1e-6)
    np.testing.assert_allclose(dlogits, [[-0.5, 0.5, 0], [0, 0, 0], [-0.5, 0.5, 0]], rtol=1e-6)
    np.testing.assert_allclose(dweight, [2 * np.log(2), 0, 0], rtol=1e-6)


@pytest.mark.parametrize("label", [2, -1, 2**31 - 1, 2**32 + 1])
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_label_that_is_no_class(label):
    labels = np.array([1, label, -100])
    with pytest.raises(IndexError, match=f"labels holds {label}"):
        npujax.cross_entropy(LOGITS, labels)
    with jax.enable_x64():
        traced = jax.jit(npujax.cross_entropy)(LOGITS, labels)
    np.testing.assert_allclose(traced, [0.28768, np.nan, 0], atol=1e-5)


def test_narrow_labels_and_the_mean_of_none():
    logits, labels = jnp.zeros((2, 300)), np.array([156, 255], np.uint8)  # -100 wraps to 156.
    np.testing.assert_allclose(
        npujax.cross_entropy(logits, labels, ignore_index=255), [5.70378, 0], 1e-5
    )
    np.testing.assert_allclose(npujax.cross_entropy(logits, labels), [5.70378] * 2, 1e-5)
    assert np.isnan(npujax.cross_entropy(logits, [-100, -100], reduction="mean"))


def test_ascends_results():
    results = compat.npu_cross_entropy_loss(LOGITS.astype(jnp.bfloat16), LABELS)
    assert [a.shape for a in results] == [(1,), (3, 2), (0,), (0,)]
    assert {a.dtype for a in results} == {np.dtype(jnp.bfloat16)}
    for name in ("lse_square_scale_for_zloss", "return_zloss"):
        with pytest.raises(NotImplementedError, match=name):
            compat.npu_cross_entropy_loss(LOGITS, LABELS, **{name: 1})
