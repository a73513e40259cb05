"""`optimizer.step`. `test_optim.py` and `test_compensated.py` follow it over many steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from npujax import optim, reference
from npujax.nnx import Linear
from npujax.optim._clipping import norm_over_limit
from tests.helpers import (
    NATIVE_DTYPES,
    VECTOR_SIZES,
    around,
    assert_rounded_once,
    assert_same,
    f64,
    kernels_in,
    normal,
)


def test_it_is_still_optaxs_pair(make):
    optimizer = make(0.1)
    init, update = optimizer
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    assert (init, update) == (optimizer.init, optimizer.update)
    assert not hasattr(optax.chain(optimizer), "step")


@pytest.mark.usefixtures("formula_or_kernel")
def test_it_takes_any_tree_that_update_does(make):
    mask = {"decays": True, "frozen": True, "rest": False}
    optimizer = make(0.1) if make is optim.adam else make(0.1, weight_decay=0.5, mask=mask)

    def tree(seed):
        rest = [np.zeros((0, 2), np.float32), None, (), seed + 1.0, jnp.array(normal(seed, 3))]
        return {"decays": normal(seed, (4, 3)), "frozen": normal(seed, 2), "rest": rest}

    params, grads = tree(0), tree(1) | {"frozen": None}
    updates, expected_state = optimizer.update(grads, optimizer.init(params), params)
    expected = optax.apply_updates(params, updates | {"frozen": jnp.zeros(2)})
    assert_same(optimizer.step(grads, optimizer.init(params), params), (expected, expected_state))


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.usefixtures("implementation")
def test_16_bit_parameters_are_rounded_once(kind):
    params, grad, optimizer = normal(0, 500, kind), normal(1, 500, kind), optim.adamw(0.3)
    got, state = jax.jit(optimizer.step)(grad, optimizer.init(params), params)
    exact = reference.apply_adam_w(params, 0, 0, grad, lr=0.3, beta1_power=1, beta2_power=1)
    assert (got.dtype, state.mu.dtype) == (kind, jnp.float32)
    assert_rounded_once(got, exact[0], 1 + np.abs(exact[0]))
    assert_rounded_once(state.nu, exact[2])


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
@pytest.mark.usefixtures("implementation")
def test_the_compensation_is_what_the_rounding_lost(kind):
    params, grad, carried = normal(0, 77, kind), normal(1, 77, kind), normal(2, 77, kind, 1e-3)
    optimizer = optim.adamw(0.003, compensated=True)
    state = optimizer.init(params)
    state = state._replace(compensation=carried.astype(state.compensation.dtype))
    got, state = jax.jit(optimizer.step)(grad, state, params)
    moved = reference.apply_adam_w(params, 0, 0, grad, lr=0.003, beta1_power=1, beta2_power=1)[0]
    wanted = moved + f64(carried)
    assert_rounded_once(got, wanted, 1 + np.abs(wanted))
    assert_rounded_once(state.compensation, wanted - f64(got), 0.003 + np.abs(f64(carried)))


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.usefixtures("implementation")
def test_the_norm_of_sizes_around_each_vector_and_chunk(kind):
    grads = [normal(size, size, kind) for size in [*VECTOR_SIZES, *around(4096, 2**16)]]
    for grad in grads:
        grad[-1] = 100  # So that the sum would show any one of them missing.
    exact = np.linalg.norm(np.concatenate([f64(grad) for grad in grads]))
    assert norm_over_limit(grads, 1.0, ()) == pytest.approx(exact, rel=1e-6)


@pytest.mark.usefixtures("widest_kernel")
def test_the_step_and_its_norm_are_kernels_that_reuse_donated_memory():
    optimizer, params = optim.bert_adam(0.1, compensated=True), jnp.ones(40, jnp.bfloat16)
    grads, state = params / 2, optimizer.init(params)
    assert kernels_in(optimizer.step, grads, state, params) == {"adam_step", "sum_of_squares"}
    before = {a.unsafe_buffer_pointer() for a in jax.tree.leaves((state, params))}
    after = jax.jit(optimizer.step, donate_argnums=(1, 2))(grads, state, params)
    assert {a.unsafe_buffer_pointer() for a in jax.tree.leaves(after)} == before


def test_a_flax_model_moves_as_under_optax(standard_promotion):
    ours, theirs = (Linear(3, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    gradient = nnx.grad(lambda model: jnp.sum(model(normal(0, (5, 3))) ** 2))
    optimizer = optim.adamw(0.1, b2=0.75)
    state = optimizer.init(nnx.state(ours, nnx.Param))
    peer = nnx.Optimizer(theirs, optax.adamw(0.1, b2=0.75, weight_decay=0.01), wrt=nnx.Param)
    for _ in range(3):
        params, state = optimizer.step(gradient(ours), state, nnx.state(ours, nnx.Param))
        nnx.update(ours, params)
        peer.update(theirs, gradient(theirs))
    assert_same(nnx.state(ours), nnx.state(theirs))


def test_refusals(make):
    optimizer, params = make(0.1), {"w": jnp.ones(2)}
    state = optimizer.init(params)
    with pytest.raises(ValueError, match="step needs the parameters"):
        optimizer.step(params, state, None)
    with pytest.raises(TypeError, match="state must be a ScaleByAdamState"):
        optimizer.step(params, params, state)
    with pytest.raises(ValueError, match="params must have the tree structure of grads"):
        optimizer.step(params, state, {"v": jnp.ones(2)})
    with pytest.raises(ValueError, match=r"grads\['w'\]"):
        optimizer.step({"w": jnp.ones(3)}, state, params)
    chex.assert_trees_all_equal(state, optimizer.init(params))
