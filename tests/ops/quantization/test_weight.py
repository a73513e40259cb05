import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import QuantizedWeight, quantize_weight
from tests.helpers import bits, f64, normal, quick_and_slow


def test_the_stored_layout_is_format_1():
    """Checkpoints hold these bytes, so they must never change their meaning."""
    weight = np.array([[-8, 7, 1, -1, -4, 1, 0.5], [4, -2, 0, 1, 0, 0, 0]], np.float32)
    values = np.array([[0x78, 0xF1, 0x28, 0x01], [0x48, 0xE0, 0x00, 0x00]], np.uint8).view(np.int8)
    scales = np.array([[0x3F80, 0x3F00], [0xBF00, 0x0000]], np.uint16).view(jnp.bfloat16)
    stored = QuantizedWeight(values, scales, 4, 4, -1, 1, weight.dtype)
    assert_array_equal(stored.dequantize(), weight, strict=True)
    assert_array_equal(npujax.linear(np.eye(7, dtype=np.float32), stored), weight.T)

    for made in (
        quantize_weight(weight, group_size=4),
        quantize_weight(weight.T, group_size=4, input_axis=0),
    ):
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(made)]
        assert paths == [".values", ".scales"]
        assert_array_equal(made.values, values, strict=True)
        assert_array_equal(f64(made.scales), f64(scales))

    in_8_bits = quantize_weight(np.float32([[-64, 63.5, 0.5]]), 8)
    assert_array_equal(in_8_bits.values, np.int8([[-128, 127, 1]]), strict=True)
    assert bits(in_8_bits.scales).tolist() == [[0x3F00]]


@pytest.mark.parametrize(
    ("shape", "axis", "size", "group_size"),
    quick_and_slow(
        [
            ((3, 77), -1, 4, None),
            ((2, 65, 3), -2, 4, None),
            ((2, 3, 300), 2, 8, None),
            ((1, 1), -1, 4, 1),
            ((5, 10), 0, 8, 2**30),
            ((0, 5), -1, 4, None),
            ((5, 0), -1, 4, None),
            ((301, 1001), -1, 4, 7),
        ],
        ((2, 65, 3), -2, 4, None),
    ),
)
def test_any_shape_takes_just_its_bits_and_its_scales(shape, axis, size, group_size):
    weight = normal(0, shape, jnp.bfloat16)
    packed = quantize_weight(weight, size, group_size=group_size, input_axis=axis)
    inputs, rows = shape[axis], np.prod(np.delete(shape, axis))
    groups = -(-inputs // (group_size or {4: 32, 8: 128}[size]))
    expected = rows * (-(-inputs * size // 8) + 2 * groups)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(packed)) == packed.nbytes == expected
    restored = packed.dequantize()
    assert (restored.shape, restored.dtype) == (packed.shape, packed.dtype) == (shape, weight.dtype)
    error = np.linalg.norm(f64(restored) - f64(weight))
    assert error <= 1.5 * 2.0**-size * np.linalg.norm(f64(weight)) * (1.25 if size == 8 else 1)


@pytest.mark.parametrize("magnitude", [1.0, 1e-25, 1e30])
@pytest.mark.parametrize("size", [4, 8])
def test_a_scale_does_better_than_the_one_from_the_largest_value(size, magnitude):
    """That one is llama.cpp's, in Q4_0, and is rounded here as ours are."""
    weight = np.float32(magnitude * np.random.default_rng(0).standard_t(5, (500, 32)))
    extreme = np.take_along_axis(weight, abs(weight).argmax(1)[:, None], 1)
    half = 2 ** (size - 1)
    scale = f64((extreme / -half).astype(jnp.bfloat16))
    plain = np.rint(weight / scale).clip(-half, half - 1) * scale
    ours = f64(quantize_weight(weight, size, group_size=32).dequantize())
    errors, plain_errors = ((restored - weight) ** 2 for restored in (ours, plain))
    assert errors.sum() < plain_errors.sum()
    counts = np.where(weight == extreme, 5, 1)
    minimized, of_plain = (counts * errors).sum(1), (counts * plain_errors).sum(1)
    assert (minimized <= 1.0001 * of_plain).all() and (minimized < of_plain).mean() > 0.5


@pytest.mark.optimized
@pytest.mark.slow
def test_only_the_group_of_a_value_that_is_not_finite_becomes_nan():
    weight, expected = normal(0, (64, 128)), np.zeros((64, 128), bool)
    weight[1, 40], weight[2, 127], weight[3, 0], weight[4] = np.nan, np.inf, -np.inf, 0
    expected[1, 32:64] = expected[2, 96:] = expected[3, :32] = True
    restored = quantize_weight(weight).dequantize()
    assert_array_equal(np.isnan(restored), expected)
    assert not restored[4].any()


@pytest.mark.slow
def test_it_survives_a_checkpoint(tmp_path):
    weights = {"experts": quantize_weight(normal(0, (2, 45, 3)), input_axis=-2)}
    like = jax.eval_shape(lambda: weights)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", weights)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights", like)
    assert_array_equal(restored["experts"].dequantize(), weights["experts"].dequantize())


@pytest.mark.slow
def test_a_large_weight_is_searched_a_block_at_a_time():
    weight = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)
    memory = jax.jit(quantize_weight).lower(weight).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.25 * memory.argument_size_in_bytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "bits must be 4 or 8, got 3"),
        ({"group_size": 0}, "group_size must be a whole number from 1"),
        ({"input_axis": 0}, "input_axis must be -1 or -2"),
        ({"weight": np.ones(4, np.float32)}, "weight must have shape"),
        ({"weight": np.ones((4, 4), np.int8)}, "weight must have dtype"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_weight(**{"weight": np.ones((2, 3, 4), np.float32)} | changes)
