"""Which of a module's calls reach npujax's operators, and that nothing else is taken for one."""

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import npujax
from npujax.torch import to_jax
from tests.to_jax.helpers import Module, array, assert_trains_alike, random, weight

X = random(2, 4, 6, 8)
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
sdpa = F.scaled_dot_product_attention


def normalized(x, axis=-1, power=2):
    return x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-6)


def rotated(x, w, half=4):
    turned = torch.cat((-x[..., half:], x[..., :half]), dim=-1)
    return x * w.cos()[None, None, None] + turned * w.sin()[None, None, None]


def repeated(x):
    return x[:, :, None, :, :].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)


def hooked_before(x, w):
    activated = F.silu(x)
    activated.register_hook(lambda grad: 2 * grad)
    return activated * x


def hooked_after(x, w):
    activated = F.silu(x)
    y = activated * x
    activated.register_hook(lambda grad: 2 * grad)
    return y


def written_between(x, w):
    unit = normalized(x.detach().clone())
    unit.data[0] = 1
    return w * unit


def without_gradient(x, w):
    with torch.no_grad():
        activated = F.silu(x)
    return activated * x


def by_experts(rows, weights):
    return F.grouped_mm(rows / 4, weights, offs=torch.tensor([10, 10, 48], dtype=torch.int32))


def labels(x):
    return (torch.arange(x[:, 0].numel()) % 4).view_as(x[:, 0])


# A function of an array like `X` and a weight for its last axis, and the operator that it reaches.
CASES = {
    "linear": (lambda x, w: F.linear(x, w.outer(w), w), "linear"),
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), "rms_norm"),
    "rms_norm with no weight": (lambda x, w: nn.RMSNorm((6, 8), 0.1, False)(x), "rms_norm"),
    "loss": (lambda x, w: F.cross_entropy(x, labels(x), w[:4].detach().abs()), "cross_entropy"),
    "widened loss": (
        lambda x, w: F.cross_entropy(x.bfloat16().float().view(2, 4, -1), labels(x).flatten(1)),
        "cross_entropy",
    ),
    "smoothed loss": (
        lambda x, w: F.cross_entropy(x, labels(x), None, None, 2, None, "none", 0.1),
        "cross_entropy",
    ),
    "attention": (
        lambda x, w: sdpa(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        "attention",
    ),
    "attention with a bias": (lambda x, w: sdpa(x[0], x[1], x[1], w[:6], scale=0.2), "attention"),
    "attention with a causal mask": (lambda x, w: sdpa(x, x, x, CAUSAL), "attention"),
    "attention with another mask": (lambda x, w: sdpa(x, x, x, CAUSAL.T), "attention"),
    "attention with repeated heads": (
        lambda x, w: sdpa(x, *map(repeated, x.chunk(2, 1))),
        "attention",
    ),
    "attention with five axes": (
        lambda x, w: sdpa(x[:, None], x[None], x[None], CAUSAL.T),
        "attention",
    ),
    "experts": (lambda x, w: by_experts(x.flatten(0, 2), x.view(3, 8, 16)), "grouped_matmul"),
    "transposed experts": (
        lambda x, w: by_experts(x.flatten(0, 2), x.view(3, 16, 8).mT),
        "grouped_matmul",
    ),
    "MultiheadAttention": (
        lambda x, w: HEADS(x[0], x[1], x[1], need_weights=False)[0],
        "attention",
    ),
    "a norm that is spelt out": (lambda x, w: w * normalized(x.float()).to(x.dtype), "rms_norm"),
    "a gate that is spelt out": (lambda x, w: F.silu(x) * x.cos(), "activation"),
    "a rotation that is spelt out": (rotated, "rotary_mul"),
    "a norm of another axis": (lambda x, w: w * normalized(x, axis=-2), None),
    "a norm of another power": (lambda x, w: w * normalized(x, power=4), None),
    "a gate that broadcasts": (lambda x, w: F.silu(x) * w, None),
    "a rotation by other halves": (lambda x, w: rotated(x, w, half=2), None),
    "a gate with a hook": (hooked_before, None),
    "a gate with a later hook": (hooked_after, None),
    "a norm with a write": (written_between, None),
    "half a gate under no_grad": (without_gradient, None),
    "half a gate in a checkpoint": (
        lambda x, w: checkpoint(torch.mul, F.silu(x), x, use_reentrant=False),
        None,
    ),
}
HEADS = nn.MultiheadAttention(8, 2).requires_grad_(False)


@pytest.mark.parametrize("name", CASES)
def test_it_reaches_the_operator_and_has_pytorchs_gradients(name):
    f, operator = CASES[name]
    module = Module(lambda self, x: f(x * self.w, self.w).sin().sum(), w=weight(8))
    assert_trains_alike(module, X, tolerance=5e-5)
    apply, params, buffers = to_jax(module)
    decisions = npujax.explain(jax.grad(lambda p, x: apply(p, buffers, x)[0]), params, array(X))
    reached = {decision.operator.partition(",")[0] for decision in decisions}
    assert operator in reached if operator else not reached
