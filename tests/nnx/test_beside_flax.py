"""`RMSNorm` and `dot_product_attention`, each beside Flax's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import npujax
from npujax.nnx import RMSNorm, dot_product_attention
from tests.helpers import assert_near, f64, normal, quick_and_slow, with_gradients

pytestmark = pytest.mark.usefixtures("standard_promotion")

BF16 = jnp.bfloat16


def passes_of(f, *arrays):
    return {decision.operator for decision in npujax.explain(f, *arrays)}


def assert_alike(ours, theirs, x):
    """The layers' results, and their gradients with respect to `x` and the parameters."""

    def both_ways(layer):
        graph, params, rest = nnx.split(layer, nnx.Param, ...)

        def f(params, x):
            return nnx.merge(graph, params, rest, copy=True)(x)

        result = jax.eval_shape(f, params, x)
        return with_gradients(f, normal(9, result.shape, result.dtype), params, x)

    got, expected = both_ways(ours), both_ways(theirs)
    assert jax.tree.map(jnp.result_type, got) == jax.tree.map(jnp.result_type, expected)
    # Some gradients are all cancellation, so errors are measured against the largest.
    largest = max(np.abs(f64(array)).max() for array in jax.tree.leaves(expected))
    allowed = (2 * float(jnp.finfo(BF16).eps) if got[0].dtype == BF16 else 1e-5) * largest
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        rounding = float(jnp.finfo(a.dtype).eps)
        np.testing.assert_allclose(f64(a), f64(b), rtol=rounding, atol=allowed)


# The options, and whether npujax computes the layer.
NORMS = {
    "plain": ({"epsilon": 0.5}, True),
    "bfloat16": ({"dtype": BF16}, True),
    "bfloat16 scale": ({"param_dtype": BF16}, True),
    "no scale": ({"use_scale": False}, True),
    "the last axis by its number": ({"reduction_axes": (2,), "feature_axes": [2]}, True),
    "two axes": ({"reduction_axes": (1, 2)}, False),
    "another axis": ({"reduction_axes": 1, "feature_axes": 1}, False),
}


@pytest.mark.parametrize("kind", quick_and_slow([np.float32, BF16], np.float32))
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_loads_flaxs_state_and_gives_its_results(name, kind):
    options, is_ours = NORMS[name]
    theirs = nnx.RMSNorm(6, scale_init=nnx.initializers.normal(1), **options, rngs=nnx.Rngs(0))
    ours, x = RMSNorm(6, **options, rngs=nnx.Rngs(0)), normal(0, (2, 6, 6), kind)
    nnx.update(ours, nnx.state(theirs))
    assert_alike(ours, theirs, x)
    assert passes_of(lambda x: ours(x), x) == ({"rms_norm"} if is_ours else set())


def test_a_norm_with_a_mask_an_axis_name_or_the_wrong_width():
    x, mask = normal(0, (2, 6)), np.arange(6) < 4
    ours, theirs = (kind(6, rngs=nnx.Rngs(0)) for kind in (RMSNorm, nnx.RMSNorm))
    np.testing.assert_array_equal(ours(x, mask), theirs(x, mask))
    with pytest.raises(ValueError, match=r"x must have shape \(2, 6\)"):
        ours(x[:, :5])
    ours, theirs = (kind(6, axis_name="i", rngs=nnx.Rngs(0)) for kind in (RMSNorm, nnx.RMSNorm))
    np.testing.assert_array_equal(*(jax.vmap(f.__call__, axis_name="i")(x) for f in (ours, theirs)))


def layers(**options):
    def layer(f):
        return nnx.MultiHeadAttention(4, 16, attention_fn=f, rngs=nnx.Rngs(0), **options)

    return layer(dot_product_attention), layer(nnx.dot_product_attention)


class Called(nnx.Module):
    def __init__(self, layer, **arguments):
        self.layer, self.arguments = layer, nnx.data(arguments)

    def __call__(self, x):
        return self.layer(x, **self.arguments)


@pytest.mark.parametrize("batch", quick_and_slow([[], [2], [2, 3]], [2]))
@pytest.mark.parametrize("options", [{}, {"num_kv_heads": 2}, {"dtype": BF16}], ids=str)
def test_a_layer_with_flaxs_float_masks(batch, options):
    x, is_token = normal(0, (*batch, 7, 16)), normal(1, (*batch, 7)) > -0.5
    is_token[..., 0] = True
    of_keys = nnx.make_attention_mask(np.ones_like(is_token), is_token)
    mask = nnx.combine_masks(nnx.make_causal_mask(is_token), of_keys)
    ours, theirs = (Called(layer, mask=mask) for layer in layers(decode=False, **options))
    assert mask.dtype == np.float32 and passes_of(lambda x: ours(x), x) == {"attention"}
    assert_alike(ours, theirs, x)


@pytest.mark.parametrize("shape", [(5,), (4, 1, 5), (1, 1, 1, 5, 5), (3, 1, 5, 5), (2, 1, 4, 5, 5)])
def test_a_bias_and_a_mask_broadcast_over_two_batch_axes(shape):
    arrays, bias = [normal(seed, (2, 3, 5, 4, 8)) for seed in range(3)], normal(3, shape)
    mask = np.where(np.arange(5) == 0, 2, normal(4, shape) > 0)
    whole = (np.broadcast_to(array, (2, 3, 4, 5, 5)) for array in (bias, mask))
    expected = nnx.dot_product_attention(*arrays, *whole, is_causal=True)
    assert_near(dot_product_attention(*arrays, bias, mask, is_causal=True), f64(expected), 4)


def test_decoding_a_token_at_a_time():
    (ours, theirs), x = layers(decode=True), normal(0, (2, 20, 16))
    ours.init_cache(x.shape)
    step = nnx.jit(lambda layer, token: layer(token))
    got = jnp.concatenate([step(ours, x[:, [i]]) for i in range(20)], 1)
    assert_near(got, f64(theirs(x, decode=False, mask=nnx.make_causal_mask(x[..., 0]))), 8)


def test_active_dropout_and_sown_weights_are_flaxs():
    (ours, theirs), x = layers(decode=False, dropout_rate=0.5), normal(0, (2, 7, 16))
    np.testing.assert_array_equal(*(f(x, deterministic=False) for f in (ours, theirs)))
    assert passes_of(lambda x: ours(x, deterministic=True), x) == {"attention"}
    for layer in (ours, theirs):
        layer(x, deterministic=True, sow_weights=True)
    np.testing.assert_array_equal(*(f.attention_weights.get_value() for f in (ours, theirs)))


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_query_whose_keys_are_all_masked_gives_zeros(rate):
    arrays, mask = [normal(seed, (2, 4, 2, 8)) for seed in range(3)], np.ones((2, 1, 4, 4))
    mask[0, 0, 2], mask[1, 0, 0, 0] = 0, 0  # The second leaves only later keys.
    options = {"mask": mask, "is_causal": True, "dropout_rate": rate}
    options["dropout_rng"] = jax.random.key(0)
    expected = f64(nnx.dot_product_attention(*arrays, **options))
    expected[0, 2] = expected[1, 0] = 0
    assert_near(partial(dot_product_attention, **options)(*arrays), expected, 4)
