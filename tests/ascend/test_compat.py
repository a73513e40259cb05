import inspect
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import compat, reference
from tests.ascend.matmul.cases import exact_gradients
from tests.helpers import assert_rounded_once, bits, f64, normal
from tests.ops.mhc.test_post import exact_both_ways, inputs
from tests.ops.table import ASCEND

# Every number differs, so that two swapped arguments show.
SHARED = {"lr": 0.2, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.05}
POWERS = {**SHARED, "beta1_power": 0.5, "beta2_power": 0.7}
BERT = {**SHARED, "max_grad_norm": 0.5, "global_grad_norm": 3, "weight_decay": 0.1}
CALLS = {
    "adam": (
        lambda g, out: compat.npu_apply_adam(0.5, 0.7, 0.2, 0.8, 0.9, 0.05, g, True, None, out=out),
        partial(reference.apply_adam, **POWERS),
    ),
    "nesterov": (
        lambda g, out: compat.npu_apply_adam(0.5, 0.7, 0.2, 0.8, 0.9, 0.05, g, None, 1, out=out),
        partial(reference.apply_adam, **POWERS, use_nesterov=True),
    ),
    "adam_w": (
        lambda g, out: compat.npu_apply_adam_w(
            0.5, 0.7, 0.2, 0.1, 0.8, 0.9, 0.05, g, None, None, True, out=out
        ),
        partial(reference.apply_adam_w, **POWERS, weight_decay=0.1, maximize=True),
    ),
    "bert": (
        lambda g, out: compat.npu_bert_apply_adam(0.2, 0.8, 0.9, 0.05, g, 0.5, 3, 0.1, out=out),
        partial(reference.bert_apply_adam, **BERT),
    ),
    "any-nonzero-mode": (
        lambda g, out: compat.npu_bert_apply_adam(
            0.2, 0.8, 0.9, 0.05, g, 0.5, 3, 0.1, 0.4, -2, out=out
        ),
        partial(reference.bert_apply_adam, **BERT, step_size=0.4, adam_mode=1),
    ),
}
GRAD = normal(3, (4, 6))


def state():
    return [normal(0, (4, 6)), normal(1, (4, 6)), normal(2, (4, 6)) ** 2]


def ref(array):
    return jax.new_ref(jnp.array(array))


def strided(array):
    view = np.zeros(tuple(2 * n for n in array.shape[::-1]), array.dtype).T[::2, ::-2]
    view[...] = array
    return view


HOLDERS = {"array": jnp.array, "ref": ref, "numpy": np.array, "view": strided}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture(params=HOLDERS)
def hold(request):
    return HOLDERS[request.param]


def assert_step(results, formula):
    for got, exact in zip(results, formula(*state(), GRAD), strict=True):
        assert_rounded_once(got[...], exact, 1 + np.abs(exact))


def assert_unwritten(out):
    for now, before in zip(out, state(), strict=True):
        assert_array_equal(now[...], before)


@pytest.mark.usefixtures("formula_or_kernel")
def test_out(call, hold):
    out = [hold(a) for a in state()]
    results = call[0](GRAD, out)
    assert type(results) is tuple
    assert_step(results, call[1])
    if hold is jnp.array:
        assert_unwritten(out)
    else:
        assert all(got is given for got, given in zip(results, out, strict=True))


def test_mixed_out_and_a_ref_gradient(call):
    var, m, v = state()
    results = call[0](ref(GRAD), (ref(var), m, jnp.array(v)))
    assert results[1] is m
    assert_step(results, call[1])


@pytest.mark.parametrize("passed", [True, False], ids=["argument", "closure"])
def test_refs_are_written_inside_jit(call, passed):
    out = [ref(a) for a in state()]

    @jax.jit
    def step(grad, given):
        call[0](grad, given or out)

    step(GRAD, out if passed else None)
    assert_step(out, call[1])


def test_interleaved_views_of_one_buffer(call):
    buffer = np.stack(state(), axis=-1)
    call[0](GRAD, [buffer[..., i] for i in range(3)])
    assert_step(np.moveaxis(buffer, -1, 0), call[1])


def test_one_immutable_array_may_serve_both_moments(call):
    var, _, v = map(jnp.asarray, state())
    assert_rounded_once(call[0](GRAD, (var, v, v))[2], call[1](var, v, v, GRAD)[2])


@pytest.mark.usefixtures("formula_or_kernel")
def test_amsgrad_divides_by_the_maximum_and_leaves_it(hold):
    var, m, v = state()
    maximum = hold(np.ones_like(v))
    got = compat.npu_apply_adam_w(
        0.5, 0.5, 0.2, 0, 0.8, 0.9, 0.05, GRAD, maximum, True, False, out=state()
    )
    _, new_m, new_v = reference.apply_adam_w(var, m, v, GRAD, **POWERS)
    assert (new_v < 1).any() and (new_v > 1).any()
    exact = var - 0.2 * new_m / 0.6 / (np.sqrt(np.maximum(1, new_v) / 0.55) + 0.05)
    assert_rounded_once(got[0], exact, 1 + np.abs(exact))
    assert_rounded_once(got[2], new_v)
    assert_array_equal(maximum[...], 1)


@pytest.mark.parametrize("hold", [ref, np.array])
def test_a_refused_call_writes_nothing(call, hold):
    out = [hold(a) for a in state()]
    frozen = state()[2]
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), (4, 6), (0, 4))
    for grad, given, error, message in [
        (GRAD[1:], out, ValueError, "grad must have shape"),
        (GRAD.astype(int), out, TypeError, "grad must have dtype"),
        (GRAD, [*out[:2], frozen], ValueError, r"out\[2\] \(v\) .* read-only"),
        (GRAD, [*out[:2], repeated], ValueError, r"out\[2\] \(v\) .* elements share memory"),
        (GRAD, [*out[:2], out[1]], ValueError, r"out\[1\] \(m\) and out\[2\] \(v\) .* share"),
        (GRAD, [*out[:2], frozen.tolist()], TypeError, "v must be a JAX or NumPy array, got list"),
        (GRAD, out[:2], ValueError, r"out must hold the three arrays \(var, m, v\), got 2"),
        (GRAD, None, TypeError, r"out must be a tuple or list \(var, m, v\), got NoneType"),
    ]:
        with pytest.raises(error, match=message):
            call[0](grad, given)
        assert_unwritten(out)


def test_overlapping_views_are_refused(call):
    buffer = np.ones((7, 6), np.float32)
    with pytest.raises(ValueError, match="share memory"):
        call[0](GRAD, (buffer[:4], np.ones_like(GRAD), buffer[3:]))
    assert_array_equal(buffer, 1)


def test_numpy_beside_traced_inputs_is_refused(call):
    var, m, v = state()
    out = ref(var), m, v
    with pytest.raises(TypeError, match=r"out\[1\] \(m\) is a NumPy array.* jax\.Ref"):
        jax.jit(lambda grad: call[0](grad, out) and None)(GRAD)
    with pytest.raises(TypeError, match="input is a NumPy array"):
        jax.jit(lambda ids: compat.embedding_renorm_(m, ids, 0.1, 2))(np.arange(2))
    with pytest.raises(TypeError, match="input is a NumPy array"):
        jax.jit(lambda limit: compat.embedding_renorm_(m, [0], limit, 2))(0.1)
    assert_unwritten(out)


@pytest.mark.parametrize("ids", [[[0, -4], [2, 2]], []])
@pytest.mark.usefixtures("formula_or_kernel")
def test_renorm_in_place(hold, ids, dtype):
    start = normal(0, (4, 6), dtype)
    table = hold(start)
    got = compat.embedding_renorm_(table, ids, 0.5, 1)
    assert_rounded_once(got[...], reference.embedding_renorm(start, ids, 0.5, 1))
    if hold is jnp.array:
        assert_array_equal(bits(table), bits(start))
    else:
        assert got is table


def test_renorm_of_a_ref_inside_jit():
    table = ref(GRAD)
    jax.jit(lambda ids: compat.embedding_renorm_(table, ids, 0.5, 2)[...])(np.array([1, 9]))
    assert_rounded_once(table[...], reference.embedding_renorm(GRAD, [1], 0.5))


def test_renorm_leaves_other_float64_rows_unrounded_without_x64():
    start = np.array([[0.1, 0.1], [0.3, np.nan], [3, 4], [0.7, 9]])
    table = compat.embedding_renorm_(start.copy(), [0, 1, 2], 2.5, 2)
    assert_array_equal(table[[0, 1, 3]], start[[0, 1, 3]])
    assert_array_equal(table[2], np.array([3, 4]) * (2.5 / (5 + 1e-7)))


def test_renorm_with_a_bad_index_writes_nothing(hold):
    table = hold(GRAD)
    with pytest.raises(IndexError, match="indices holds 4"):
        compat.embedding_renorm_(table, [0, 4], 0.1, 2)
    assert_array_equal(table[...], GRAD)


def test_linear_both_ways(hold):
    x, weight, bias, grad = (normal(i, s) for i, s in enumerate([(5, 3), (4, 3), 4, (5, 4)]))
    y = compat.npu_linear(x, hold(weight), bias)
    assert_rounded_once(y, reference.linear(x, weight, bias), 5)
    got = compat.npu_linear_backward(grad, x, hold(weight))
    for gradient, exact in zip(got, exact_gradients(f64(grad), x, weight)[:2], strict=True):
        assert_rounded_once(gradient, exact, 5)


@pytest.mark.parametrize("mixes", [True, False])
def test_mhc_post_both_ways(mixes, dtype):
    x, h_res, h_out, h_post = inputs((3,), 4, 8, dtype)
    given = [x, h_res if mixes else None, h_out, h_post]
    grad = normal(4, x.shape, dtype)
    got = compat.npu_mhc_post(*given), *compat.npu_mhc_post_backward(grad, *given)
    assert [a.dtype for a in got] == [dtype, dtype, jnp.float32, dtype, jnp.float32]
    h_res = h_res if mixes else np.eye(4)
    exact = exact_both_ways(*map(f64, (grad, x, h_res, h_out, h_post)))
    for result, expected in zip(got, exact, strict=True):
        assert_rounded_once(result, expected, 10)


@pytest.mark.edges
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("implementation")
def test_large_numpy_arrays_are_written_whole(name):
    call, formula = CALLS[name]
    out = [np.resize(a, (1009, 523)) for a in state()]
    grad = normal(3, (1009, 523))
    expected = formula(*out, grad)
    assert all(a is b for a, b in zip(call(grad, out), out, strict=True))
    for got, exact in zip(out, expected, strict=True):
        assert_rounded_once(got, exact, np.abs(exact).max())


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_gradient_that_overlaps_out_is_read_before_any_write():
    call, formula = CALLS["bert"]
    memory = normal(0, 600_001)
    out = [memory[1:], normal(1, 600_000), normal(2, 600_000) ** 2]
    expected = formula(*out, memory[:-1])
    for got, exact in zip(call(memory[:-1], out), expected, strict=True):
        assert_rounded_once(got, exact, np.abs(exact).max())


def test_batches_of_many_sizes_share_a_renorm_compilation(caplog):
    with jax.log_compiles(), npujax.kernels(False):
        for count in range(33, 65):
            table = np.full((70, 13), 2, np.float32)
            compat.embedding_renorm_(table, np.arange(count), 1, np.inf)
            np.testing.assert_allclose(table[:, 0], [1] * count + [2] * (70 - count), rtol=1e-6)
    assert len([m for m in caplog.messages if m.startswith("Compiling")]) == 1


@pytest.mark.usefixtures("widest_kernel")
def test_numpy_memory_goes_to_the_kernel_with_no_copy_and_no_compilation(call, caplog):
    out, grad = [np.resize(a, (1009, 521)) for a in state()], normal(3, (1009, 521))
    tracemalloc.start()
    with jax.log_compiles():
        call[0](grad, out)
        compat.embedding_renorm_(out[0], np.arange(1009), 1, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.05 * grad.nbytes and not caplog.messages
    np.testing.assert_allclose(np.linalg.norm(out[0], axis=1), 1, rtol=1e-5)


@pytest.mark.usefixtures("formula_or_kernel")
def test_unaligned_memory_and_a_jax_gradient(call):
    out = [np.frombuffer(bytearray(b"\0" + a.tobytes()), a.dtype, offset=1) for a in state()]
    assert_step(call[0](jnp.array(GRAD), [a.reshape(4, 6) for a in out]), call[1])
    assert_step(call[0](jnp.array(GRAD), state()), call[1])
    assert_step(call[0](strided(GRAD), state()), call[1])


def aligned_ones(*shape):
    """JAX reads such an array in place."""
    size = int(np.prod(shape))
    memory = np.ones(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


def adam_on(make):
    def first_moment(grad):
        zeros = jnp.zeros(grad.shape)
        out = [make(zeros @ zeros) for _ in range(3)]  # The step must wait for these.
        _, m, _ = compat.npu_apply_adam(0.5, 0.5, 0.1, 0.5, 0.5, 0.1, grad, None, None, out=out)
        return lambda: 2 * m[...]

    return first_moment


def linear_of(x):
    y = compat.npu_linear(x, jnp.eye(1024))
    return lambda: y


def pullback_of(weight):
    _, pull = jax.vjp(lambda x: compat.npu_linear(x, weight), jnp.zeros((1, 1024)))
    return lambda: pull(jnp.eye(1, 1024))[0]


def grouped_pullback_of(weight):
    def product(x):
        options = {"group_list": jnp.array([1]), "group_type": 0, "split_item": 2}
        return compat.npu_grouped_matmul([x], [weight[None]], **options)[0]

    _, pull = jax.vjp(product, jnp.zeros((1, 1024)))
    return lambda: pull(jnp.eye(1, 1024))[0]


@pytest.mark.parametrize(
    "start",
    [adam_on(jnp.asarray), adam_on(jax.new_ref), linear_of, pullback_of, grouped_pullback_of],
)
@pytest.mark.slow
def test_a_numpy_argument_may_be_overwritten_when_the_call_returns(start):
    for _ in range(10):
        argument = aligned_ones(1024, 1024)
        result = start(argument)
        argument[::-1] = 0
        assert (np.asarray(result()) == 1).all()


def test_every_function_is_an_ascend_operator():
    codes = {getattr(compat, name).__code__ for name in compat.__all__}
    assert [code.co_qualname for code in codes] == ["ascend_operator.<locals>.call"]


@pytest.mark.parametrize("name", CALLS)
def test_a_float64_numpy_out_is_computed_in_float64_without_x64(name):
    call, exact = CALLS[name]
    grad, *out = (abs(normal(seed, 5, np.float64)) for seed in range(4))
    expected = exact(*out, grad)
    call(grad, out)
    np.testing.assert_allclose(out, expected, rtol=1e-13)


def test_a_float64_numpy_table_is_rescaled_in_float64_without_x64():
    table = normal(0, (3, 5), np.float64)
    expected = reference.embedding_renorm(table, [0, 2], 0.3)
    compat.embedding_renorm_(table, jnp.array([0, 2]), 0.3, 2)
    np.testing.assert_allclose(table, expected, rtol=1e-13)


@pytest.mark.parametrize("name", [name for name, case in ASCEND.items() if case.numbers])
@pytest.mark.slow
def test_a_number_may_be_a_ref(name):
    case = ASCEND[name]

    def call(spell):
        numbers = {key: spell(jnp.full(1, value, float)) for key, value in case.numbers.items()}
        if "out" in inspect.signature(getattr(compat, name)).parameters:
            numbers["out"] = [jnp.ones((3, 5))] * 3
        return jax.tree.leaves(case(*case.arrays(), **numbers))

    for got, expected in zip(call(jax.new_ref), call(jnp.asarray), strict=True):
        assert_array_equal(got, expected)
