from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npujax
from npujax import compat, reference
from npujax._cpu import native
from npujax._ops.adam.passes import step_each_kernel
from npujax._ops.adam.rule import make_rule
from tests.helpers import (
    NATIVE_DTYPES,
    SEEDS,
    VECTOR_SIZES,
    around,
    assert_rounded_once,
    bits,
    f64,
    normal,
)

pytestmark = pytest.mark.usefixtures("implementation")

POWERS = {"beta1_power": 0.9**3, "beta2_power": 0.999**3}
CLIPPED = {"max_grad_norm": 1, "global_grad_norm": 4.0}
VARIANTS = {
    "adam": ("apply_adam", POWERS),
    "nesterov": ("apply_adam", {**POWERS, "use_nesterov": True}),
    "bert": ("bert_apply_adam", {"weight_decay": 0.1, "step_size": 7}),
    "clipped": ("bert_apply_adam", CLIPPED),
    "mbart": (
        "bert_apply_adam",
        {**CLIPPED, "weight_decay": 0.1, "step_size": 0.3, "adam_mode": 1},
    ),
    "mbart-lr": ("bert_apply_adam", {"adam_mode": 1}),
    # Powers of two, so that the reference's own `power * beta` is exact.
    "adam_w": ("apply_adam_w", {"beta1_power": 0.25, "beta2_power": 0.5}),
    "first-maximize": ("apply_adam_w", {"beta1_power": 1, "beta2_power": 1, "maximize": True}),
}


def inputs(shape, dtypes, scale=1.0, seed=0):
    var, m, root, grad = (normal(seed + i, shape, np.float64) for i in range(4))
    arrays = var, scale * m, (scale * root) ** 2, scale * grad
    return [np.asarray(a).astype(dtype) for a, dtype in zip(arrays, dtypes, strict=True)]


def check(variant, arrays, **more):
    name, options = VARIANTS[variant]
    options = {"lr": 0.1, **options, **more}
    got = getattr(npujax, name)(*arrays, **options)
    formula = partial(getattr(reference, name), **options)
    exact = formula(*arrays)
    # With `m` and `grad` of one sign nothing cancels, which gives the size of the terms.
    var, m, v, grad = (np.abs(f64(a)) for a in arrays)
    moved, m_terms, _ = formula(0 * var, m, v, -grad if "maximize" in options else grad)
    assert type(got) is tuple
    assert [a.dtype for a in got] == [a.dtype for a in arrays[:3]]
    assert_rounded_once(got[0], exact[0], var + np.abs(moved))
    assert_rounded_once(got[1], exact[1], m_terms)
    assert_rounded_once(got[2], exact[2])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_element(variant, dtype):
    check(variant, inputs((7, 131), [dtype] * 4))


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients_as_small_as_epsilon(variant):
    check(variant, inputs(200, [np.float32] * 4, scale=1e-7))


F32, BF16, F16 = NATIVE_DTYPES


@pytest.mark.edges
@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        ((), [F16, BF16, F32, F16]),
        ((3, 0, 2), [BF16, F32, F32, BF16]),
        ((2, 3, 7), [BF16, F32, F32, BF16]),
        ((45,), [F16, F32, F32, F16]),
        ((45,), [BF16, F32, F32, F32]),
        ((5, 9), [F32, BF16, F16, BF16]),
    ],
)
@given(
    variant=st.sampled_from(list(VARIANTS)),
    seed=SEEDS,
    beta1=st.floats(0, 0.99),
    beta2=st.floats(0.5, 0.9999),
)
def test_any_values_in_a_mix_of_dtypes(variant, shape, dtypes, seed, beta1, beta2):
    check(variant, inputs(shape, dtypes, seed=seed), beta1=beta1, beta2=beta2)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
def test_sizes_around_each_vector_and_chunk(kind):
    for size in [*VECTOR_SIZES, *around(2**16), 2**17 + 37]:
        check("bert", inputs(size, [kind] * 4))


@pytest.mark.parametrize("kind", [BF16, F16])
def test_every_16_bit_value_is_read_exactly_and_ties_round_to_even(kind):
    every = np.arange(2**16, dtype=np.uint16).view(kind)
    with np.errstate(all="ignore"):
        # Between neighbours the mean is a tie, or a float32 subnormal, which is flushed.
        exact = f64(every) / 2 + f64(np.roll(every, 1)) / 2
        is_ordinary = ~(np.abs(exact) < 1e-37)
        expected = exact.astype(kind)
    zero = np.zeros_like(every)
    _, m, _ = npujax.bert_apply_adam(zero, every, zero, np.roll(every, 1), lr=0, beta1=0.5)
    np.testing.assert_array_equal(f64(m)[is_ordinary], f64(expected)[is_ordinary])


@pytest.mark.parametrize("kind", [BF16, F16])
def test_narrowing_keeps_every_nan_and_overflows_to_infinity(kind):
    grad = np.array([0, 0, 0, 3.4e38, -3.4e38] * 7, np.float32)
    bits(grad)[np.flatnonzero(grad == 0)] = [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001] * 7
    zero = np.zeros(35, kind)
    _, m, _ = npujax.bert_apply_adam(zero, zero, zero, grad, lr=0, beta1=0)
    np.testing.assert_array_equal(f64(m), [np.nan, np.nan, np.nan, np.inf, -np.inf] * 7)


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
def test_amsgrad_keeps_a_nan_from_either_side(kind):
    var, m, v, grad = inputs(37, [kind] * 4)
    maximum = np.ones_like(v)
    maximum[1], v[35] = np.nan, np.nan
    got = compat.npu_apply_adam_w(*[0.5] * 7, grad, maximum, True, False, out=(var, m, v))
    assert list(np.flatnonzero(np.isnan(f64(got[0])))) == [1, 35]


@pytest.mark.parametrize("variant", ["adam", "bert", "adam_w"])
def test_float16_var_does_not_see_v_underflow(variant):
    var, _, _, grad = inputs(64, [np.float16] * 4, scale=1e-3)
    check(variant, [var, np.zeros_like(var), np.zeros_like(var), grad])


def test_float32_moments_of_a_float64_var_are_not_read_back():
    with jax.enable_x64():
        arrays = inputs(64, [np.float64, np.float32, np.float32, np.float64])
        check("adam", arrays)


@pytest.mark.parametrize(
    ("switch", "norm", "divisor"),
    [(1, 4, 4), (1, 0.5, 1), (0, 4, 1), (-1, 4, 1), (1, 0, 1), (1, np.inf, 1)],
)
@pytest.mark.parametrize("spell", [float, jnp.float32])
def test_when_bert_clips(switch, norm, divisor, spell):
    clip = {"max_grad_norm": spell(switch), "global_grad_norm": spell(norm)}
    assert first_moment(**clip) == jax.jit(first_moment)(**clip) == 4 / divisor


def first_moment(**clip):
    zero, grad = np.zeros(1, np.float32), np.full(1, 8, np.float32)
    return npujax.bert_apply_adam(zero, zero, zero, grad, lr=0.1, beta1=0.5, **clip)[1][0]


@pytest.mark.edges
@pytest.mark.parametrize(
    ("clip", "advice"),
    [
        ({"max_grad_norm": 1}, r"pass global_grad_norm=optax\.tree\.norm\(grads\)"),
        ({"max_grad_norm": 5, "global_grad_norm": 8}, "=1 and global_grad_norm=norm / 5"),
        ({"max_grad_norm": 0.5}, r"=1 and global_grad_norm=norm / 0\.5"),
    ],
)
def test_a_threshold_that_bert_would_not_keep_is_refused_or_if_traced_is_nan(clip, advice):
    with pytest.raises(ValueError, match=advice):
        first_moment(**clip)
    assert np.isnan(jax.jit(first_moment)(**clip))


@pytest.mark.parametrize(("switch", "norm", "divisor"), [(100, 4, 4), (0.1, 0.5, 1), (1, 0, 1)])
def test_ascends_max_grad_norm_is_only_a_switch(switch, norm, divisor):
    var, m, v, grad = np.float32([[0], [0], [0], [8]])
    npujax.compat.npu_bert_apply_adam(0.1, 0.5, 0.9, 1, grad, switch, norm, 0, out=(var, m, v))
    assert m[0] == 4 / divisor


def test_a_step_size_of_zero_leaves_only_decay():
    var, *rest = inputs(9, [np.float32] * 4)
    got = npujax.bert_apply_adam(var, *rest, lr=0.5, weight_decay=1, step_size=0, adam_mode=1)
    np.testing.assert_array_equal(got[0], var / 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("power1", "power2"), [(1, 1), (1, 0.5), (0.5, 2)])
def test_powers_of_one_and_negative_v_follow_ieee(power1, power2):
    var, m, v, grad = inputs(30, [np.float32] * 4)
    options = {"lr": 0.1, "beta1_power": power1, "beta2_power": power2, "beta2": 0.5}
    got = npujax.apply_adam(var, m, -v, grad, **options)
    with np.errstate(all="ignore"):
        exact = reference.apply_adam(var, m, -v, grad, **options)
    np.testing.assert_array_equal(got[0], exact[0])
    assert_rounded_once(got[1], exact[1], np.abs(m) + np.abs(grad))
    assert_rounded_once(got[2], exact[2], v + grad * grad)


@pytest.mark.parametrize("spell", [float, np.float64, lambda x: np.array([x])])
def test_one_minus_beta_is_formed_before_narrowing(spell):
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    options = {"lr": 1, "beta1_power": jnp.ones(()), "beta2_power": jnp.ones(()), "epsilon": 0}
    var, _, v = npujax.apply_adam_w(zero, zero, zero, one, beta2=spell(0.999), **options)
    assert_rounded_once(v, np.array([1e-3]))
    assert_rounded_once(var, np.array([-1.0]))


@pytest.mark.parametrize("name", ["apply_adam", "bert_apply_adam", "apply_adam_w"])
def test_300_steps_down_a_bowl(name):
    target, zero = 3 + normal(0, 40) / 4, np.zeros(40, np.float32)
    ours = exact = zero, zero, zero
    for t in range(1, 301):
        done = t - (name == "apply_adam_w")
        powers = {} if "bert" in name else {"beta1_power": 0.9**done, "beta2_power": 0.999**done}
        noise = normal(t, 40)
        ours = getattr(npujax, name)(*ours, ours[0] - target + noise, lr=0.01, **powers)
        exact = getattr(reference, name)(*exact, exact[0] - target + noise, lr=0.01, **powers)
    assert exact[0].min() > 1
    # Roundings add like a random walk.
    assert_rounded_once(ours[0], exact[0], np.sqrt(300) * np.abs(exact[0]) / 4)


@pytest.mark.parametrize("moments", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_gradient_through_a_step(moments):
    var, m, v, grad = inputs(20, [np.float32, moments, moments, np.float32])

    def total(apply, grad, lr):
        return apply(var, m, v + 1, grad, lr=lr, **POWERS)[0]

    got = jax.grad(lambda *a: total(npujax.apply_adam, *a).sum(), (0, 1))(grad, 0.1)
    exact, h = partial(total, reference.apply_adam), 1e-6
    by_grad = (exact(f64(grad) + h, 0.1) - exact(f64(grad) - h, 0.1)) / (2 * h)
    by_lr = (exact(grad, 1) - exact(grad, 0)).sum()
    np.testing.assert_allclose(got[0], by_grad, rtol=1e-5)
    np.testing.assert_allclose(got[1], by_lr, rtol=1e-5)


@pytest.mark.edges
@pytest.mark.parametrize("dtype", NATIVE_DTYPES)
def test_a_table_of_addresses_steps_as_one_call_for_each(implementation, dtype):
    if implementation == "formula":
        pytest.skip("only a kernel takes addresses")
    states = [inputs(size, [dtype] * 4, seed=size) for size in (1, 70, 2**16 + 3)]
    expected = [npujax.bert_apply_adam(*map(jnp.array, state), lr=0.1) for state in states]
    expected = jax.tree.map(np.array, expected)
    table = [[g.size, *(a.ctypes.data for a in (g, var, m, v)), 0] for var, m, v, g in states]
    rule = make_rule(0.1, 0.9, 0.999, 1e-6, decay=0.0)
    step_each_kernel(native.run_on_host(implementation), table, np.dtype(dtype), rule)
    for state, results in zip(states, expected, strict=True):
        for array, result in zip(state[:3], results, strict=True):
            np.testing.assert_array_equal(bits(array), bits(result))
