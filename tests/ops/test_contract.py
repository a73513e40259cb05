"""What holds for every operator, from its row of the table of calls.

The costly matrices of transformations take one operator for each gradient rule, as the fixture
`rule`. Those that share a rule, and Ascend's spellings, get the other tests.
"""

import re
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.test_util import check_grads

import npujax
from npujax._dispatch import gpu
from tests.case import CALLS
from tests.helpers import assert_near, assert_same, bits, both_ways, f64, floats_of, quick_and_slow
from tests.ops.table import ASCEND, NOT_OPERATORS, OPERATORS, RULES, WORKED

# Strict dtype and rank promotion are on in every test: see conftest.py.

WITH_NUMBERS = [name for name, op in OPERATORS.items() if op.numbers]


# One dispatch serves them all, so `make test` takes one of each kind.
QUICK = ["bert_apply_adam", "linear", "mhc_post", "rms_norm", "attention"]

IN_FLOAT32 = [("forward", jnp.float32), ("backward", jnp.float32)]
QUADRATIC = ["linear", "mhc_post"]  # They have an exact test of their own.
SMOOTH = [name for name in RULES if not OPERATORS[name].updates and name not in QUADRATIC]
# `test_compat.py` has those that write in place.
SPELLINGS_OF_ASCEND = [name for name, op in ASCEND.items() if not op.writes]


@pytest.fixture(params=quick_and_slow(OPERATORS, *QUICK))
def op(request):
    return OPERATORS[request.param]


@pytest.fixture(params=quick_and_slow(RULES, *QUICK))
def rule(request):
    return OPERATORS[request.param]


@pytest.fixture(params=quick_and_slow(SPELLINGS_OF_ASCEND, "npu_rms_norm"))
def ascend(request):
    return ASCEND[request.param]


def backward(op):
    return lambda *arrays: both_ways(op)(*arrays)[1:]


def in_direction(op, direction):
    return op if direction == "forward" else backward(op)


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def test_the_table_has_every_operator():
    main_rows = {name for name, call in CALLS.items() if not call.variant}
    assert main_rows == set(OPERATORS) == set(npujax.__all__) - NOT_OPERATORS
    of_ascend = {*ASCEND, *(row.name for row in WORKED), "fast_gelu"}  # It is `npu_fast_gelu`.
    assert of_ascend == set(npujax.compat.__all__)
    assert {op.same_rule_as for op in OPERATORS.values()} <= {None, *RULES}


@pytest.mark.parametrize("op", OPERATORS, indirect=True)
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_values_are_the_references(op):
    arrays = op.arrays()
    for got, exact in zip(*map(jax.tree.leaves, (op(*arrays), op.expected(*arrays))), strict=True):
        if jnp.issubdtype(got.dtype, jnp.integer):
            np.testing.assert_array_equal(got, exact)
        else:
            assert_near(got, exact)


@pytest.mark.parametrize(
    ("direction", "kind"), quick_and_slow([*IN_FLOAT32, ("backward", jnp.bfloat16)], *IN_FLOAT32)
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_jit_vmap_scan_and_checkpoint(rule, direction, kind):
    f = in_direction(rule, direction)
    batch = [rule.arrays(seed, kind) for seed in range(2)]
    expected = [f(*arrays) for arrays in batch]
    got = [
        stack([jax.jit(f)(*arrays) for arrays in batch]),
        jax.vmap(f)(*stack(batch)),
        lax.map(lambda arrays: f(*arrays), stack(batch)),
        stack([jax.checkpoint(f)(*arrays) for arrays in batch]),
    ]
    for result in got:
        if kind == jnp.float32:
            assert_same(result, stack(expected))
        else:  # XLA may skip the rounding between the two passes.
            scale = max(np.abs(f64(a)).max() for a in jax.tree.leaves(expected))
            chex.assert_trees_all_equal_dtypes(result, stack(expected))
            wide = jax.tree.map(f64, (result, stack(expected)))
            chex.assert_trees_all_close(*wide, rtol=0, atol=float(jnp.finfo(kind).eps) * scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [jax.vmap, jax.checkpoint, lambda f: lambda *a: lax.map(lambda a: f(*a), a)],
    ids=["vmap", "checkpoint", "scan"],
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_gradient_from_outside_a_transformation(rule, wrap):
    batch = [rule.arrays(seed) for seed in range(2)]
    op = rule.floats

    def gradient(g, arrays):
        return jax.grad(lambda a: sum(jnp.sum(y * y) for y in jax.tree.leaves(g(*a))))(arrays)

    if wrap is jax.checkpoint:
        assert_same(gradient(wrap(op), batch[0]), gradient(op, batch[0]))
    else:
        assert_same(gradient(wrap(op), stack(batch)), stack([gradient(op, a) for a in batch]))


@pytest.mark.usefixtures("formula_or_kernel")
@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_vmap_over_one_argument(rule, direction):
    f = in_direction(rule, direction)
    first, *rest = rule.arrays()
    batch = [first, first / 2]
    got = jax.vmap(lambda a: f(a, *rest))(jnp.stack(batch))
    assert_same(got, stack([f(a, *rest) for a in batch]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("direction", "kind"), [("forward", jnp.float16), ("backward", jnp.float32)]
)
def test_export_with_a_symbolic_size(op, direction, kind):
    f = in_direction(op, direction)
    scope = export.SymbolicScope()
    shapes = [export.symbolic_shape(axes, scope=scope) for axes in op.shapes.values()]
    specs = [jax.ShapeDtypeStruct(shape, kind) for shape in shapes]
    exported = export.export(jax.jit(f), platforms=("cpu", "cuda"))(*specs)
    for tokens in (3, 7):
        arrays = op.arrays(dtype=kind, tokens=tokens)
        with npujax.kernels(False):  # An export holds the formulas.
            expected = jax.jit(f)(*arrays)
        assert_same(exported.call(*arrays), expected)


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_x64_changes_nothing_for_float32(op, direction):
    f = in_direction(op, direction)
    expected = f(*op.arrays())
    with jax.enable_x64():
        assert_same(f(*op.arrays()), expected)


@pytest.mark.usefixtures("formula_or_kernel")
def test_numpy_inputs(op):
    arrays = op.arrays()
    chex.assert_trees_all_equal(op(*map(f64, arrays)), op(*arrays), strict=True)
    views = [np.asfortranarray(np.asarray(a)[::-1])[::-1] for a in arrays]
    chex.assert_trees_all_equal(op(*views), op(*arrays), strict=True)


@pytest.mark.parametrize("convert", [jnp.array, np.array])
@pytest.mark.usefixtures("formula_or_kernel")
def test_inputs_are_untouched(op, convert):
    arrays = [convert(a) for a in op.arrays()]
    jax.block_until_ready(op(*arrays))
    for now, before in zip(arrays, op.arrays(), strict=True):
        np.testing.assert_array_equal(bits(now), bits(before))


@pytest.mark.slow
def test_empty_arrays(op, dtype):
    if "indices" in op.options:
        op = replace(op, options=op.options | {"indices": []})

    @jax.jit
    def f(*arrays):
        return op(*arrays), backward(op)(*arrays)

    got = jax.tree.leaves(f(*op.arrays(dtype=dtype, tokens=0)))
    full = jax.tree.leaves(jax.eval_shape(f, *op.arrays(dtype=dtype, tokens=7)))
    assert [a.shape for a in got] == [tuple(n % 7 and n for n in a.shape) for a in full]
    assert [a.dtype for a in got] == [a.dtype for a in full]
    assert not any(f64(a).any() for a in got)


SPELLINGS = [
    float,
    np.float32,
    np.float64,
    lambda x: np.int64(x) if x == int(x) else x,
    jnp.asarray,
    jnp.bfloat16,
    lambda x: jnp.asarray(float(x)),
    lambda x: np.array([x]),
    lambda x: jnp.array([[x]], jnp.float32),
]


@pytest.mark.parametrize("name", WITH_NUMBERS)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.slow
def test_numbers_in_any_spelling_compile_once(name, x64, caplog):
    op = OPERATORS[name]
    if "attention" in name and gpu.compute_capability():
        pytest.skip("a GPU's libraries take a static scale")
    with jax.enable_x64(x64), jax.log_compiles():
        tokens = 21 + WITH_NUMBERS.index(name)  # A new shape, since the Adams share a program.
        arrays = op.arrays(tokens=tokens)
        expected = op(*arrays)
        for spell in SPELLINGS:
            assert_same(op(*arrays, **{k: spell(x) for k, x in op.numbers.items()}), expected)
        for key, value in op.numbers.items():
            op(*arrays, **{key: value + 0.0625})
    compiled = [m for m in caplog.messages if m.startswith("Compiling") and f"[{tokens}," in m]
    cores = [m for m in compiled if re.search(r"jit\((step|_renorm|_?jitted_\w+)\)", m)]
    assert len(cores) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_traced_numbers(name):
    op = OPERATORS[name]
    arrays = op.arrays()
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda numbers: op(*arrays, **numbers), n=1))
    for shift in (0.0625, 0.125):
        numbers = {key: value + shift for key, value in op.numbers.items()}
        assert_same(traced(numbers), op(*arrays, **numbers))
        for key, value in numbers.items():
            one = jax.jit(lambda x, key=key, numbers=numbers: op(*arrays, **{**numbers, key: x}))
            assert_same(one(value), op(*arrays, **numbers))


@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if op.updates])
@pytest.mark.usefixtures("formula_or_kernel")
def test_donated_memory_is_reused(name, dtype):
    op = OPERATORS[name]
    arrays = op.arrays(dtype=dtype)
    count = len(jax.tree.leaves(jax.eval_shape(op, *arrays)))
    before = [a.unsafe_buffer_pointer() for a in arrays[:count]]
    results = jax.jit(op.__call__, donate_argnums=range(count))(*arrays)
    assert [a.unsafe_buffer_pointer() for a in jax.tree.leaves(results)] == before


@pytest.mark.parametrize("name", QUADRATIC)
@pytest.mark.slow
def test_second_derivatives_and_forward_mode(name):
    op = OPERATORS[name]
    with jax.enable_x64():
        arrays, tangents = (tuple(op.arrays(seed, np.float64)) for seed in (0, 1))

        # The operators are quadratic, so these differences of the reference are exact.
        def along(t):
            moved = (f64(a) + t * f64(d) for a, d in zip(arrays, tangents, strict=True))
            return op.expected(*moved)

        def total(t):
            return op(*(a + t * d for a, d in zip(arrays, tangents, strict=True))).sum()

        curvature = (along(1) - 2 * along(0) + along(-1)).sum()
        assert jax.hessian(total)(0.0) == pytest.approx(curvature, rel=1e-12)
        assert jax.grad(jax.grad(total))(0.0) == pytest.approx(curvature, rel=1e-12)
        y, pull = jax.vjp(op, *arrays)
        (by_two_pullbacks,) = jax.vjp(pull, y)[1](tangents)
        for forward in (jax.jvp(op, arrays, tangents)[1], by_two_pullbacks):
            np.testing.assert_allclose(forward, (along(1) - along(-1)) / 2, rtol=1e-12)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.slow
def test_derivatives_to_second_order_in_arrays_and_numbers(name):
    op = OPERATORS[name]
    with jax.enable_x64():
        numbers = dict.fromkeys(op.numbers, jnp.float64(0.1))
        f = jax.jit(lambda arrays, numbers: op.floats(*arrays, **numbers))
        check_grads(f, (op.arrays(dtype=np.float64), numbers), 2, ["fwd", "rev"])


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.slow
def test_hessian_against_differences_of_the_reference(name):
    op = OPERATORS[name]
    with jax.enable_x64():
        arrays, tangents = (op.arrays(seed, np.float64) for seed in (0, 1))

        def along(f, t):
            results = f(*(a + t * d for a, d in zip(arrays, tangents, strict=True)))
            return sum((y * y).sum() for y in floats_of(results))

        exact = op.expected
        curvature = (along(exact, 1e-4) - 2 * along(exact, 0) + along(exact, -1e-4)) / 1e-8
        assert jax.jit(jax.hessian(lambda t: along(op.floats, t)))(0.0) == pytest.approx(
            curvature, rel=1e-5
        )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.slow
def test_a_kernel_has_the_second_derivatives_of_its_formula(name, widest_kernel):
    op = OPERATORS[name]
    arrays, tangents = op.arrays(0), op.arrays(1)

    def total(t):
        results = op.floats(*(a + t * d for a, d in zip(arrays, tangents, strict=True)))
        return sum((y * y).sum() for y in results)

    both_ways = jax.jit(lambda t: (jax.hessian(total)(t), jax.grad(jax.grad(total))(t)))
    with npujax.kernels(False):
        expected = both_ways(0.0)
    np.testing.assert_allclose(both_ways(0.0), expected, rtol=1e-5)


def test_ascends_spelling_has_the_references_values_from_numpy_and_leaves_its_inputs(ascend):
    arrays = [np.array(array) for array in ascend.arrays()]
    results, expected = ascend(*arrays), ascend.expected(*arrays)

    def compare(exact, got):
        if exact is None:  # A case leaves out the results that other tests check.
            return
        if got.dtype == np.int32:
            np.testing.assert_array_equal(got, exact)
        else:
            assert_near(got, np.asarray(exact), 4)

    jax.tree.map(compare, expected, results, is_leaf=lambda value: value is None)
    for now, before in zip(arrays, ascend.arrays(), strict=True):
        np.testing.assert_array_equal(bits(now), bits(before))


@pytest.mark.slow
def test_ascends_spelling_under_jit_and_vmap(ascend):
    batch = [ascend.arrays(seed) for seed in range(2)]
    expected = stack([ascend.floats(*arrays) for arrays in batch])
    got = jax.jit(jax.vmap(ascend.floats))(*stack(batch))
    assert_near(got, jax.tree.map(f64, expected), 4)
