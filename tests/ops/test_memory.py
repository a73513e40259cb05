"""The memory limits, from the compiled programs, with nothing run or timed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

import npujax
from benchmarks.cases import gather_and_scatter
from npujax._dispatch import switch
from tests.helpers import NATIVE_DTYPES, both_ways, temporaries, with_gradients

POWERS = {"beta1_power": 0.5, "beta2_power": 0.5}


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.parametrize(
    "step",
    [
        partial(npujax.apply_adam, use_nesterov=True, **POWERS),
        partial(npujax.apply_adam_w, **POWERS),
        partial(npujax.bert_apply_adam, max_grad_norm=1, global_grad_norm=2),
    ],
)
@pytest.mark.usefixtures("default_choice")
def test_adam(step, kind):
    arrays = [Spec((2**25,), kind)] * 4
    assert temporaries(partial(step, lr=0.1), *arrays, donate_argnums=(0, 1, 2)) < 0.05


@pytest.mark.parametrize("name", ["adam", "adamw", "bert_adam"])
def test_transforms(name, advance):
    optimizer, params = getattr(npujax.optim, name)(0.1), [Spec((3072, 768), jnp.float32)] * 3
    state = jax.eval_shape(optimizer.init, params)

    def step(params, state, grads):
        return advance(optimizer, grads, state, params)

    share = temporaries(step, params, state, params, donate_argnums=(0, 1))
    # Clipping's formula reserves room for one leaf, which it touches only if the squares overflow.
    reserves_a_leaf = name == "bert_adam" and not switch.current().instruction_set
    assert share < (1 / 12 if reserves_a_leaf else 0) + 0.001


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.usefixtures("default_choice")
def test_renorm_does_not_copy_the_table(kind):
    def embed(table, ids):
        table = npujax.embedding_renorm(table, ids, 1.0)
        return table, table[ids]

    table, ids = Spec((250_000, 768), kind), Spec((16384,), jnp.int32)
    assert temporaries(npujax.embedding_renorm, table, ids, 1.0, donate_argnums=0) < 0.05
    assert temporaries(embed, table, ids, donate_argnums=0) < 0.2


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
def test_renorms_formula_is_no_larger_than_a_gather_and_scatter(kind):
    arguments = Spec((250_000, 768), kind), Spec((16384,), jnp.int32), 1.0
    with npujax.kernels(False):
        ours = temporaries(npujax.embedding_renorm, *arguments, donate_argnums=0)
    assert ours < temporaries(gather_and_scatter, *arguments, donate_argnums=0) + 0.001


def streams(tokens, n, width, kind):
    shapes = [(tokens, n, width), (tokens, n, n), (tokens, width), (tokens, n)]
    return [Spec(shape, (kind, jnp.float32)[i % 2]) for i, shape in enumerate(shapes)]


def post_both_ways(grad, *arrays):
    return both_ways(npujax.mhc_post)(*arrays, grad=grad)


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.parametrize("size", [(2048, 4, 2560), (20_480, 4, 2560), (26_879, 6, 130)])
@pytest.mark.usefixtures("default_choice")
def test_mhc_post(size, kind):
    arrays = streams(*size, kind)
    assert temporaries(npujax.mhc_post, *arrays) < 0.05
    assert temporaries(post_both_ways, arrays[0], *arrays) < 0.05


@pytest.mark.usefixtures("one_of_each_form")
def test_the_program_does_not_grow_with_tokens_or_many_streams():
    def lines(tokens, n):
        arrays = streams(tokens, n, 512, jnp.bfloat16)
        return jax.jit(post_both_ways).lower(arrays[0], *arrays).as_text().count("\n")

    assert lines(100_003, 4) == lines(1009, 4)
    assert lines(64, 200) <= lines(64, 16)


@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.usefixtures("default_choice")
def test_mhc_pre_keeps_no_wide_copy_of_the_streams(kind):
    x = Spec((4096, 4, 2560), kind)
    arrays = [x, *(Spec(shape, jnp.float32) for shape in [(24, 4 * 2560), (3,), (24,)])]
    assert temporaries(npujax.mhc_pre, *arrays) < 0.05

    def with_backward(*arrays):
        y, pull = jax.vjp(npujax.mhc_pre, *arrays)
        return y, pull(y)

    assert temporaries(with_backward, *arrays) < 0.05
    saved = jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(npujax.mhc_pre, *a)[1], *arrays))
    assert sum(a.size * a.dtype.itemsize for a in saved) < 1.05 * x.size * x.dtype.itemsize


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (npujax.rms_norm, [(4096, 4096), (4096,)]),
        (npujax.add_rms_norm, [(4096, 4096), (4096, 4096), (4096,)]),
        (npujax.swiglu, [(4096, 8192)]),
        (lambda x: npujax.rotary_mul(x, *jnp.ones((2, 4096, 1, 64))), [(4096, 128, 64)]),
        (lambda x: npujax.cross_entropy(x, np.arange(2048)), [(2048, 32000)]),
        (partial(npujax.attention, is_causal=True), [(2048, 8, 128)] * 3),
        (partial(npujax.grouped_matmul, group_sizes=[512] * 16), [(8192, 1024), (16, 1024, 768)]),
        (lambda x: npujax.moe_permute(x, np.zeros((4096, 2), int), 8)[0], [(4096, 1024)]),
    ],
)
@pytest.mark.usefixtures("default_choice")
def test_the_transformers_operators_in_both_passes(f, shapes):
    arrays = [Spec(shape, jnp.bfloat16) for shape in shapes]
    assert temporaries(partial(with_gradients, f), jax.eval_shape(f, *arrays), *arrays) < 0.05


@pytest.mark.usefixtures("default_choice")
def test_sinkhorn_keeps_no_iterations():
    def gradient(x, grad):
        return jax.vjp(npujax.mhc_sinkhorn, x)[1](grad)

    x = Spec((8192, 4, 4), jnp.float32)
    assert temporaries(gradient, x, x) < 0.05


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_mask_or_bias_of_one_column_is_not_given_every_key(name):
    def share(tokens):
        def attend(column, *arrays):
            f = partial(npujax.attention, **{name: column})
            return with_gradients(f, arrays[0], *arrays)

        column = Spec((1, 1, tokens, 1), bool if name == "mask" else jnp.float32)
        return temporaries(attend, column, *[Spec((1, tokens, 2, 64), jnp.float32)] * 3)

    assert share(32_000) < 1.1 * share(4000) + 0.01


def mebibytes(f, *arrays):
    return jax.jit(f).lower(*arrays).compile().memory_analysis().temp_size_in_bytes / 2**20


def paged(queries, sequences, pages):
    """Each page of keys or values takes 32 KiB, and the table has room for 40,960 tokens."""
    cache, lengths = Spec((pages, 16, 8, 128), jnp.bfloat16), Spec((sequences,), jnp.int32)
    table = Spec((sequences, 2560), jnp.int32)
    return Spec((queries, 32, 128), jnp.bfloat16), cache, cache, table, lengths, lengths


@pytest.mark.parametrize("queries", [64, 513])
def test_paged_attention_follows_neither_the_tables_width_nor_the_caches_size(
    queries, one_of_each_form
):
    most = 100 if one_of_each_form in ("formula", "accelerator") else 1
    assert mebibytes(npujax.paged_attention, *paged(queries, 64, 16384)) < most


def test_paged_attentions_gradient_takes_about_the_caches_size():
    gradient = jax.grad(lambda *a: npujax.paged_attention(*a).astype(jnp.float32).sum(), (0, 1, 2))
    assert mebibytes(gradient, *paged(64, 8, 5120)) < 1.25 * 320


@pytest.mark.parametrize("kind", [jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize("block", [(1, None, 1), (1, 128, 1)])
@pytest.mark.usefixtures("formula_or_kernel")
def test_quantized_experts_are_widened_one_at_a_time(block, kind):
    def product(x, experts, scales, sizes):
        options = {"dtype": x.dtype, "group_sizes": sizes, "rhs_block": block}
        return npujax.quantized_matmul(x, experts, None, scales, **options)

    experts, sizes = Spec((128, 1024, 1536), kind), Spec((128,), jnp.int32)
    scales = Spec((128, 1024 // (block[1] or 1024), 1536), jnp.float32)
    assert mebibytes(product, Spec((8, 1024), jnp.bfloat16), experts, scales, sizes) < 16


@pytest.mark.slow
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_sparse_operators_take_linear_memory():
    def both_operators(query, key, weights):
        indices, scores = npujax.index_top_k(query, key, weights, 64)
        return scores.sum() + npujax.sparse_attention(query, key, key, indices).sum()

    def taken(f, tokens):
        shapes = (tokens, 4, 64), (tokens, 1, 64), (tokens, 4)
        return mebibytes(f, *(Spec(shape, jnp.float32) for shape in shapes))

    for f in (both_operators, jax.grad(both_operators, (0, 1, 2))):
        assert taken(f, 20480) < 10 * taken(f, 2048)
