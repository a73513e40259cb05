from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from npujax import compat, optim, reference
from tests.helpers import assert_rounded_once, assert_same, by_update, f64, normal


def tree(seed, dtype=np.float32, scale=1.0):
    return {
        "w": jnp.asarray(normal([seed, 0], (4, 3), dtype, scale)),
        "b": jnp.asarray(normal([seed, 1], 3, dtype, scale)),
    }


def run(optimizer, params, all_grads, advance=by_update):
    """The parameters and state after a jitted, donated step for each gradient."""
    step = jax.jit(partial(advance, optimizer), donate_argnums=(1, 2))
    params = jax.tree.map(jnp.copy, params)
    state = optimizer.init(params)
    for grads in all_grads:
        params, state = step(grads, state, params)
    return params, state


def reference_step(kind, t, lr, norm, *arrays):
    powers = {"beta1_power": 0.9**t, "beta2_power": 0.999**t}
    *state, grad = arrays
    clipped = partial(reference.bert_apply_adam, *state, lr=lr, weight_decay=0.01)
    size = lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return {
        "adam": lambda: reference.apply_adam(*arrays, lr=lr, **powers),
        "nesterov": lambda: reference.apply_adam(*arrays, lr=lr, use_nesterov=True, **powers),
        "adamw": lambda: reference.apply_adam_w(
            *arrays, lr=lr, beta1_power=0.9 ** (t - 1), beta2_power=0.999 ** (t - 1)
        ),
        "bert": lambda: clipped(grad, max_grad_norm=1, global_grad_norm=norm),
        "unclipped": lambda: clipped(grad),
        "corrected": lambda: clipped(grad / max(1, norm / 2.5), step_size=size, adam_mode=1),
    }[kind]()


KINDS = {
    "adam": optim.adam,
    "nesterov": partial(optim.adam, nesterov=True),
    "adamw": optim.adamw,
    "bert": optim.bert_adam,
    "unclipped": partial(optim.bert_adam, max_grad_norm=None),
    "corrected": partial(optim.bert_adam, max_grad_norm=2.5, correct_bias=True),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wide", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps", [pytest.param(1, marks=pytest.mark.slow), 200])
def test_follows_the_reference_on_a_schedule(kind, wide, steps, advance):
    # Norms fall on both sides of the limits, and one column is as small as epsilon.
    grads = [
        {k: (f64(g) + 1) * [1, 1, 1e-7] * (0.1, 1)[t % 2] for k, g in tree(t).items()}
        for t in range(1, steps + 1)
    ]
    with jax.enable_x64(wide == np.float64):
        grads = jax.tree.map(lambda g: g.astype(wide), grads)
        optimizer = KINDS[kind](lambda count: 0.5 / (count.astype(wide) + 8))
        starts = tree(0, wide)
        params, state = run(optimizer, starts, grads, advance)
    assert isinstance(state, optax.ScaleByAdamState)
    assert state.count == steps and state.count.dtype == jnp.int32
    for key, start in starts.items():
        exact = f64(start), 0, 0
        for t, g in enumerate(grads, 1):
            norm = np.sqrt(sum(np.sum(f64(leaf) ** 2) for leaf in g.values()))
            exact = reference_step(kind, t, 0.5 / (t + 7), norm, *exact, f64(g[key]))
        # The reference's `1 - 0.999 ** t` is itself only good to 1e-13.
        assert_rounded_once(params[key], exact[0], np.sqrt(steps) * (1 + np.abs(exact[0])), 1e-13)
        assert_rounded_once(state.nu[key], exact[2], np.sqrt(steps) * exact[2])


GRADS = [tree(seed) for seed in range(1, 7)]


@pytest.mark.parametrize(
    "mask",
    [None, False, {"w": True, "b": False}, lambda p: jax.tree.map(lambda a: a.ndim > 1, p)],
    ids=["none", "prefix", "tree", "function"],
)
def test_adamw_with_a_mask_is_optaxs(mask, standard_promotion):
    options = {"b2": 0.75, "weight_decay": 0.5, "mask": mask}
    ours = run(optim.adamw(0.1, **options), tree(0), GRADS)[0]
    assert_same(ours, run(optax.adamw(0.1, **options), tree(0), GRADS)[0])


def test_bert_adam_decays_only_masked_leaves():
    optimizer = optim.bert_adam(0.5, weight_decay=1, mask={"w": True, "b": False})
    params, _ = run(optimizer, tree(0), [tree(0, scale=0)])
    chex.assert_trees_all_equal(params, {"w": tree(0)["w"] / 2, "b": tree(0)["b"]})


def test_in_chain(make):
    chained = optax.chain(optax.scale(2.0), make(0.1))
    doubled = jax.tree.map(lambda g: 2 * g, GRADS)
    assert_same(run(chained, tree(0), GRADS)[0], run(make(0.1), tree(0), doubled)[0])
    update = partial(chained.update, GRADS[0], chained.init(tree(0)), tree(0))
    assert_same(update(value=1.0), update())


def alone(optimizer, key):
    return run(optimizer, tree(0)[key], [g[key] for g in GRADS])[0]


def for_a_part(make):
    """`test_groups.py` has what `bert_adam` does if it is not told to clip the part."""
    return partial(make, max_grad_norm=1.0) if make is optim.bert_adam else make


def test_in_masked(make):
    make = for_a_part(make)
    params, _ = run(optax.masked(make(0.1), {"w": True, "b": False}), tree(0), GRADS)
    assert_same(params["w"], alone(make(0.1), "w"))


@pytest.mark.parametrize(
    "mask", [{"w": True, "b": True}, lambda p: jax.tree.map(lambda _: True, p)]
)
def test_in_multi_transform(make, mask):
    make = for_a_part(make)
    parts = {"one": make(0.1), "two": optim.adamw(0.3, mask=mask)}
    params, _ = run(optax.multi_transform(parts, {"w": "one", "b": "two"}), tree(0), GRADS)
    assert_same(params, {"w": alone(make(0.1), "w"), "b": alone(optim.adamw(0.3), "b")})


def test_in_multi_steps(make, standard_promotion):
    means = [jax.tree.map(lambda a, b: (a + b) / 2, *GRADS[i : i + 2]) for i in (0, 2, 4)]
    params, _ = run(optax.MultiSteps(make(0.1), 2), tree(0), GRADS)
    assert_same(params, run(make(0.1), tree(0), means)[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_16_bit_parameters_in_multi_steps(make, kind, standard_promotion):
    grads = [tree(seed, kind) for seed in (1, 2)]
    params, _ = run(optax.MultiSteps(make(0.1), 2), tree(0, kind), [grads[0]] * 2 + [grads[1]] * 2)
    expected = run(make(0.1), tree(0, kind), grads)[0]
    chex.assert_trees_all_equal_dtypes(params, expected)
    for key in params:
        assert_allclose(f64(params[key]), f64(expected[key]), atol=2 * float(jnp.finfo(kind).eps))


@pytest.mark.slow
def test_in_apply_if_finite(make, dtype, standard_promotion):
    good = [tree(seed, dtype) for seed in (1, 2)]
    bad = {**good[0], "b": jnp.full(3, jnp.nan, dtype)}
    params, state = run(
        optax.apply_if_finite(make(0.1), 3), tree(0, dtype), [good[0], bad, good[1]]
    )
    expected, expected_state = run(make(0.1), tree(0, dtype), good)
    assert_same(state.inner_state, expected_state)
    for key in params:  # The update is rounded on its way out of the `cond`.
        assert_allclose(f64(params[key]), f64(expected[key]), atol=2 * float(jnp.finfo(dtype).eps))


def test_inject_hyperparams_traces_every_number(make):
    options = {"b1": 0.5, "b2": 0.75, "eps": 0.125}
    options |= {} if make is optim.adam else {"weight_decay": 0.25}
    options |= {"max_grad_norm": 2} if make is optim.bert_adam else {}
    injected = optax.inject_hyperparams(make)(learning_rate=lambda _: 0.125, **options)
    params, state = run(injected, tree(0), GRADS)
    assert set(state.hyperparams) == {"learning_rate", *options}
    assert_same(params, run(make(0.125, **options), tree(0), GRADS)[0])


def test_inject_hyperparams_with_16_bit_parameters(make):
    params, grads = tree(0, jnp.bfloat16), [tree(1, jnp.bfloat16)]
    rounding = optax.inject_hyperparams(make)(0.1)
    for init in (rounding.init, jax.jit(rounding.init)):
        with pytest.raises(ValueError, match=r"b2 must .* needs hyperparam_dtype=jnp\.float32"):
            init(params)
    injected = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(0.1)
    assert_same(run(injected, params, grads)[0], run(make(0.1), params, grads)[0])


@pytest.mark.parametrize("name", ["b1", "b2", "eps", "eps_root"])
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_beta_or_epsilon_is_refused_even_if_it_is_traced(make, name, kind):
    def init(value):
        return make(0.1, **{name: value}).init(tree(0))

    for f in (init, jax.jit(init)):
        with pytest.raises(ValueError, match=f"{name} must have at least 32 bits"):
            f(kind(0.5))


def test_an_injected_state_still_holds_berts_default_limit():
    state = optax.inject_hyperparams(optim.bert_adam)(0.1).init(tree(0))
    assert set(state.hyperparams) == {
        "learning_rate",
        "b1",
        "b2",
        "eps",
        "weight_decay",
        "max_grad_norm",
    }


def test_inject_hyperparams_with_a_callable_mask():
    options = {"mask": lambda p: {"w": True, "b": False}, "moment_dtype": jnp.float32, "b2": 0.75}
    injected = optax.inject_hyperparams(optim.adamw, static_args=("mask", "moment_dtype"))
    params, _ = run(injected(0.1, **options), tree(0), GRADS)
    assert_same(params, run(optim.adamw(0.1, **options), tree(0), GRADS)[0])


@pytest.mark.parametrize("moments", [None, jnp.bfloat16, "float16"])
@pytest.mark.slow
def test_fresh_state_is_donated_and_keeps_its_dtypes_through_scan(make, dtype, moments):
    optimizer = make(0.1, moment_dtype=moments)
    params = {"a": jnp.ones(3, dtype), "empty": jnp.ones((0, 2), dtype), "none": None, "no": ()}
    state = optimizer.init(params)
    assert state.mu["a"].dtype == (moments or (dtype if dtype.itemsize == 8 else jnp.float32))
    before = jax.eval_shape(lambda: (params, state))

    def step(carry, _):
        updates, state = optimizer.update(carry[0], carry[1], carry[0])
        chex.assert_trees_all_equal_dtypes(updates, carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    after, _ = jax.jit(lambda c: lax.scan(step, c, length=2), donate_argnums=0)((params, state))
    assert state.mu["a"].is_deleted() and state.nu["a"].is_deleted()
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    assert after[1].count == 2 and np.all(f64(after[0]["a"]) < 0.9)


@pytest.mark.parametrize("params", [None, {}, [None]])
def test_no_parameters(make, params):
    assert run(make(0.1), params, [params])[0] == params


def test_a_gradient_of_none_freezes_its_leaf(make):
    optimizer, params = make(0.1), tree(0)
    updates, state = optimizer.update({**GRADS[0], "b": None}, optimizer.init(params), params)
    assert updates["b"] is None and not state.mu["b"].any()
    assert_same(params["w"] + updates["w"], run(optimizer, params["w"], [GRADS[0]["w"]])[0])


def test_python_and_numpy_leaves(make):
    optimizer = make(1)
    results = [
        optimizer.update([spell(3.0)], optimizer.init([spell(2.0)]), [spell(2.0)])
        for spell in (jnp.float32, float, np.float64, np.asarray)
    ]
    chex.assert_trees_all_equal(*results, strict=True)


@pytest.mark.parametrize("moments", [None, jnp.float16])
def test_float16_with_zero_gradients_stays_finite(make, moments):
    params = jnp.ones(4, jnp.float16)
    got, _ = run(make(1e-3, moment_dtype=moments), params, [jnp.zeros_like(params)] * 3)
    assert_array_equal(got, params)


def test_small_float16_gradients_move_by_lr_a_step():
    lr, params = 2**-7, jnp.zeros(4, jnp.float16)
    got, _ = run(optim.adamw(lr, weight_decay=0), params, [jnp.full_like(params, 1e-3)] * 10)
    assert_array_equal(got, -10 * lr)


@pytest.mark.parametrize(
    ("kind", "value"),
    [(jnp.float16, 6e4), (jnp.bfloat16, 1e30), (jnp.float32, 1e20), (jnp.float32, 1e35)],
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_global_norm_does_not_overflow(kind, value):
    grads = [jnp.full(9_000, value, kind), jnp.full(1_000, -value, kind)]
    optimizer = optim.bert_adam(0.1)
    _, state = optimizer.update(grads, optimizer.init(grads), grads)
    assert_allclose(jnp.abs(jnp.concatenate(state.mu)), 0.1 / 100, rtol=1e-5)


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_norm_beyond_float32_still_clips():
    grads = jnp.full(100, 3e38)
    optimizer = optim.bert_adam(0.1)
    _, state = optimizer.update(grads, optimizer.init(grads), grads)
    assert np.all((state.mu > 0) & (state.mu <= 0.4))


def test_float32_gradients_for_bfloat16_parameters_round_once(standard_promotion, advance):
    params, grad = normal(0, 500, jnp.bfloat16), normal(1, 500)
    got, _ = run(optim.adamw(0.3), jnp.asarray(params), [grad], advance)
    exact = reference.apply_adam_w(params, 0, 0, grad, lr=0.3, beta1_power=1, beta2_power=1)[0]
    assert got.dtype == jnp.bfloat16
    assert_rounded_once(got, exact, 1 + np.abs(exact))


@pytest.mark.parametrize("kind", [jnp.float16, jnp.bfloat16])
def test_float32_parameters_decay_beside_16_bit_gradients(kind):
    optimizer, params = optim.adamw(1e-4), jnp.full(1, 0.02)
    got, _ = run(optimizer, params, [jnp.zeros(1, kind)] * 1000)
    # Each step rounds the parameter, by at most half a unit in its last place.
    assert_allclose(got, 0.02 * (1 - 1e-6) ** 1000, rtol=0, atol=1000 * 2.0**-30)


@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize(
    ("of_params", "of_grads", "expected"),
    [
        ("float32", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float16", "float16", "float16"),
        ("float64", "float32", "float64"),
    ],
)
def test_updates_have_the_wider_dtype(make, compensated, of_params, of_grads, expected):
    optimizer = make(
        0.1, compensated=compensated, **({} if make is optim.adam else {"mask": False})
    )
    with jax.enable_x64():
        params, grads = jnp.ones(2, of_params), jnp.ones(2, of_grads)
        updates, _ = jax.eval_shape(optimizer.update, grads, optimizer.init(params), params)
    assert updates.dtype == expected


@pytest.mark.parametrize("name", ["adam", "adamw", "bert_adam", "mbart"])
def test_an_ascend_runs_state_carries_on(name):
    def ascend_step(t, grad, out):
        powers, rest = (0.9**t, 0.999**t), (0.9, 0.999, 1e-6, grad)
        if name == "adam":
            return compat.npu_apply_adam(*powers, 0.1, *rest, False, False, out=out)
        if name == "adamw":
            powers = 0.9 ** (t - 1), 0.999 ** (t - 1)
            return compat.npu_apply_adam_w(*powers, 0.1, 0.01, *rest, None, False, False, out=out)
        size, norm = 0.1 * (1 - powers[1]) ** 0.5 / (1 - powers[0]), np.linalg.norm(grad)
        return compat.npu_bert_apply_adam(
            0.1, *rest, 1, norm, 0.01, size, int(name == "mbart"), out=out
        )

    optimizer = optim.bert_adam(0.1, correct_bias=True, max_grad_norm=None)
    if name != "mbart":
        optimizer = getattr(optim, name)(0.1, eps=1e-6)
    out = normal(0, 6), np.zeros(6, np.float32), np.zeros(6, np.float32)
    for t in range(1, 6):
        ascend_step(t, normal(t, 6), out)
    params, mu, nu = map(jnp.array, out)
    state = optimizer.init(params)._replace(count=jnp.int32(5), mu=mu, nu=nu)
    updates, state = optimizer.update(normal(6, 6), state, params)
    assert_same((params + updates, state.mu, state.nu), ascend_step(6, normal(6, 6), out))
