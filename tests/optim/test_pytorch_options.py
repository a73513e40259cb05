"""`amsgrad` and `decoupled_weight_decay`, against PyTorch in float64."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from npujax import optim
from tests.helpers import assert_rounded_once, f64, normal
from tests.optim.test_optim import run, tree

STEPS = 100
# The gradients shrink and grow, so that the maximum of the second moment differs from it.
# They also lie on both sides of `test_optax_options.py`'s clipping threshold and `eps_root`.
GRADS = [tree(t, scale=(1, 0.01)[t // 10 % 2]) for t in range(1, STEPS + 1)]


@pytest.mark.parametrize(("amsgrad", "decoupled"), [(True, True), (True, False), (False, False)])
def test_follows_pytorch(amsgrad, decoupled, advance):
    options = {"amsgrad": amsgrad, "decoupled_weight_decay": decoupled}
    mask = {"w": True, "b": False}
    ours = optim.adamw(0.05, b2=0.9, weight_decay=0.1, mask=mask, **options)
    params, state = run(ours, tree(0), GRADS, advance)

    exact = {name: torch.tensor(f64(start)) for name, start in tree(0).items()}
    groups = [{"params": exact[name], "weight_decay": 0.1 * mask[name]} for name in exact]
    theirs = torch.optim.Adam(groups, 0.05, (0.9, 0.9), **options)
    for grads in GRADS:
        for name, param in exact.items():
            param.grad = torch.tensor(f64(grads[name]))
        theirs.step()
    for name, param in exact.items():
        assert_rounded_once(params[name], param.numpy(), np.sqrt(STEPS) * (1 + f64(param.abs())))
        if amsgrad:
            largest = theirs.state[param]["max_exp_avg_sq"].numpy()
            assert_rounded_once(state.nu_max[name], largest, np.sqrt(STEPS) * largest)


@pytest.mark.usefixtures("implementation")
@pytest.mark.parametrize("compensated", [False, True])
def test_amsgrad_in_bfloat16(compensated):
    optimizer = optim.adamw(
        0.1, b2=0.5, amsgrad=True, moment_dtype=jnp.bfloat16, compensated=compensated
    )
    params, grads = jnp.ones(133, jnp.bfloat16), normal(0, 133, jnp.bfloat16)
    params, first = optimizer.step(grads, optimizer.init(params), params)
    _, second = optimizer.step(np.zeros_like(grads), first, params)
    assert type(second) is (optim.CompensatedAmsgradState if compensated else optim.AmsgradState)
    assert {leaf.dtype for leaf in jax.tree.leaves(second[1:])} == {params.dtype}
    assert_rounded_once(second.nu_max, 0.5 * f64(grads) ** 2, f64(grads) ** 2)
    assert_rounded_once(second.nu, 0.25 * f64(grads) ** 2, f64(grads) ** 2)
    assert b"_states" not in pickle.dumps(second)


def test_a_state_without_the_maximum_is_refused():
    params = jnp.ones(2)
    with pytest.raises(TypeError, match=r"AmsgradState .* amsgrad=True, got ScaleByAdamState"):
        optim.adamw(0.1, amsgrad=True).step(params, optim.adamw(0.1).init(params), params)
