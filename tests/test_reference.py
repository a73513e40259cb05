"""The reference against PyTorch and optax. Everything else is tested against the reference."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from npujax import reference
from tests.helpers import normal

torch = pytest.importorskip("torch")

START = normal(0, 50, np.float64)
# From gradients far below epsilon to ones far above, so that its placement shows.
GRADS = normal(1, (20, 50), np.float64) * np.logspace(-9, 1, 50)


def trajectory(step):
    state = START, np.zeros(50), np.zeros(50)
    for t, grad in enumerate(GRADS, 1):
        state = step(t, *state, grad)
    return state


def optax_trajectory(optimizer):
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        var, state = START, optimizer.init(START)
        for grad in GRADS:
            updates, state = optimizer.update(grad, state, var)
            var = optax.apply_updates(var, updates)
        return np.asarray(var)


def torch_trajectory(make, grad_of=torch.tensor):
    var = torch.tensor(START)
    optimizer = make([var])
    for grad in GRADS:
        var.grad = grad_of(grad)
        optimizer.step()
    return var, optimizer.state[var]["exp_avg"], optimizer.state[var]["exp_avg_sq"]


def adam_w(**options):
    return lambda t, *arrays: reference.apply_adam_w(
        *arrays, lr=0.01, beta1_power=0.9 ** (t - 1), beta2_power=0.999 ** (t - 1), **options
    )


@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_is_pytorchs(maximize):
    expected = torch_trajectory(lambda p: torch.optim.AdamW(p, 0.01, maximize=maximize))
    assert_allclose(trajectory(adam_w(maximize=maximize)), np.array(expected), rtol=1e-10)


def test_adam_w_is_optaxs():
    expected = optax_trajectory(optax.adamw(0.01, weight_decay=0.01))
    assert_allclose(trajectory(adam_w())[0], expected, rtol=1e-10)


def test_adam_is_pytorchs_sparse_adam():
    """Alone in PyTorch, SparseAdam places epsilon as TensorFlow does."""
    expected = torch_trajectory(
        lambda p: torch.optim.SparseAdam(p, 0.01), lambda grad: torch.tensor(grad).to_sparse()
    )
    got = trajectory(
        lambda t, *a: reference.apply_adam(*a, lr=0.01, beta1_power=0.9**t, beta2_power=0.999**t)
    )
    assert_allclose(got, np.array(expected), rtol=1e-10)


def test_first_nesterov_step_is_1_9_lr():
    var, _, _ = reference.apply_adam(
        0, 0, 0, 3, lr=1, beta1_power=0.9, beta2_power=0.999, epsilon=0, use_nesterov=True
    )
    assert var == pytest.approx(-1.9)


@pytest.mark.parametrize(("mode", "size"), [(0, 0.01), (1, 0.03)])
def test_bert_adam_is_optaxs_uncorrected_rms_of_momentum(mode, size):
    momentum = optax.ema(0.9, debias=False)
    rms = optax.scale_by_rms(0.999, 1e-6, eps_in_sqrt=False)
    clip = optax.clip_by_global_norm(1.0) if mode == 0 else optax.identity()

    def update(grad, state, var):
        grad, _ = clip.update(grad, ())
        m, first = momentum.update(grad, state[0])
        scaled, second = rms.update(grad, state[1])
        return -size * m * scaled / grad - 0.01 * 0.1 * var, (first, second)

    peer = optax.GradientTransformation(lambda p: (momentum.init(p), rms.init(p)), update)
    options = {"lr": 0.01, "weight_decay": 0.1, "step_size": 0.03, "adam_mode": mode}
    got = trajectory(
        lambda t, *a: reference.bert_apply_adam(
            *a, max_grad_norm=5, global_grad_norm=np.linalg.norm(a[-1]), **options
        )
    )
    assert_allclose(got[0], optax_trajectory(peer), rtol=1e-10)


@pytest.mark.parametrize("p", [2, 1, 0, 0.5, 3, -1, np.inf, -np.inf])
def test_renorm_is_pytorchs(p):
    table, ids = normal(0, (12, 5), np.float64), [[0, 3, 3], [-1, 7, 5]]
    limit = np.median(np.linalg.norm(table[ids].reshape(-1, 5), p, axis=1)) * 0.99
    expected = torch.embedding_renorm_(torch.tensor(table), torch.tensor(ids), limit, p)
    assert not np.array_equal(expected, table)
    assert_allclose(reference.embedding_renorm(table, ids, limit, p), expected, rtol=1e-12)


def test_linear_is_pytorchs():
    arrays = [normal(i, s, np.float64) for i, s in enumerate([(2, 3, 5), (4, 5), (4,)])]
    expected = torch.nn.functional.linear(*map(torch.tensor, arrays))
    assert_allclose(reference.linear(*arrays), expected, rtol=1e-12)


def test_mhc_post_is_the_transposed_product_in_pytorch():
    arrays = [
        normal(i, s, np.float64) for i, s in enumerate([(2, 3, 5), (2, 3, 3), (2, 5), (2, 3)])
    ]
    x, h_res, h_out, h_post = map(torch.tensor, arrays)
    expected = torch.baddbmm(h_post[:, :, None] @ h_out[:, None, :], h_res.mT, x)
    assert_allclose(reference.mhc_post(*arrays), expected, rtol=1e-12)
