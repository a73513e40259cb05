"""Clipping, `eps_root`, scheduled decay and abstract parameters, against optax."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from npujax import optim
from tests.helpers import assert_rounded_once, by_update, f64, quick_and_slow
from tests.optim.test_optim import run, tree
from tests.optim.test_pytorch_options import GRADS, STEPS

DECAY = optax.linear_schedule(0.5, 0, STEPS)
MASK = {"w": True, "b": False}


def uncorrected(eps):
    """The moments' ratio without bias correction."""
    rms = optax.scale_by_rms(0.999, eps=1e-4, eps_in_sqrt=True, initial_scale=0)
    mean = optax.ema(0.9, debias=False)

    def update(grads, state, params):
        over_root, rms_state = rms.update(grads, state[0])
        m, mean_state = mean.update(grads, state[1])
        ratio = jax.tree.map(lambda m, g, u: m / (g / u + eps), m, grads, over_root)
        return ratio, (rms_state, mean_state)

    return optax.GradientTransformation(lambda p: (rms.init(p), mean.init(p)), update)


def pairs():
    """Each of ours, and the same from optax's parts."""
    clip, decay = optax.clip_by_global_norm(0.5), optax.add_decayed_weights(0.1, MASK)
    scheduled = optax.inject_hyperparams(optax.add_decayed_weights)(DECAY)
    adamw = partial(optim.adamw, 0.05, weight_decay=0.1, mask=MASK)

    def corrected_rate(count):
        return 0.05 * jnp.sqrt(1 - 0.999 ** (count + 1)) / (1 - 0.9 ** (count + 1))

    rate = optax.scale_by_learning_rate
    return {
        "clipped": (adamw(max_grad_norm=0.5), [clip, optax.scale_by_adam(), decay, rate(0.05)]),
        "clipped_l2": (
            adamw(max_grad_norm=0.5, decoupled_weight_decay=False),
            [clip, decay, optax.adam(0.05)],
        ),
        "eps_root": (
            adamw(eps_root=1e-2),
            [optax.adamw(0.05, eps_root=1e-2, weight_decay=0.1, mask=MASK)],
        ),
        "scheduled": (
            optim.adamw(0.05, weight_decay=DECAY),
            [optax.scale_by_adam(), scheduled, rate(0.05)],
        ),
        "adam": (optim.adam(0.05, eps_root=1e-4), [uncorrected(1e-8), rate(corrected_rate)]),
        "bert_adam": (
            optim.bert_adam(0.05, weight_decay=DECAY, max_grad_norm=0.5, eps_root=1e-4),
            [clip, uncorrected(1e-6), scheduled, rate(0.05)],
        ),
    }


@pytest.mark.parametrize("name", quick_and_slow(pairs(), "clipped", "eps_root"))
def test_follows_optax_in_float64(name, advance, standard_promotion):
    ours, parts = pairs()[name]
    params, _ = run(ours, tree(0), GRADS, advance)
    with jax.enable_x64():
        start, grads = jax.tree.map(lambda a: jnp.array(f64(a)), (tree(0), GRADS))
        exact, _ = run(optax.chain(*parts), start, grads)
    for key, value in exact.items():
        assert_rounded_once(params[key], f64(value), np.sqrt(STEPS) * (1 + abs(f64(value))))


def meta_gradient(optimizer, advance):
    """Through two inner steps, in which the last weight's gradient is exactly 0."""

    def loss(params):
        state, weights = optimizer.init(params), jnp.array([1.0, 3.0, 0.0])
        for _ in range(2):
            grads = jax.grad(lambda p: jnp.sum(weights * p**2))(params)
            params, state = advance(optimizer, grads, state, params)
        return jnp.sum(params**2)

    return jax.jit(jax.grad(loss))(jnp.array([0.5, -1.0, 2.0]))


def test_eps_root_gives_optaxs_gradient_through_steps(advance, standard_promotion):
    got = meta_gradient(optim.adamw(0.1, eps_root=1e-12), advance)
    with jax.enable_x64():
        exact = meta_gradient(optax.adamw(0.1, eps_root=1e-12, weight_decay=0.01), by_update)
    assert_allclose(got, exact, rtol=1e-5)


@pytest.mark.parametrize("make", [optim.adamw, optim.bert_adam])
@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0)])
def test_no_decay_needs_no_parameters(make, zero):
    state = make(0.1).init(tree(0))
    expected, _ = make(0.1).update(tree(1), state, optax.tree.zeros_like(tree(0)))
    chex.assert_trees_all_close(make(0.1, weight_decay=zero).update(tree(1), state)[0], expected)


def test_init_takes_shapes():
    optimizer, params = optim.adamw(0.1, amsgrad=True, compensated=True), tree(0, jnp.bfloat16)
    from_shapes = optimizer.init(jax.eval_shape(lambda: params))
    chex.assert_trees_all_equal(from_shapes, optimizer.init(params), strict=True)
    with pytest.raises(TypeError, match=r"params\['ids'\] must be float32"):
        optimizer.init({"ids": jax.ShapeDtypeStruct((2,), jnp.int32)})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_compensation_leaves_an_infinite_parameter_infinite(dtype, advance):
    optimizer = optim.adam(1000.0, compensated=True)
    params, grads = jnp.array([-np.inf, np.inf, 65504], dtype), jnp.array([0, 1, -1], dtype)
    params, state = run(optimizer, params, [grads] * 3, advance)
    assert_array_equal(f64(params)[:2], [-np.inf, np.inf])
    assert f64(params)[2] > 65504  # In float16 it has overflowed.
    assert np.isfinite(f64(state.compensation)).all()


@pytest.mark.parametrize("make", [optim.adam, optim.adamw, optim.bert_adam])
def test_an_injected_state_holds_eps_root_only_if_it_is_given(make):
    """Otherwise a stored state would no longer fit a new one's tree."""
    injected = optax.inject_hyperparams(make)
    assert "eps_root" not in injected(0.1).init(tree(0)).hyperparams
    assert injected(0.1, eps_root=0.5).init(tree(0)).hyperparams["eps_root"] == 0.5
