"""Parameter groups: `lr_scale`, and `bert_adam` inside a wrapper that hides some parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from npujax import optim
from tests.helpers import assert_near, assert_rounded_once, assert_same, f64
from tests.optim.test_optim import GRADS, run, tree

SCALES = {"w": 0.25, "b": 3}


@pytest.mark.parametrize("decoupled", [True, False])
def test_lr_scale_is_pytorchs_groups(decoupled, advance):
    options = {"weight_decay": 0.5, "decoupled_weight_decay": decoupled}
    ours = optim.adamw(0.05, max_grad_norm=1, lr_scale=SCALES, **options)
    params, _ = run(ours, tree(0), GRADS, advance)

    exact = {name: torch.tensor(f64(start)) for name, start in tree(0).items()}
    groups = [{"params": exact[name], "lr": 0.05 * SCALES[name]} for name in exact]
    theirs = torch.optim.Adam(groups, **options)
    for grads in GRADS:
        for name, param in exact.items():
            param.grad = torch.tensor(f64(grads[name]))
        torch.nn.utils.clip_grad_norm_(exact.values(), 1)
        theirs.step()
    for name, param in exact.items():
        assert_rounded_once(params[name], param.numpy(), len(GRADS) * (1 + f64(param.abs())))


def test_each_group_steps_as_with_its_own_rate(make, advance):
    schedule = optax.linear_schedule(0.1, 0.01, 5)
    params, _ = run(make(schedule, lr_scale=SCALES), tree(0), GRADS, advance)
    for name, scale in SCALES.items():
        alone = make(lambda count, scale=scale: scale * schedule(count))
        assert_near(params[name], f64(run(alone, tree(0), GRADS, advance)[0][name]), len(GRADS))


def test_groups_share_one_norm(advance):
    grads = {"w": jnp.array([100.0]), "b": jnp.array([1.0])}
    _, state = run(optim.bert_adam(0.1, lr_scale=SCALES), grads, [grads], advance)
    assert_near(state.mu["b"], np.array([0.1 / np.hypot(100, 1)]))


@pytest.mark.parametrize(
    "lr_scale",
    [
        {"w": np.float32(0.25), "b": jnp.array([3])},
        lambda params: jax.tree.map(lambda p: 0.25 if p.ndim == 2 else 3, params),
    ],
    ids=["arrays", "function"],
)
def test_lr_scale_in_other_spellings_and_without_parameters(lr_scale):
    state = optim.adam(0.1).init(tree(0))
    expected = optim.adam(0.1, lr_scale=SCALES).update(GRADS[0], state, tree(0))
    assert_same(optim.adam(0.1, lr_scale=lr_scale).update(GRADS[0], state), expected)


def test_a_prefix_may_be_traced_and_zero_freezes(make):
    params = {"body": tree(0), "head": tree(1)}

    @jax.jit
    def step(lr_scale):
        optimizer = make(0.1, lr_scale=lr_scale)
        return optimizer.step(params, optimizer.init(params), params)[0]

    stepped = step({"body": 0, "head": 1})
    np.testing.assert_equal(*jax.device_get((stepped["body"], params["body"])))
    assert_same(stepped["head"], step(None)["head"])


@pytest.mark.parametrize(
    ("lr_scale", "error", "message"),
    [
        ({"w": 1}, ValueError, "lr_scale must be a tree of numbers that fits params"),
        ({"w": 1, "b": None}, ValueError, "lr_scale must be a tree of numbers that fits params"),
        ({"w": 1, "b": -1}, ValueError, "lr_scale must hold finite numbers of at least 0, got -1"),
        ({"w": 1, "b": "head"}, TypeError, "lr_scale must be a real number, got str"),
        (lambda params: params, ValueError, "lr_scale must be one number"),
    ],
)
def test_a_wrong_lr_scale_is_refused(lr_scale, error, message):
    with pytest.raises(error, match=message):
        run(optim.adamw(0.1, lr_scale=lr_scale), tree(0), GRADS)


WRAPPERS = {
    "multi_transform": lambda inner: optax.multi_transform(
        {"ours": inner, "other": optax.sgd(0.1)}, {"w": "ours", "b": "other"}
    ),
    "masked": lambda inner: optax.masked(inner, {"w": True, "b": False}),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_bert_adam_does_not_clip_a_part_of_the_tree_unless_it_is_told_to(name):
    by_default = WRAPPERS[name](optim.bert_adam(0.1))
    told = WRAPPERS[name](optim.bert_adam(0.1, max_grad_norm=1.0))
    both_ways_out = "with lr_scale and no wrapper, or pass max_grad_norm"
    with pytest.raises(ValueError, match=both_ways_out):
        by_default.init(tree(0))
    with pytest.raises(ValueError, match=both_ways_out):  # As with a state that was restored.
        by_default.update(GRADS[0], told.init(tree(0)), tree(0))
    alone, _ = run(optim.bert_adam(0.1), tree(0)["w"], [grads["w"] for grads in GRADS])
    assert_same(run(told, tree(0), GRADS)[0]["w"], alone)


def test_a_wrapper_that_hides_nothing_is_allowed():
    wrapped = optax.masked(optim.bert_adam(0.1), True)
    assert_same(run(wrapped, tree(0), GRADS)[0], run(optim.bert_adam(0.1), tree(0), GRADS)[0])
