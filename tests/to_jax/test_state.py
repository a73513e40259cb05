"""Buffers, writes, Python's state, and the way back into PyTorch."""

import copy
import functools
import random as pythons_random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from npujax.torch import load_from_jax, to_jax
from tests.helpers import run_python
from tests.to_jax.helpers import (
    Module,
    array,
    assert_close,
    assert_trains_alike,
    converted,
    of_function,
    random,
    weight,
)

X = random(3, 4)


def assigned_anew(self, x):
    self.total = self.total + x.sum(0)
    self.register_buffer("last", x[0] * 2)
    return (x * self.w).sum()


def written_through_views(self, x):
    self.total[1:3].add_(x[0, :2])
    self.total.data[0] = 7
    torch._foreach_mul_([self.total], 2.0)
    torch.add(self.total, x[1], out=self.total)
    return (self.total * self.w).sum()


def given_new_data(self, x):
    self.total.data = x[2] + 1
    return (self.total * self.w).sum()


@pytest.mark.parametrize("forward", [assigned_anew, written_through_views, given_new_data])
def test_new_values_come_back_in_buffers(forward):
    assert_trains_alike(Module(forward, w=weight(4), total=torch.ones(4)), X)


@pytest.mark.parametrize("make", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norms_running_statistics(make):
    norm = make(3, affine=True, track_running_stats=True)
    assert_trains_alike(norm, random(2, 3, 5), loss=lambda y: (y**3).sum())


def test_a_step_can_carry_its_buffers_through_scan():
    norm = nn.BatchNorm1d(4)
    apply, params, buffers = to_jax(norm)
    batches = random(5, 3, 4)
    buffers, _ = jax.lax.scan(lambda b, x: apply(params, b, x)[::-1], buffers, array(batches))
    list(map(norm, batches))
    assert_close(buffers, dict(norm.named_buffers()))


def test_a_written_parameter_needs_returns_params():
    table, ids = nn.Embedding(5, 4, max_norm=0.5), torch.tensor([1, 3, 1])
    with pytest.raises(ValueError, match=r"parameter weight.*returns_params=True"):
        converted(table, ids)
    apply, params, buffers = to_jax(table, returns_params=True)

    def loss(params):
        rows, params, _ = apply(params, buffers, array(ids))
        return (rows**2).sum(), params

    gradients, params = jax.jit(jax.grad(loss, has_aux=True))(params)
    table(ids).square().sum().backward()
    assert_close((params, gradients), (table.weight, table.weight.grad))


def replaces_data(self, x):
    self.w.data = x[0]


def replaces_the_parameter(self, x):
    self.w = nn.Parameter(x[0])


@pytest.mark.parametrize(
    "forward", [replaces_data, replaces_the_parameter, lambda self, x: self.w.data.copy_(x[0])[:0]]
)
def test_no_way_of_writing_a_parameter_is_dropped(forward):
    module = Module(forward, w=weight(4))
    with pytest.raises(ValueError, match="returns_params"):
        converted(module, X)
    apply, params, buffers = to_jax(module, returns_params=True)
    assert_close(apply(params, buffers, array(X))[1], X[0])


def test_a_written_input_or_plain_tensor_is_refused():
    with pytest.raises(ValueError, match=r"(?s)writes one of its inputs.*x\[0\].relu_\(\)"):
        converted(lambda x: x[0].relu_(), X)
    counts = torch.zeros(4)
    with pytest.raises(ValueError, match="register_buffer"):
        converted(lambda x: counts.add_(x[0]), X)
    assert not counts.any()


def test_tensors_that_share_memory_are_refused_where_that_matters():
    def forward(self, x):
        return self.first.add_(x[0, 0]) + self.second

    both = torch.zeros(2, 4)
    with pytest.raises(ValueError, match="writes first, which shares memory with second"):
        converted(Module(forward, first=both[0], second=both[:, 0:1]), X)
    assert_close(
        converted(Module(forward, first=both[:, 0], second=both[:, 1]), X), X[0, :1].repeat(2)
    )
    w = weight(4, 4)
    with pytest.raises(RuntimeError, match="a view that it made earlier"):
        converted(Module(lambda self, x: x @ self.views[0], w=w, views=[w.data.t()]), X)


def test_state_in_a_plain_attribute_is_refused_and_a_note_there_is_not():
    def remembers(self, x):
        self.last = x if self.last is None else x + self.last
        return self.last

    def notes(self, x):
        self.last = 2 * x
        return self.last

    module = Module(remembers, last=None)
    with pytest.raises(RuntimeError, match=r"(?s)keep it in a buffer.*x \+ self.last"):
        converted(module, X)
    assert module.last is None
    assert_close(converted(Module(notes, last=None), X), 2 * X)


MASKS = {}


@functools.cache
def cached_mask(size):
    return torch.ones(size, size).tril()


def with_caches(self, x):
    if self.mask is None:
        self.mask = torch.ones(4, 4).triu()
        self.calls.append(x.shape)
    if "mask" not in MASKS:
        MASKS["mask"] = x.new_tensor([1.0, 2, 3, 4])[1:].sum() * self.scale.cos()
    return (x @ self.mask @ cached_mask(4) * MASKS["mask"] * self.w).sum()


def test_after_a_cache_was_filled_in_tracing_an_eager_call_gives_numbers():
    module = Module(with_caches, w=weight(4), scale=random(4), mask=None, calls=[])
    expected = copy.deepcopy(module)(X)
    MASKS.clear(), cached_mask.cache_clear()
    assert_trains_alike(module, X)
    assert module.mask is None and module.calls == []
    assert type(MASKS["mask"]) is type(cached_mask(4)) is torch.Tensor
    torch.testing.assert_close(module(X), expected)


@pytest.mark.parametrize("fails", [False, True])
def test_tracing_leaves_the_module_and_pytorch_as_they_were(fails):
    def forward(self, x):
        self.eval()
        self.added = torch.manual_seed(5)
        y = F.dropout(self.norm(x))
        return y[y > 0] if fails else y.sum()

    module = Module(forward, norm=nn.BatchNorm1d(4))
    tensors, generator = [*module.parameters(), *module.buffers()], torch.get_rng_state()
    draw = pythons_random.random
    apply, params, buffers = to_jax(module)
    with pytest.raises(RuntimeError) if fails else torch.no_grad():
        gradients = jax.grad(lambda p: apply(p, buffers, array(X), key=jax.random.key(0))[0])(
            params
        )
        assert gradients["norm.bias"].any() and not torch.is_grad_enabled()
    assert module.training and not hasattr(module, "added") and pythons_random.random is draw
    assert list(map(id, tensors)) == list(map(id, [*module.parameters(), *module.buffers()]))
    assert torch.equal(generator, torch.get_rng_state()) and type(torch.ones(1)) is torch.Tensor


def test_it_is_traced_once_for_each_shape_and_again_when_the_module_changes():
    traces = []

    def forward(self, x, offset=0):
        traces.append(x.shape)
        return F.dropout(x, 1.0, self.training) + self.settings["scale"] * self.w + offset

    module = Module(forward, w=nn.Parameter(torch.ones(())), settings={"scale": 2}).eval()
    apply, params, buffers = to_jax(module)

    def first(length=2, **options):
        return apply(params, buffers, np.ones(length, np.float32), **options)[0][0]

    assert [first(), first(), first(3)] == [3, 3, 3] and len(traces) == 2
    load_from_jax(module, params, buffers)
    assert first() == 3 and len(traces) == 2
    assert [first(offset=1), first(offset=2)] == [4, 5]
    module.settings["scale"] = 5
    assert first() == 6
    module.train()
    assert first() == 5


def test_the_arrays_are_copies_and_the_module_may_give_up_its_own():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    expected = model(X)
    apply, params, buffers = to_jax(model)
    model[0].weight.data.zero_()
    assert_close(apply(params, buffers, array(X))[0], expected)
    model.to("meta")
    assert_close(apply(params, buffers, X)[0], expected)


def test_load_from_jax_writes_in_place_and_keeps_dtypes():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()
    tensors = [*model.parameters(), *model.buffers()]
    _, *state = to_jax(model)
    assert state[0]["0.weight"].dtype == jnp.bfloat16
    load_from_jax(model, *jax.tree.map(lambda x: np.full(x.shape, 3, np.int32), state))
    assert all((tensor == 3).all() for tensor in tensors)
    assert [t.dtype for t in model.buffers()] == [torch.bfloat16, torch.bfloat16, torch.int64]


def test_a_buffer_that_was_added_goes_back_in_and_is_loaded():
    module = Module(assigned_anew, w=weight(4), total=torch.ones(4))
    apply, params, buffers = to_jax(module)
    for _ in range(2):
        _, buffers = apply(params, buffers, array(X))
    load_from_jax(module, params, buffers)
    torch.testing.assert_close((module.last, module.total), (2 * X[0], 1 + 2 * X.sum(0)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda p, b: p.pop("bias"), ValueError, "params lacks 'bias'"),
        (lambda p, b: p.update(gain=p["bias"]), ValueError, "has 'gain', which the module lacks"),
        (lambda p, b: b.update(running_var=jnp.ones(5)), ValueError, r"running_var .* \(4,\)"),
        (lambda p, b: b.update(num_batches_tracked=jnp.ones(())), TypeError, "int64, got float32"),
        (lambda p, b: b.update(running_var="ones"), TypeError, "must be an array, got str"),
    ],
)
def test_a_refused_load_writes_nothing(change, error, message):
    norm = nn.BatchNorm1d(4)
    _, *state = to_jax(norm)
    params, buffers = jax.tree.map(lambda x: x + 1, state)
    change(params, buffers)
    with pytest.raises(error, match=message):
        load_from_jax(norm, params, buffers)
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(4).state_dict())


def test_each_key_and_each_draw_gives_other_numbers():
    apply, *state = to_jax(of_function(lambda x: torch.stack([F.dropout(x), F.dropout(x)])))
    x = jnp.ones(64)
    first, again, other = (apply(*state, x, key=jax.random.key(n))[0] for n in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()
    assert (apply(*state, x, key=jax.random.PRNGKey(0))[0] == first).all()
    with pytest.raises(ValueError, match=r"(?s)needs key=.*F.dropout"):
        apply(*state, x)


@pytest.mark.slow
def test_a_module_on_the_cpu_does_not_start_the_stand_in_and_a_long_trace_shows_progress():
    program = """
import sys, time, jax, numpy, torch, npujax.torch

class Slow(torch.nn.TransformerEncoderLayer):
    def forward(self, x):
        time.sleep(1.1)
        return super().forward(x)

generator, x = torch.Generator, numpy.ones((2, 3, 8), "f")
apply, params, buffers = npujax.torch.to_jax(Slow(8, 2, 8).eval())
jax.grad(lambda params: apply(params, buffers, x)[0].sum())(params)
torch.compile(torch.nn.Linear(8, 2), backend="npujax")(torch.from_numpy(x)).sum().backward()
print("torch_npu" in sys.modules, hasattr(torch, "npu"), torch.Generator is not generator)
print(torch._C._get_privateuse1_backend_name())
"""
    done = run_python("-c", program)
    assert done.stdout.split() == ["False", "False", "False", "privateuseone"], done.stderr
    assert "npujax is tracing" in done.stderr
