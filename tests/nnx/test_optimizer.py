"""`npujax.nnx.Optimizer`, beside Flax's and PyTorch's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import npujax
from npujax.nnx import Embed, Linear, Optimizer
from tests.helpers import assert_near, assert_same, f64, kernels_in, normal, temporaries, torch

IDS = np.array([0, 1, 1, 3])


def new_model():
    width, rngs = 4, nnx.Rngs(0)
    embed = Embed(5, width, max_norm=1, rngs=rngs)
    return nnx.Sequential(embed, nnx.BatchNorm(width, rngs=rngs), Linear(width, width, rngs=rngs))


def train_step(model, optimizer):
    trained = nnx.DiffState(0, optimizer.wrt)
    grads = nnx.grad(lambda model: jnp.sin(model(IDS) + 1).sum(), argnums=trained)(model)
    return optimizer.update(model, grads)


TRANSFORMS = {
    "adamw": partial(npujax.optim.adamw, 0.1, eps=0.1),
    "every field": partial(npujax.optim.adamw, 0.1, eps=0.1, amsgrad=True, compensated=True),
    "a chain": lambda: optax.chain(optax.clip(0.1), npujax.optim.adam(0.1, eps=0.1)),
}


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.PathContains("weight")], ids=["all", "some"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_has_flaxs_results_and_state(name, wrt, standard_promotion):
    def trained(kind):
        model = new_model()
        optimizer, step = kind(model, TRANSFORMS[name](), wrt=wrt), nnx.jit(train_step)
        updates = [step(model, optimizer) for _ in range(2)]
        return nnx.state(model), nnx.state(optimizer), updates

    ours, theirs = trained(Optimizer), trained(nnx.Optimizer)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for got, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.usefixtures("widest_kernel")
def test_it_runs_the_fused_step_in_the_donated_memory(standard_promotion):
    model = Linear(256, 256, rngs=nnx.Rngs(0))
    arguments = model, Optimizer(model, npujax.optim.adamw(0.1), wrt=nnx.Param), nnx.state(model)

    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    assert kernels_in(step, *arguments) == {"adam_step"}
    assert temporaries(step, *arguments, donate_argnums=(0, 1)) < 0.01


def by_nnx_jit(f):
    """It needs no assignment, since it changes the objects that it is given."""
    jitted = nnx.jit(f)

    def step(model, optimizer):
        jitted(model, optimizer)
        return model, optimizer

    return step


@pytest.mark.parametrize("jit", [partial(jax.jit, donate_argnums=(0, 1)), by_nnx_jit])
def test_an_embedding_with_max_norm_trains_as_in_pytorch(jit):
    table, target = normal(0, (5, 4)), normal(1, (4, 4), scale=30)
    model = Embed(5, 4, max_norm=1, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
    optimizer = Optimizer(model, npujax.optim.adamw(0.1), wrt=nnx.Param)

    @jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(IDS) - target) ** 2))(model))
        return model, optimizer

    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(f64(table)), False, max_norm=1)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), 0.1)
    for _ in range(300):
        model, optimizer = step(model, optimizer)
        their_optimizer.zero_grad()
        (theirs(torch.tensor(IDS)) - torch.tensor(target)).square().mean().backward()
        their_optimizer.step()
    assert optimizer.step[...] == 300
    assert_near(model.weight[...], theirs.weight.detach().numpy(), 30)


def test_it_takes_extra_arguments_and_refuses_what_is_no_transform():
    model = Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = Optimizer(model, npujax.optim.adam(0.5), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)), value=1.0)
    assert_same(model.bias[...], jnp.array([-0.5 / (1 + 1e-8 / 0.001**0.5)]))
    with pytest.raises(TypeError, match="tx must be an optax transform, got function"):
        Optimizer(model, npujax.optim.adam, wrt=nnx.Param)


def test_plain_dicts_name_a_models_groups():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(body=Linear(1, 1, rngs=rngs), head=Linear(1, 1, rngs=rngs))
    lr_scale = {"body": {"weight": 0, "bias": 0.25}, "head": 1}
    tx = npujax.optim.adamw(1, eps=0, lr_scale=lr_scale, mask={"body": True, "head": False})
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    moved = Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    # In the order of the names, so each layer's bias comes first.
    assert_near(np.concatenate(jax.tree.leaves(moved), axis=None), np.array([-0.25, 0, -1, -1]), 4)
