"""`torch.compile(module, backend="npujax")`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from npujax.torch._to_jax import passes
from tests.to_jax.helpers import Module, random, weight
from tests.to_jax.models import inputs_for, model_of
from tests.to_jax.test_gradients import AddsALoss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
X = random(3, 4)


@pytest.fixture(autouse=True)
def runs_in_jax(monkeypatch):
    torch.compiler.reset()
    calls, forward = [], passes.Passes.forward
    monkeypatch.setattr(passes.Passes, "forward", lambda *a: calls.append(1) or forward(*a))
    yield
    assert calls


def compiled(f, **options):
    return torch.compile(f, backend="npujax", **options)


def assert_steps_alike(module, batches, loss=lambda y: y.square().mean(), **options):
    eager, runs = copy.deepcopy(module), []
    for model, forward in (module, compiled(module, **options)), (eager, eager):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for batch in batches:
            losses.append(loss(forward(**batch) if isinstance(batch, dict) else forward(batch)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append((losses, model.state_dict()))
    assert_close(*runs, rtol=1e-4, atol=1e-5)


def test_it_trains_with_pytorchs_optimizer_at_changing_shapes():
    model = nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Linear(6, 2)
    )
    assert_steps_alike(model, [random(rows, 4) for rows in (3, 3, 4, 5)], fullgraph=True)


def test_a_llama():
    assert_steps_alike(model_of("llama"), [inputs_for("llama")] * 2, lambda output: output.loss)


def with_a_branch(self, x):
    h = (x @ self.w).t()
    first = h[0]
    if h.sum() > 0:
        h.mul_(2)
    return h[h > 0].sum() + first.sum()


def with_a_function(self, x):
    return AddsALoss.apply(x @ self.w, self.w.square().sum()) * self.w.detach()[0]


def with_a_float_that_changes(self, x):
    self.scale += 0.5
    return F.leaky_relu(x @ self.w, self.scale) * self.scale


@pytest.mark.parametrize("forward", [with_a_branch, with_a_function, with_a_float_that_changes])
def test_graph_breaks_functions_and_numbers(forward):
    assert_steps_alike(Module(forward, w=weight(4, 4), scale=0.0), [X, -X, X])


def test_views_and_writes_reach_the_callers_tensors():
    def f(x, y):
        x[0].add_(1)
        doubled = y * 2
        return x.t(), doubled, doubled[1:], y.clone(), doubled.clone(), y + 0

    results = []
    for g in (f, compiled(f)):
        x, y = X.clone(), X.clone()
        outputs = g(x, y)
        for output in outputs:
            output.mul_(3)
        shared = X.clone()
        results.append((x, y, outputs, g(shared, shared[:])))
    assert_close(*results)


def test_it_draws_from_pytorchs_generator_and_a_checkpoint_draws_the_same():
    f = compiled(lambda x: checkpoint(F.dropout, x, use_reentrant=False) * x, fullgraph=True)
    x = torch.ones(64, requires_grad=True)
    torch.manual_seed(0)
    first, second = f(x), f(x)
    torch.manual_seed(0)
    assert torch.equal(first, f(x)) and not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * first)


def test_a_write_to_what_the_gradients_read_is_refused():
    f, w = compiled(lambda x, y, w: F.linear(x, w) + y), weight(4, 4)
    x, y = X.clone(), X.clone()
    total = f(x, y, w).sum()
    y.add_(1)
    total.backward(retain_graph=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        total.backward()


def test_under_autocast_no_grad_and_an_outer_checkpoint():
    model = nn.Linear(4, 4)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_close(compiled(model)(X), model(X))
    outer = checkpoint(compiled(nn.Sequential(model, nn.Tanh())), X, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), model.weight) for y in (outer, model(X).tanh())))


def test_gradients_that_are_equal_do_not_share_memory():
    f, weights = compiled(lambda a, b: a + b), (weight(4), weight(4))
    cotangent = torch.ones(4)
    for _ in range(2):
        f(*weights).backward(cotangent)
    assert_close([w.grad for w in weights], [2 * cotangent] * 2)
    assert cotangent.eq(1).all()


def test_a_graph_that_only_writes():
    x = X.clone()
    compiled(lambda x: (x.mul_(2), None)[1], fullgraph=True)(x)
    assert_close(x, 2 * X)
