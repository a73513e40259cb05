"""Forward mode works on every operator, and costs reverse mode nothing.

`test_nesting.py` holds it to finite differences, under the other transformations.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import ShapeDtypeStruct as Spec
from jax import export

import npujax
from npujax import nnx as layers
from tests.helpers import assert_near, assert_same, f64, kernels_in, normal, quick_and_slow
from tests.ops.table import ASCEND, OPERATORS, RULES
from tests.ops.test_citizenship import temporary_bytes

WITH_BACKWARD_KERNELS = [name for name in RULES if OPERATORS[name].backward_kernels]


def tangents_of(f, primals, tangents):
    return jax.jit(lambda primals, tangents: jax.jvp(f, primals, tangents)[1])(primals, tangents)


def inner_product(first, second):
    return sum(np.vdot(f64(a), f64(b)) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("name", quick_and_slow(RULES, "linear"))
@pytest.mark.usefixtures("one_of_each_form")
def test_jvp_linearize_and_jacfwd_are_the_transpose_of_vjp(name):
    op = OPERATORS[name]
    arrays, tangents = op.arrays(0), op.arrays(1)

    def along(t):
        return op.floats(*(a + t * d for a, d in zip(arrays, tangents, strict=True)))

    _, pushed = jax.jvp(op.floats, arrays, tangents)
    assert_near(jax.linearize(op.floats, *arrays)[1](*tangents), list(map(f64, pushed)), 4)
    assert_near(jax.jacfwd(along)(0.0), list(map(f64, pushed)), 4)
    pulled = jax.vjp(op.floats, *arrays)[1](pushed)
    assert inner_product(pulled, tangents) == pytest.approx(inner_product(pushed, pushed), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, op in ASCEND.items() if not op.writes])
def test_ascends_spelling_has_tangents(name):
    op = ASCEND[name]
    arrays, tangents = op.arrays(0), op.arrays(1)
    pushed = tangents_of(op.floats, arrays, tangents)
    pulled = jax.jit(lambda arrays: jax.vjp(op.floats, *arrays)[1](pushed))(arrays)
    assert inner_product(pulled, tangents) == pytest.approx(inner_product(pushed, pushed), 1e-5)


@pytest.mark.parametrize(
    "name", quick_and_slow(["linear", "mhc_post", "rms_norm", "swiglu", "rotary_mul"], "linear")
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_16_bit_tangent_is_rounded_once(name):
    op = OPERATORS[name]
    arrays, tangents = (op.arrays(seed, jnp.bfloat16) for seed in (0, 1))

    def along(t):
        return op.expected(*(f64(a) + t * f64(d) for a, d in zip(arrays, tangents, strict=True)))

    got = tangents_of(op, arrays, tangents)
    assert got.dtype == jnp.bfloat16
    assert_near(got, (along(1e-5) - along(-1e-5)) / 2e-5, 4)


@pytest.mark.parametrize("name", quick_and_slow(WITH_BACKWARD_KERNELS, "mhc_post"))
@pytest.mark.usefixtures("widest_kernel")
def test_the_transpose_of_linearize_runs_the_backward_kernels(name):
    op = OPERATORS[name]

    def gradients(*arrays):
        results, push = jax.linearize(op.floats, *arrays)
        return jax.linear_transpose(push, *arrays)(results)

    assert set(op.backward_kernels) <= kernels_in(gradients, *op.arrays())


@pytest.mark.parametrize("name", ["linear", "mhc_post"])
def test_the_reverse_rule_is_a_custom_vjp(name):
    op = OPERATORS[name]
    assert "custom_vjp_call" in str(jax.make_jaxpr(op)(*op.arrays()))


TOKENS, WIDTH = 64, 128
IDS = np.arange(TOKENS, dtype=np.int32)[::-1]
TABLE = np.ones((1, WIDTH), np.float32)
# Each is a function of `x`, and how many arrays like `x` its backward pass reads.
KEEPING = {
    "add_rms_norm": (lambda x: npujax.add_rms_norm(x, -2 * x, TABLE[0]), 1),
    "rms_norm": (lambda x: npujax.rms_norm(x, TABLE[0]), 1),
    "rotary_mul": (lambda x: npujax.rotary_mul(x, TABLE, TABLE), 0),
    "moe_permute": (lambda x: npujax.moe_permute(x, IDS % 4, 4)[0], 0),
    "moe_unpermute": (lambda x: npujax.moe_unpermute(x, IDS), 0),
    "attention": (lambda x: npujax.attention(*[-x.reshape(TOKENS, 1, WIDTH)] * 3), 4),
}


@pytest.mark.parametrize("name", KEEPING)
@pytest.mark.parametrize("wrap", [jax.jit, jax.vmap])
def test_reverse_mode_keeps_only_what_its_backward_pass_reads(name, wrap):
    f, arrays_read = KEEPING[name]
    x = Spec((1, TOKENS, WIDTH) if wrap is jax.vmap else (TOKENS, WIDTH), jnp.float32)
    kept = jax.eval_shape(lambda x: jax.vjp(wrap(lambda x: f(-x)), x)[1], x)
    assert sum(array.size for array in jax.tree.leaves(kept)) < (arrays_read + 0.1) * x.size


@pytest.mark.slow
def test_the_memory_of_attentions_tangents_grows_with_the_tokens_and_not_their_square():
    def tangent(x):
        return jax.jvp(lambda x: npujax.attention(x, x, x), [x], [x])[1]

    small, large = (temporary_bytes(tangent, Spec((n, 2, 16), jnp.float32)) for n in (1024, 8192))
    assert large < 10 * small


@pytest.mark.usefixtures("formula_or_kernel")
def test_nan_in_padding_reaches_no_tangent():
    def attend(x):
        return npujax.attention(x, x, x, query_seq_lengths=[3], key_value_seq_lengths=[3])

    def loss(x):
        return npujax.cross_entropy(x[0, :, 0], np.array([0, 1, 2, -100, -100]))

    clean = normal(0, (1, 5, 1, 4))
    dirty = clean.copy()
    dirty[:, 3:] = np.nan
    for f in (attend, loss):
        assert_same(tangents_of(f, [dirty], [dirty]), tangents_of(f, [clean], [clean]))


def test_one_traced_program_is_differentiated_by_different_arguments_in_turn():
    """What attention saves depends on whether its bias is trained, and JAX remembers one choice."""
    query, bias = normal(0, (3, 2, 4)), normal(1, (3, 3))
    f = jax.jit(lambda query, bias: jnp.sin(npujax.attention(query, query, query, bias)).sum())
    expected = jax.grad(f, (0, 1))(query, bias)
    assert_same(jax.grad(f)(query, bias), expected[0])
    assert_same(jax.grad(jax.checkpoint(f), (0, 1))(query, bias), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", RULES)
def test_tangents_can_be_exported_with_a_symbolic_size(name):
    op, scope = OPERATORS[name], export.SymbolicScope()
    shapes = [export.symbolic_shape(axes, scope=scope) for axes in op.shapes.values()]
    specs = [Spec(shape, jnp.float32) for shape in shapes]
    f = jax.jit(partial(tangents_of, op.floats))
    exported = export.export(f, platforms=("cpu", "cuda"))(specs, specs)
    with npujax.kernels(False):
        expected = f(op.arrays(0), op.arrays(1))
    assert_same(exported.call(op.arrays(0), op.arrays(1)), expected)


def test_a_flax_model_has_the_same_tangents_with_our_layers(standard_promotion):
    def tangent(norm, attention_fn):
        rngs = nnx.Rngs(0)
        attention = nnx.MultiHeadAttention(2, 8, decode=False, attention_fn=attention_fn, rngs=rngs)
        graph, params = nnx.split(nnx.Sequential(norm(8, rngs=rngs), attention))
        primals = params, normal(0, (5, 8))
        return tangents_of(lambda params, x: nnx.merge(graph, params)(x), primals, primals)

    ours = tangent(layers.RMSNorm, layers.dot_product_attention)
    assert_near(ours, f64(tangent(nnx.RMSNorm, nnx.dot_product_attention)), 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [jax.disable_jit, jax.checking_leaks, partial(jax.enable_checks, True)]
)
def test_both_modes_under_jaxs_debugging_aids(mode):
    op = OPERATORS["add_rms_norm"]
    arrays = op.arrays(tokens=11)

    def both(*arrays):
        results, pull = jax.vjp(op.floats, *arrays)
        return jax.jvp(op.floats, arrays, arrays)[1], pull(results)

    with mode():
        got = both(*arrays)
    assert_near(got, jax.tree.map(f64, jax.jit(both)(*arrays)), 4)


def test_tangents_pass_through_a_while_loop():
    def thrice(weight):
        def step(carry):
            count, x = carry
            return count + 1, npujax.linear(x, weight)

        return jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, jnp.ones(1)))[1]

    assert tangents_of(thrice, [jnp.full((1, 1), 2.0)], [jnp.ones((1, 1))]) == 3 * 2**2
