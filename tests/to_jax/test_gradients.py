"""The gradients are PyTorch's own, under each of JAX's transformations."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from npujax.torch import to_jax
from tests.helpers import temporaries
from tests.to_jax.helpers import (
    Module,
    array,
    assert_close,
    assert_trains_alike,
    gradients_of,
    of_function,
    random,
    weight,
)

X = random(3, 4)


class AddsALoss(torch.autograd.Function):
    """As Megatron adds a router's loss: it changes no value, and gives that loss a gradient."""

    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_tensor(0.5)


def with_a_hook(self, x):
    h = x @ self.w
    h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return h.square().sum()


def under_no_grad(self, x):
    with torch.no_grad():
        scale = self.w.abs().sum()
    return (x @ self.w * scale).sum()


def through_views(self, x):
    h = x @ self.w
    column = h[:, 1]
    h.t()[1:3].mul_(2)
    h.diagonal().sub_(self.w[0, :3])
    h.view(-1)[::5] += 1
    h[:, :2].clamp_(min=0)
    return (h * column[:, None]).sum() + h.clone().unsqueeze_(0).square().sum()


def with_its_own_derivative(self, x):
    x = x.clone().requires_grad_()
    energy = F.linear(F.linear(x, self.w).tanh(), self.w).sum()
    (force,) = torch.autograd.grad(energy, x, create_graph=True)
    return force.square().sum()


def under_a_mask(self, x):
    h = x @ self.w
    h[x[:, 0] > 0] = self.w[0]
    h[x > 1] = 0
    h[torch.arange(3) + (x[:, 0] * 0).long() > 0] = self.w[:2] * 3
    return h.square().sum()


def at_a_traced_place(self, x):
    place, h = x[0].argmax() % 2, x @ self.w
    h[place] *= 2
    return h[place : place + 2, place].square().sum() * h.sum().item()


FORWARDS = {
    "detach": lambda self, x: (x @ self.w * (x @ self.w).detach()).sum(),
    "data": lambda self, x: (self.w * self.w.data).sum(),
    "deepcopy": lambda self, x: (self.w * copy.deepcopy(self.w)).sum(),
    "no_grad": under_no_grad,
    "a hook": with_a_hook,
    "a function": lambda self, x: AddsALoss.apply(x @ self.w, self.w.square().sum()).sum(),
    "writes to views": through_views,
    "autograd.grad": with_its_own_derivative,
    "torch.func": lambda self, x: torch.func.vmap(lambda row: F.linear(row, self.w))(x).sin().sum(),
    "writes under a mask": under_a_mask,
    "a traced index": at_a_traced_place,
    "complex numbers": lambda self, x: (torch.fft.rfft(x @ self.w) * 1j).conj().imag.square().sum(),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_are_pytorchs(name):
    assert_trains_alike(Module(FORWARDS[name], w=weight(4, 4)), X)


def test_hooks_on_a_parameter_and_on_a_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].weight.register_hook(lambda grad: grad.triu())
    model[1].register_full_backward_hook(lambda module, grads, _: (-grads[0],))
    model[0].register_forward_hook(lambda module, inputs, output: output.tanh())
    apply, params, buffers = to_jax(model)
    gradients = jax.grad(lambda p: apply(p, buffers, array(X))[0].sum())(params)
    assert all(p.grad is None for p in model.parameters())
    model(X).sum().backward()
    assert_close(gradients, gradients_of(model))


def test_a_frozen_parameter_has_no_gradient_and_a_tied_one_has_both():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    gradients = assert_trains_alike(model, X, loss=lambda y: (y * y).sum())
    assert set(gradients) == {"0.weight", "0.bias", "2.bias"} and not gradients["0.bias"].any()


def test_a_parameter_that_is_held_elsewhere_too():
    w, teacher = weight(4, 4), nn.Linear(4, 4)
    module = Module(lambda self, x: (teacher(x) @ w @ self.listed[0]).sum(), w=w, listed=[w])
    apply, params, buffers = to_jax(module)
    gradients = jax.grad(lambda p: apply(p, buffers, array(X))[0])(params)
    assert teacher.weight.grad is None and module.listed[0] is w
    module(X).backward()
    assert_close(gradients, gradients_of(module))


def test_a_sparse_gradient_is_given_as_a_dense_one():
    apply, params, buffers = to_jax(nn.Embedding(3, 1, sparse=True))
    gradient = jax.grad(lambda p: apply(p, buffers, np.array([2, 0, 2]))[0].sum())(params)
    assert gradient["weight"].ravel().tolist() == [1, 0, 2]


def test_an_output_that_is_not_used_sends_no_gradient():
    module = Module(lambda self, x: (self.w.sum(), (self.w * 0).sqrt()), w=weight(2))
    assert_trains_alike(module, X, loss=lambda outputs: outputs[0])


def batch_of_three():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.RMSNorm(4), nn.Linear(4, 7))
    module = Module(lambda self, ids: F.cross_entropy(self.model(ids * 3 % 7), ids), model=model)
    return module, torch.tensor([[1, 2], [3, 3], [6, 0]])


def per_example(f):
    return jax.vmap(jax.grad(f), (None, 0))


def summed_by_scan(f):
    def total(params, batch):
        return jax.lax.scan(lambda total, ids: (total + f(params, ids), None), 0.0, batch)[0]

    return jax.grad(total)


SUMS = {
    "vmap(grad)": lambda f: lambda *a: jax.tree.map(lambda g: g.sum(0), per_example(f)(*a)),
    "vmap(jit(grad))": lambda f: (
        lambda *a: jax.tree.map(lambda g: g.sum(0), jax.vmap(jax.jit(jax.grad(f)), (None, 0))(*a))
    ),
    "grad(vmap(jit))": lambda f: jax.grad(lambda *a: jax.vmap(jax.jit(f), (None, 0))(*a).sum()),
    "grad(scan)": summed_by_scan,
    "jit(grad(scan(checkpoint)))": lambda f: jax.jit(summed_by_scan(jax.checkpoint(f))),
}


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SUMS)
def test_under_nested_transformations(name, x64):
    module, batch = batch_of_three()
    with jax.enable_x64(x64):
        apply, params, buffers = to_jax(module)
        gradients = SUMS[name](lambda p, ids: apply(p, buffers, ids)[0])(params, array(batch))
    sum(map(module, batch)).backward()
    assert_close(gradients, gradients_of(module))


def test_the_gradient_of_an_input_and_a_jacobian():
    model = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    apply, params, buffers = to_jax(model)
    jacobian = jax.jacrev(lambda x: apply(params, buffers, x)[0])(array(X))
    assert_close(jacobian, torch.autograd.functional.jacobian(model, X))


def test_a_pullback_keeps_the_mode_of_its_forward_pass():
    model = nn.Dropout()
    apply, *state = to_jax(model)
    y, pull = jax.vjp(lambda x: apply(*state, x, key=jax.random.key(0))[0], jnp.ones(64))
    model.eval()
    np.testing.assert_array_equal(pull(jnp.ones(64))[0], y)
    assert not model.training and 0 in y


def test_buffers_pass_from_one_call_to_the_next_with_the_gradient_that_they_have():
    def forward(self, x):
        self.state = self.state * self.w + self.norm(x).exp().mean(0)
        return self.state.sum()

    module = Module(forward, w=weight(4), state=torch.ones(4), norm=nn.BatchNorm1d(4))
    apply, params, buffers = to_jax(module)

    def twice(params):
        _, after_one = apply(params, buffers, array(X))
        return apply(params, after_one, array(X))[0]

    gradients = jax.grad(twice)(params)
    module(X), module(X).backward()
    assert_close(gradients, gradients_of(module))


def test_a_second_derivative_and_forward_mode_are_refused():
    apply, *state = to_jax(of_function(lambda x: x * x.detach()))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.grad(jax.grad(lambda x: apply(*state, x)[0]))(jnp.ones(()))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: apply(*state, x)[0], [jnp.ones(())], [jnp.ones(())])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_dropout_in_a_checkpoint_has_the_same_mask_in_the_backward_pass(use_reentrant):
    def dropped(x):
        rows = x.view(1, 1, -1, 1)
        attended = F.scaled_dot_product_attention(0 * rows, 0 * rows, rows, dropout_p=0.5)
        return F.dropout(x) + attended.flatten()

    def forward(x):
        return checkpoint(dropped, F.dropout(x), use_reentrant=use_reentrant) + F.dropout(x)

    apply, *state = to_jax(of_function(forward))
    x, key = jnp.linspace(1, 2, 64), jax.random.key(0)
    total, gradient = jax.value_and_grad(lambda x: apply(*state, x, key=key)[0].sum())(x)
    np.testing.assert_allclose(gradient @ x, total, 1e-5)  # It is linear, for fixed masks.
    np.testing.assert_allclose(apply(*state, x, key=key)[0].sum(), total, 1e-5)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_model_takes_less_memory(use_reentrant):
    def block():
        return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=use_reentrant) if self.saves else layer(x))
        return x.square().mean()

    layers = nn.ModuleList(block() for _ in range(12))
    module, x = Module(forward, first=nn.Linear(32, 32), layers=layers), random(2048, 32)
    apply, params, buffers = to_jax(module)
    sizes = {}
    for module.saves in (False, True):
        gradient = jax.grad(lambda params, x: apply(params, buffers, x)[0])
        sizes[module.saves] = temporaries(gradient, params, array(x))
    assert sizes[True] < sizes[False] / 3
    assert_trains_alike(module, x)
