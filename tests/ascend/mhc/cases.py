import jax
import numpy as np

from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64

POST = {"x": "t,2,5", "h_res": "t,2,2", "h_out": "t,5", "h_post": "t,2"}
GATES = {"x": "t,2,5", "phi": "8,10", "alpha": "3", "gamma": "2,5"}
PRE = GATES | {"bias": "8"}
SAVED = {"inv_rms": "t", "h_mix": "t,8", "h_pre": "t,2", "h_post": "t,2"}
GRADS = {"grad_h_in": "t,5", "grad_h_post": "t,2", "grad_h_res": "t,2,2", "grad_x_post": "t,2,5"}
EPS = {"norm_eps": 1, "hc_eps": 0.125}
UNSATURATED = {"phi": 1 / 8}


def exact_post_gradients(grad, x, h_res, h_out, h_post):
    return (
        grad if h_res is None else h_res @ grad,
        x @ grad.mT,
        (h_post[..., None] * grad).sum(-2),
        (h_out[..., None, :] * grad).sum(-1),
    )


def post_backward(grad_y, x, h_res, h_out, h_post):
    return exact_post_gradients(*jax.tree.map(f64, (grad_y, x, h_res, h_out, h_post)))


def in_hf32(values):
    fraction, exponent = np.frexp(f64(values))
    return np.copysign(np.ldexp(np.floor(abs(fraction) * 2**11 + 0.5), exponent - 11), fraction)


def pre(x, phi, alpha, bias, gamma, norm_eps, hc_eps, out_flag, inner_precise):
    if inner_precise:  # Each token gets the `gamma` that gives its rounded product.
        scaled = x if gamma is None else np.float32(x) * np.float32(gamma)
        gammas = in_hf32(scaled) / np.where(x == 0, 1, f64(x))
        options = norm_eps, hc_eps, out_flag, 0
        pairs = zip(x, gammas, strict=True)
        tokens = [pre(token, in_hf32(phi), alpha, bias, own, *options) for token, own in pairs]
        return jax.tree.map(lambda *results: np.stack(results), *tokens)
    results = reference.mhc_pre(x, phi, alpha, bias, gamma=gamma, norm_eps=norm_eps, hc_eps=hc_eps)
    if not out_flag:
        return *results, None, None, None
    x, n = f64(x), x.shape[-2]
    inv_rms = 1 / np.sqrt((x * x).mean((-2, -1)) + norm_eps)
    scaled = x if gamma is None else x * f64(gamma)
    h_mix = scaled.reshape(*x.shape[:-2], phi.shape[1]) @ f64(phi).T
    z = f64(alpha)[0] * h_mix[..., :n] * inv_rms[..., None] + f64(bias)[:n]
    return *results, inv_rms, h_mix, 1 / (1 + np.exp(-z)) + hc_eps


def exact_pre_gradients(
    x, phi, alpha, gamma, inv_rms, h_mix, h_pre, h_post, dh_in, dh_post, dh_res, hc_eps
):
    """`(dx, dphi, dalpha, dbias, dgamma)` for `[t, n, D]` streams, by the chain rule."""
    tokens, n, width = x.shape
    sigmoid = h_pre - hc_eps
    dz_pre = np.einsum("tid,td->ti", x, dh_in) * sigmoid * (1 - sigmoid)
    dz = np.hstack([dz_pre, dh_post * h_post * (1 - h_post / 2), dh_res.reshape(tokens, n * n)])
    dnormed = dz * np.repeat(alpha, [n, n, n * n])
    dh_mix, rows = dnormed * inv_rms[:, None], phi.reshape(-1, n, width)
    through_norm = -(dnormed * h_mix).sum(1) * inv_rms**3 / (n * width)
    dx = np.tensordot(dh_mix, rows * gamma, 1) + h_pre[..., None] * dh_in[:, None]
    dx += through_norm[:, None, None] * x
    dweight = np.tensordot(dh_mix.T, x, 1)
    dalpha = np.add.reduceat((dz * h_mix * inv_rms[:, None]).sum(0), [0, n, 2 * n])
    return dx, (dweight * gamma).reshape(phi.shape), dalpha, dz.sum(0), (dweight * rows).sum(0)


def pre_backward(gamma, hc_eps, grad_x_post, grad_h_in, grad_h_post, grad_h_res, **arrays):
    dx, *rest, dgamma = exact_pre_gradients(
        **jax.tree.map(f64, arrays),
        gamma=1 if gamma is None else f64(gamma),
        dh_in=f64(grad_h_in),
        dh_post=f64(grad_h_post),
        dh_res=f64(grad_h_res),
        hc_eps=hc_eps,
    )
    dx += 0 if grad_x_post is None else f64(grad_x_post)
    return dx, *rest, np.zeros_like(dgamma) if gamma is None else dgamma


LOGITS, SINKHORN_EPS, FEW = {"x": "t,3,3"}, {"eps": 0.125}, {"num_iters": 3}


def npu_mhc_sinkhorn(out_flag, **arguments):
    """The two buffers are left out, as None. `test_sinkhorn.py` checks them."""
    return reference.mhc_sinkhorn(**arguments), None, None


ASCEND = [
    Case(compat.npu_mhc_post, reference.mhc_post, POST),
    Case(compat.npu_mhc_post_backward, post_backward, POST | {"grad_y": "t,2,5"}),
    Case(compat.npu_mhc_pre, pre, PRE, EPS, {"out_flag": 1}, UNSATURATED),
    Case(
        compat.npu_mhc_pre_backward,
        pre_backward,
        GATES | SAVED | GRADS,
        {"hc_eps": 0.125},
        positive=("inv_rms",),
    ),
    Case(compat.npu_mhc_sinkhorn, npu_mhc_sinkhorn, LOGITS, SINKHORN_EPS, FEW | {"out_flag": 1}),
]
