"""What holds for every operator, from one table."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.test_util import check_grads

import npujax
from npujax import reference
from tests.helpers import assert_same, bits, f64, normal

# Strict dtype and rank promotion are on in every test: see conftest.py.


@dataclass(eq=False)
class Operator:
    f: Callable
    shapes: list[str]
    numbers: dict = field(default_factory=dict)  # Whole, so that an int can spell them.

    def __call__(self, *arrays):
        return self.f(*arrays, **self.numbers)

    def arrays(self, seed=0, dtype=np.float32, tokens=3):
        sizes = [tuple(tokens if a == "t" else int(a) for a in s.split(",")) for s in self.shapes]
        return [jnp.abs(normal([seed, i], size, dtype)) for i, size in enumerate(sizes)]


def renorm(weight, **numbers):
    return npujax.embedding_renorm(weight, [0, -1, 0] if weight.shape[0] != 0 else [], **numbers)


def with_gamma(f):
    # A small `phi` keeps the sigmoids from saturating.
    return lambda x, phi, alpha, bias, gamma, **k: f(x, phi / 8, alpha, bias, gamma=gamma, **k)


EPS = {"norm_eps": 1, "hc_eps": 0}
ADAM = {"lr": 2, "beta1": 0, "beta2": 0, "epsilon": 1}
POWERS = {**ADAM, "beta1_power": 0, "beta2_power": 0}
BERT = {**ADAM, "weight_decay": 1, "max_grad_norm": 1, "global_grad_norm": 3, "step_size": 1}
OPERATORS = {
    "apply_adam": Operator(npujax.apply_adam, ["t,5"] * 4, POWERS),
    "bert_apply_adam": Operator(npujax.bert_apply_adam, ["t,5"] * 4, BERT),
    "apply_adam_w": Operator(npujax.apply_adam_w, ["t,5"] * 4, {**POWERS, "weight_decay": 1}),
    "embedding_renorm": Operator(renorm, ["t,5"], {"max_norm": 1}),
    "linear": Operator(npujax.linear, ["t,5", "4,5", "4"]),
    "mhc_post": Operator(npujax.mhc_post, ["t,2,5", "t,2,2", "t,5", "t,2"]),
    "mhc_sinkhorn": Operator(npujax.mhc_sinkhorn, ["t,3,3"], {"eps": 0}),
    "mhc_pre": Operator(with_gamma(npujax.mhc_pre), ["t,2,5", "8,10", "3", "8", "2,5"], EPS),
    "mhc_head": Operator(with_gamma(npujax.mhc_head), ["t,2,5", "2,10", "1", "2", "2,5"], EPS),
}
WITH_NUMBERS = [name for name, op in OPERATORS.items() if op.numbers]


@pytest.fixture(params=OPERATORS)
def op(request):
    return OPERATORS[request.param]


@pytest.fixture(params=["forward", "backward"])
def f(request, op):
    def backward(*arrays):
        y, pull = jax.vjp(op, *arrays)
        return pull(y)

    return op if request.param == "forward" else backward


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def test_the_table_has_every_operator():
    assert set(OPERATORS) == set(npujax.__all__) - {"compat", "optim"}


@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
def test_jit_vmap_scan_and_checkpoint(op, f, kind):
    batch = [op.arrays(seed, kind) for seed in range(2)]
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


@pytest.mark.parametrize(
    "wrap",
    [jax.vmap, jax.checkpoint, lambda f: lambda *a: lax.map(lambda a: f(*a), a)],
    ids=["vmap", "checkpoint", "scan"],
)
def test_gradient_from_outside_a_transformation(op, wrap):
    batch = [op.arrays(seed) for seed in range(2)]

    def gradient(g, arrays):
        return jax.grad(lambda a: sum(jnp.sum(y * y) for y in jax.tree.leaves(g(*a))))(arrays)

    if wrap is jax.checkpoint:
        assert_same(gradient(wrap(op), batch[0]), gradient(op, batch[0]))
    else:
        assert_same(gradient(wrap(op), stack(batch)), stack([gradient(op, a) for a in batch]))


def test_vmap_over_one_argument(op, f):
    first, *rest = op.arrays()
    batch = [first, first / 2]
    got = jax.vmap(lambda a: f(a, *rest))(jnp.stack(batch))
    assert_same(got, stack([f(a, *rest) for a in batch]))


@pytest.mark.parametrize("kind", [jnp.float32, jnp.float16])
def test_export_with_a_symbolic_size(op, f, kind):
    scope = export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), kind) for s in op.shapes]
    exported = export.export(jax.jit(f), platforms=("cpu", "cuda"))(*specs)
    for tokens in (3, 7):
        arrays = op.arrays(dtype=kind, tokens=tokens)
        assert_same(exported.call(*arrays), jax.jit(f)(*arrays))


def test_x64_changes_nothing_for_float32(op, f):
    expected = f(*op.arrays())
    with jax.enable_x64():
        assert_same(f(*op.arrays()), expected)


def test_numpy_inputs(op):
    arrays = op.arrays()
    chex.assert_trees_all_equal(op(*map(f64, arrays)), op(*arrays), strict=True)
    views = [np.asfortranarray(np.asarray(a)[::-1])[::-1] for a in arrays]
    chex.assert_trees_all_equal(op(*views), op(*arrays), strict=True)


@pytest.mark.parametrize("convert", [jnp.array, np.array])
def test_inputs_are_untouched(op, convert):
    arrays = [convert(a) for a in op.arrays()]
    jax.block_until_ready(op(*arrays))
    for now, before in zip(arrays, op.arrays(), strict=True):
        np.testing.assert_array_equal(bits(now), bits(before))


def test_empty_arrays(op, f, dtype):
    got = jax.tree.leaves(f(*op.arrays(dtype=dtype, tokens=0)))
    full = jax.tree.leaves(jax.eval_shape(f, *op.arrays(dtype=dtype, tokens=7)))
    assert [a.shape for a in got] == [tuple(0 if n == 7 else n for n in a.shape) for a in full]
    assert [a.dtype for a in got] == [a.dtype for a in full]
    assert not any(f64(a).any() for a in got)


SPELLINGS = [
    float,
    np.float32,
    np.float64,
    np.int64,
    jnp.asarray,
    jnp.bfloat16,
    lambda x: jnp.asarray(float(x)),
    lambda x: np.array([x]),
    lambda x: jnp.array([[x]], jnp.float32),
]


@pytest.mark.parametrize("name", WITH_NUMBERS)
@pytest.mark.parametrize("x64", [False, True])
def test_numbers_in_any_spelling_compile_once(name, x64, caplog):
    op = OPERATORS[name]
    with jax.enable_x64(x64), jax.log_compiles():
        arrays = op.arrays(tokens=11)
        expected = op(*arrays)
        for spell in SPELLINGS:
            assert_same(op.f(*arrays, **{k: spell(x) for k, x in op.numbers.items()}), expected)
        for key, value in op.numbers.items():
            op.f(*arrays, **{**op.numbers, key: value + 0.5})
    compiled = [m for m in caplog.messages if m.startswith("Compiling") and "[11," in m]
    assert len([m for m in compiled if re.search("_step|_renorm|_results|_sinkhorn", m)]) == 1


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_traced_numbers(name):
    op = OPERATORS[name]
    arrays = op.arrays()
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(lambda numbers: op.f(*arrays, **numbers), n=1))
    for shift in (0.25, 0.5):
        numbers = {key: value + shift for key, value in op.numbers.items()}
        assert_same(traced(numbers), op.f(*arrays, **numbers))
        for key, value in numbers.items():
            one = jax.jit(lambda x, key=key, numbers=numbers: op.f(*arrays, **{**numbers, key: x}))
            assert_same(one(value), op.f(*arrays, **numbers))


@pytest.mark.parametrize("name", [name for name in OPERATORS if re.search("adam|renorm", name)])
def test_donated_memory_is_reused(name, dtype):
    op = OPERATORS[name]
    arrays = op.arrays(dtype=dtype)
    count = len(jax.tree.leaves(jax.eval_shape(op, *arrays)))
    before = [a.unsafe_buffer_pointer() for a in arrays[:count]]
    results = jax.jit(op.__call__, donate_argnums=range(count))(*arrays)
    assert [a.unsafe_buffer_pointer() for a in jax.tree.leaves(results)] == before


@pytest.mark.parametrize("name", ["linear", "mhc_post"])
def test_second_derivatives_and_forward_mode(name):
    op = OPERATORS[name]
    with jax.enable_x64():
        arrays, tangents = (tuple(op.arrays(seed, np.float64)) for seed in (0, 1))

        # The operators are quadratic, so these differences of the reference are exact.
        def along(t):
            moved = (f64(a) + t * f64(d) for a, d in zip(arrays, tangents, strict=True))
            return getattr(reference, name)(*moved)

        def total(t):
            return op(*(a + t * d for a, d in zip(arrays, tangents, strict=True))).sum()

        curvature = (along(1) - 2 * along(0) + along(-1)).sum()
        assert jax.hessian(total)(0.0) == pytest.approx(curvature, rel=1e-12)
        assert jax.grad(jax.grad(total))(0.0) == pytest.approx(curvature, rel=1e-12)
        y, pull = jax.vjp(op, *arrays)
        (forward,) = jax.vjp(pull, y)[1](tangents)
        np.testing.assert_allclose(forward, (along(1) - along(-1)) / 2, rtol=1e-12)


@pytest.mark.parametrize("name", ["mhc_sinkhorn", "mhc_pre", "mhc_head"])
def test_derivatives_to_second_order_in_arrays_and_numbers(name):
    op = OPERATORS[name]
    with jax.enable_x64():
        numbers = dict.fromkeys(op.numbers, jnp.float64(0.1))
        check_grads(lambda a, n: op.f(*a, **n), (op.arrays(dtype=np.float64), numbers), 2, ["rev"])


@pytest.mark.parametrize("name", ["mhc_sinkhorn", "mhc_pre", "mhc_head"])
def test_hessian_against_differences_of_the_reference(name):
    op = OPERATORS[name]
    exact = getattr(reference, name)
    exact = exact if name == "mhc_sinkhorn" else with_gamma(exact)
    with jax.enable_x64():
        arrays, tangents = (op.arrays(seed, np.float64) for seed in (0, 1))

        def along(f, t):
            results = f(*(a + t * d for a, d in zip(arrays, tangents, strict=True)), **op.numbers)
            return sum((y * y).sum() for y in jax.tree.leaves(results))

        curvature = (along(exact, 1e-4) - 2 * along(exact, 0) + along(exact, -1e-4)) / 1e-8
        assert jax.hessian(lambda t: along(op.f, t))(0.0) == pytest.approx(curvature, rel=1e-5)
