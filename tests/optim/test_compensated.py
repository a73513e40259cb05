import pickle
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from npujax import optim
from tests.helpers import by_update, f64, normal, quick_and_slow

pytestmark = pytest.mark.usefixtures("standard_promotion")

BF16 = jnp.bfloat16
# With a constant gradient, each of these steps by its learning rate.
STEADY = {
    "adam": optim.adam,
    "adamw": partial(optim.adamw, weight_decay=0),
    "bert_adam": partial(optim.bert_adam, weight_decay=0, correct_bias=True),
}


def run(optimizer, params, gradients, how="scan", advance=by_update):
    def step(carry, grads):
        params, state = carry
        return advance(optimizer, grads, state, params), None

    carry = params, optimizer.init(params)
    if how in ("scan", "unrolled"):
        return jax.lax.scan(step, carry, gradients, unroll=10 if how == "unrolled" else 1)[0]
    step = jax.jit(step, donate_argnums=0) if how == "donated" else step
    for grads in gradients:
        carry, _ = step(carry, grads)
    return carry


@pytest.mark.parametrize("name", STEADY)
@pytest.mark.parametrize("how", ["eager", "donated", "scan", "unrolled"])
@pytest.mark.parametrize("gradient_dtype", [BF16, jnp.float32])
@pytest.mark.slow
def test_a_bfloat16_parameter_learns(name, how, gradient_dtype, advance):
    gradients = jnp.full((100, 2), 0.5, gradient_dtype)
    stuck, _ = run(STEADY[name](1e-3), jnp.ones(2, BF16), gradients)
    optimizer = STEADY[name](1e-3, compensated=True)
    params, state = run(optimizer, jnp.ones(2, BF16), gradients, how, advance)
    assert (stuck == 1).all() and params.dtype == state.compensation.dtype == BF16
    np.testing.assert_allclose(f64(params), 0.9, rtol=0, atol=2**-8)
    # Each step may lose half a unit of the compensation, which is below half of the parameter's.
    np.testing.assert_allclose(f64(params) + f64(state.compensation), 0.9, atol=100 * 2**-17)


@pytest.mark.parametrize("kind", quick_and_slow([BF16, jnp.float16, jnp.float32], BF16))
@pytest.mark.parametrize("how", quick_and_slow(["donated", "unrolled"], "donated"))
def test_it_follows_optax_in_float64_at_every_magnitude(kind, how, advance):
    start = (normal(0, 64) * np.logspace(-7, 1, 64)).astype(kind)
    gradients = (normal(1, (200, 64)) + 0.3).astype(kind)
    optimizer = optim.adamw(1e-4, compensated=True)
    params, state = run(optimizer, jnp.array(start), gradients, how, advance)
    with jax.enable_x64():
        exact = f64(run(optax.adamw(1e-4, weight_decay=0.01), f64(start), f64(gradients))[0])
    largest = np.maximum(np.abs(f64(start)), np.maximum(np.abs(exact), 1e-3))
    assert (np.abs(f64(params) - exact) <= float(jnp.finfo(kind).eps) * largest + 1e-8).all()
    assert state.compensation.dtype == (BF16 if kind == BF16 else jnp.float32)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip(1), make(1e-3)),
        lambda make: optax.apply_if_finite(make(1e-3), 3),
        lambda make: optax.MultiSteps(make(2e-3), 2),
        lambda make: optax.masked(make(1e-3), True),
        lambda make: optax.inject_hyperparams(optim.adam, hyperparam_dtype=jnp.float32)(
            1e-3, compensated=True
        ),
    ],
)
def test_inside_optax_wrappers(wrap):
    optimizer = wrap(partial(optim.adam, compensated=True))
    params, _ = run(optimizer, jnp.ones(2, BF16), jnp.ones((100, 2), BF16), "donated")
    np.testing.assert_allclose(f64(params), 0.9, rtol=0, atol=2**-8)


def test_masks_missing_gradients_and_pickles():
    params = {name: jnp.ones(2, BF16) for name in ("decays", "stays", "frozen")}
    optimizer = optim.adamw(
        0.01, mask={**dict.fromkeys(params, False), "decays": True}, compensated=True
    )
    grads = {**optax.tree.zeros_like(params), "frozen": None}
    _, state = optimizer.update(grads, optimizer.init(params), params)
    owed = {name: float(c[0]) for name, c in state.compensation.items()}
    assert owed == pytest.approx({"decays": -1e-4, "stays": 0, "frozen": 0}, rel=2**-8)
    stored = pickle.dumps(state)
    assert b"npujax.optim" in stored
    chex.assert_trees_all_equal(pickle.loads(stored), state)


def test_refusals():
    params, plain, compensated = jnp.ones(2), optim.adam(0.1), optim.adam(0.1, compensated=True)
    with pytest.raises(ValueError, match="compensated=True needs the parameters"):
        compensated.update(params, compensated.init(params))
    with pytest.raises(TypeError, match="state must be a CompensatedState"):
        compensated.update(params, plain.init(params), params)
    with pytest.raises(TypeError, match="state must be a ScaleByAdamState"):
        plain.update(params, compensated.init(params), params)
