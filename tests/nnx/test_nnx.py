import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import npujax
from npujax import reference
from npujax.nnx import Embed, HyperConnection, HyperHead, Linear, expand_streams
from tests.helpers import assert_near, assert_rounded_once, assert_same, f64, normal

F32, BF16 = jnp.float32, jnp.bfloat16


def rngs():
    return nnx.Rngs(0)


def layout(module):
    leaves = nnx.to_flat_state(nnx.state(module, nnx.Param))
    return {".".join(path): (p.shape, p.dtype) for path, p in leaves}


def test_the_parameters_have_the_operators_names_and_layouts():
    linear = Linear(3, 3, param_dtype=BF16, rngs=rngs())
    assert layout(HyperConnection(linear, 3, num_streams=2, rngs=rngs())) == {
        "phi": ((8, 6), F32),
        "alpha": ((3,), F32),
        "bias": ((8,), F32),
        "sublayer.weight": ((3, 3), BF16),
        "sublayer.bias": ((3,), BF16),
    }
    head = {"phi": ((4, 12), F32), "alpha": ((1,), F32), "bias": ((4,), F32)}
    assert layout(HyperHead(3, rngs=rngs())) == head
    assert layout(Linear(3, 5, use_bias=False, rngs=rngs())) == {"weight": ((5, 3), F32)}
    assert layout(Embed(7, 2, rngs=rngs())) == {"weight": ((7, 2), F32)}


@pytest.mark.slow
@pytest.mark.parametrize("given", [F32, BF16, jnp.float16])
@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("param_dtype", [F32, BF16])
def test_dtypes_mean_what_they_do_in_flax(given, dtype, param_dtype):
    options = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs()}
    x, layer = normal(0, (2, 3), given), Linear(3, 5, **options)
    with jax.numpy_dtype_promotion("standard"):
        kind = nnx.Linear(3, 5, **options)(x).dtype
        embedded = nnx.Embed(4, 2, **options)(jnp.array([1])).dtype
    layer.bias[...] = jnp.asarray(normal(1, 5, param_dtype))
    arrays = [f64(a.astype(kind)) for a in (x, layer.weight[...], layer.bias[...])]
    assert layer(x).dtype == kind and Embed(4, 2, **options)([1]).dtype == embedded
    assert_rounded_once(layer(x), reference.linear(*arrays), reference.linear(*map(abs, arrays)))


def test_one_seed_gives_every_dtype_the_same_weights():
    wide, narrow = (Linear(3, 5, param_dtype=kind, rngs=rngs()).weight[...] for kind in (F32, BF16))
    np.testing.assert_array_equal(wide.astype(BF16), narrow)


def test_weights_start_with_a_variance_of_one_over_the_inputs():
    for layer in (Linear(400, 100, rngs=rngs()), Embed(100, 400, rngs=rngs())):
        assert layer.weight[...].std() == pytest.approx(1 / 20, rel=0.02)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, nnx.remat], ids=["eager", "jit", "remat"])
def test_embed_follows_pytorch(wrap):
    torch = pytest.importorskip("torch")
    ids, table = np.array([[1, 3, 1]]), normal(0, (5, 8))
    ours = Embed(5, 8, max_norm=2, norm_type=1, rngs=rngs())
    ours.weight[...] = jnp.asarray(table)
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(table), False, None, 2, 1)
    loss = theirs(torch.tensor(ids)).exp().sum()
    loss.backward()
    got, grads = nnx.value_and_grad(wrap(lambda layer: jnp.exp(layer(ids)).sum()))(ours)
    expected = (t.detach().numpy() for t in (loss, theirs.weight, theirs.weight.grad))
    assert_same((got, ours.weight[...], grads["weight"][...]), tuple(expected))


@pytest.mark.parametrize("padding_idx", [0, 3, -2])
def test_padding_idx_follows_pytorch(padding_idx):
    torch = pytest.importorskip("torch")
    ours = Embed(5, 2, padding_idx=padding_idx, rngs=rngs())
    theirs = torch.nn.Embedding(5, 2, padding_idx)
    assert ours.padding_idx == theirs.padding_idx
    np.testing.assert_array_equal(ours.weight[...] == 0, theirs.weight == 0)

    # A row that was loaded is read as it is, and a tied output layer still trains it.
    ids, table = np.array([[0, 3], [3, 1]]), normal(0, (5, 2))
    ours.weight[...], theirs.weight.data = jnp.asarray(table), torch.tensor(table)
    loss = (theirs(torch.tensor(ids)) @ theirs.weight.T).sin().sum()
    loss.backward()
    for spelled in (ids, ids - 5):
        tied = nnx.value_and_grad(lambda layer, ids: jnp.sin(layer.attend(layer(ids))).sum())
        got, grads = nnx.jit(tied)(ours, spelled)
        assert_near((got, grads["weight"][...]), (f64(loss.item()), f64(theirs.weight.grad)), 8)


@pytest.mark.parametrize("kind", [BF16, jnp.float16])
def test_a_frequent_rows_gradient_is_summed_in_float32(kind):
    layer, ids = Embed(3, 2, param_dtype=kind, rngs=rngs()), np.ones(4096, np.int32)
    grads = nnx.grad(lambda layer: layer(ids).sum(dtype=F32))(layer)
    np.testing.assert_array_equal(f64(grads["weight"][...]), [[0, 0], [4096, 4096], [0, 0]])
    assert np.isnan(f64(jax.jit(lambda ids: layer(ids))(np.int32([3])))).all()


def test_embed_reads_no_other_row_than_the_one_named():
    layer = Embed(300, 2, rngs=rngs())
    np.testing.assert_array_equal(
        layer(np.int8([-1, 127])), layer.weight[...][np.array([299, 127])]
    )
    with pytest.raises(IndexError, match="indices holds 300"):
        layer([300])
    for ids in (np.int32([300, -301]), np.uint32([2**32 - 1])):
        assert np.isnan(jax.jit(lambda ids: layer(ids))(ids)).all()


@pytest.mark.parametrize("n", [1, 2, 4, 8])
@pytest.mark.slow
def test_a_new_stack_is_close_to_a_plain_one_but_its_streams_part(n):
    source = rngs()
    plain = jnp.asarray(normal(0, (10, 32)))
    streams = expand_streams(plain, n)
    for _ in range(8):
        sublayer = nnx.Sequential(jnp.tanh, Linear(32, 32, rngs=source))
        layer = HyperConnection(sublayer, 32, num_streams=n, rngs=source)
        plain, streams = plain + sublayer(plain), layer(streams)
    collapsed = HyperHead(32, num_streams=n, rngs=source)(streams)
    assert np.linalg.norm(collapsed - plain) < 0.03 * np.linalg.norm(plain)
    assert n == 1 or streams.std(axis=1).mean() > 1e-3
    assert_same(layer.alpha[...], np.full(3, 0.01, F32))
    logits = reference.mhc_pre(streams, layer.phi[...], layer.alpha[...], layer.bias[...])[2]
    assert np.abs(reference.mhc_sinkhorn(logits) - np.eye(n)).max() < 0.02


def test_a_connection_is_the_formula_and_passes_arguments_on():
    layer = HyperConnection(lambda h, a, *, x: a * h + x, 5, num_iters=2, rngs=rngs())
    layer.alpha[...], layer.bias[...] = jnp.ones(3), jnp.asarray(normal(1, 24))
    x = normal(0, (3, 4, 5))
    h_in, h_post, logits = reference.mhc_pre(x, layer.phi[...], np.ones(3), layer.bias[...])
    exact = reference.mhc_post(x, reference.mhc_sinkhorn(logits, num_iters=2), 2 * h_in + 3, h_post)
    assert_rounded_once(layer(x, 2, x=3), exact, np.abs(exact).max())


def test_streams_keep_their_dtype_around_a_wider_sublayer():
    layer = HyperConnection(Linear(5, 5, rngs=rngs()), 5, rngs=rngs())
    assert layer(normal(0, (3, 4, 5), BF16)).dtype == BF16


class Stack(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def layers(rngs):
            return HyperConnection(Linear(8, 8, rngs=rngs), 8, rngs=rngs)

        self.embed = Embed(6, 8, max_norm=0.9, rngs=rngs)
        self.layers, self.head = layers(rngs), HyperHead(8, rngs=rngs)

    def __call__(self, ids, scan=True):
        x = expand_streams(self.embed(ids), 4)
        if scan:
            apply = nnx.remat(lambda x, layer: layer(x))
            return self.head(nnx.scan(apply, out_axes=nnx.Carry)(x, self.layers))
        graph, state = nnx.split(self.layers)
        for i in range(3):
            x = nnx.merge(graph, jax.tree.map(lambda a, i=i: a[i], state))(x)
        return self.head(x)


def squared_error(model, scan=True):
    return jnp.mean((model(jnp.arange(6), scan) - normal(0, (6, 8))) ** 2)


@pytest.mark.slow
def test_scan_and_remat_give_what_a_loop_gives():
    gradient = nnx.jit(nnx.value_and_grad(squared_error), static_argnums=1)
    got, expected = (jax.tree.leaves(gradient(Stack(rngs()), scan)) for scan in (True, False))
    assert_same(np.concatenate(got, axis=None), np.concatenate(expected, axis=None))


@pytest.mark.slow
def test_training_with_nnx_optimizer():
    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(squared_error)(model)
        optimizer.update(model, grads)
        return loss

    model = Stack(rngs())
    optimizer = nnx.Optimizer(model, npujax.optim.bert_adam(0.01), wrt=nnx.Param)
    first, *_, last = (step(model, optimizer) for _ in range(150))
    assert last < first / 20
    # The table is at most one step from its limit, so each step's rescaling was kept.
    assert np.linalg.norm(model.embed.weight[...], axis=1).max() < 0.95


ONES = np.ones((4, 3), np.float32)
REFUSALS = {
    "in_features must be a whole number from 1 to": lambda: Linear(0, 1, rngs=rngs()),
    "param_dtype must be float32": lambda: Embed(1, 1, param_dtype=int, rngs=rngs()),
    "x must be a JAX or NumPy array, got list": lambda: Linear(1, 1, rngs=rngs())([1.0]),
    "weight must have shape (1, 3)": lambda: Linear(2, 1, rngs=rngs())(ONES),
    "padding_idx must be a whole number from -3 to 2, got 3": (
        lambda: Embed(3, 1, padding_idx=3, rngs=rngs())
    ),
    "indices must have an integer dtype": lambda: Embed(1, 1, rngs=rngs())(ONES),
    "sublayer must be callable, got int": lambda: HyperConnection(3, 3, rngs=rngs()),
    "num_iters must be a whole": lambda: HyperConnection(abs, 3, num_iters=0, rngs=rngs()),
    "x must have shape (4, 5) ([..., num_streams,": lambda: HyperHead(5, rngs=rngs())(ONES),
    "the sublayer's result must have shape (3,)": (
        lambda: HyperConnection(jnp.sum, 3, rngs=rngs())(ONES)
    ),
    "num_streams must be a whole number": lambda: expand_streams(ONES, -1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        REFUSALS[message]()


def test_initializers_give_flaxs_values():
    # This one's scale follows from the first axis, so it shows a shape that is the wrong way round.
    initializers = {"kernel_init": nnx.initializers.he_uniform()}
    initializers["bias_init"] = nnx.initializers.normal(1.0)
    ours, theirs = (kind(3, 5, **initializers, rngs=rngs()) for kind in (Linear, nnx.Linear))
    np.testing.assert_array_equal(ours.weight[...], theirs.kernel[...].T)
    np.testing.assert_array_equal(ours.bias[...], theirs.bias[...])


@pytest.mark.parametrize("dtype", [None, BF16])
def test_attend_is_flaxs(dtype, standard_promotion):
    options = {"embedding_init": nnx.initializers.he_uniform(), "dtype": dtype}
    ours, theirs = (kind(5, 3, **options, rngs=rngs()) for kind in (Embed, nnx.Embed))
    query = normal(0, (2, 4, 3))
    assert_same(ours.attend(query), theirs.attend(query))
    with pytest.raises(ValueError, match=r"query must have shape \(3,\)"):
        ours.attend(jnp.ones(5))


def test_an_initializer_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"kernel_init's result must have shape \(3, 5\)"):
        Linear(3, 5, kernel_init=lambda key, shape, dtype: jnp.ones((5, 3)), rngs=rngs())


def test_an_embedding_in_scans_carry_keeps_its_rescaled_rows():
    layer = Embed(3, 4, max_norm=1, embedding_init=nnx.initializers.ones, rngs=rngs())
    nnx.scan(lambda layer, ids: (layer, layer(ids)))(layer, jnp.arange(2))
    np.testing.assert_allclose(layer.weight[:, 0], [0.5, 0.5, 1], rtol=1e-6)
