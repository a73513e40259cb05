"""The operators under `torch_npu`'s names and argument orders, with `out=`.

`out` is `(var, m, v)`. A `jax.Ref` or NumPy array in it is written in place and returned. A
`jax.Array` is left as it is, and its result is returned. A refused call writes nothing. Any other
array argument may be a `jax.Ref` too, and is only read.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax import _checks, _out
from npujax._checks import Indices, Number
from npujax._ops import _adam_step
from npujax._ops import adam as _adam
from npujax._ops import linear as _linear
from npujax._ops import mhc_post as _mhc_post
from npujax._ops import mhc_pre as _mhc_pre
from npujax._ops import renorm as _renorm
from npujax._ops import sinkhorn as _sinkhorn
from npujax._out import Tensor

__all__ = [
    "embedding_renorm_",
    "npu_apply_adam",
    "npu_apply_adam_w",
    "npu_bert_apply_adam",
    "npu_linear",
    "npu_linear_backward",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre",
    "npu_mhc_pre_backward",
    "npu_mhc_sinkhorn",
]


def npu_apply_adam(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    use_locking: bool | None,
    use_nesterov: bool | None,
    *,
    out: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`npujax.apply_adam` on `out`. `use_locking` has no effect.

    >>> var, m, v, grad = np.ones(1), np.zeros(1), np.zeros(1), np.ones(1)
    >>> _ = npu_apply_adam(0.9, 0.999, 0.1, 0.9, 0.999, 1e-8, grad, False, False, out=(var, m, v))
    >>> print(var.round(4))
    [0.9]
    """
    targets = _targets(out)
    _flag("use_locking", use_locking)
    step = partial(
        _adam.apply_adam,
        lr=lr,
        beta1_power=beta1_power,
        beta2_power=beta2_power,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        use_nesterov=_flag("use_nesterov", use_nesterov),
    )
    return _out.update(targets, step, grad)


def npu_apply_adam_w(
    beta1_power: Number,
    beta2_power: Number,
    lr: Number,
    weight_decay: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    max_grad_norm: Tensor | None,
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`npujax.apply_adam_w` on `out`.

    `max_grad_norm` is no norm, but AMSGrad's running maximum of `v`. `amsgrad` requires it, and
    uses `maximum(max_grad_norm, v')` in place of `v'`. It is never written.
    """
    targets = _targets(out)
    uses_maximum = _flag("amsgrad", amsgrad)
    if uses_maximum and max_grad_norm is None:
        raise ValueError("amsgrad needs max_grad_norm, the running maximum of v, got None")
    maximize = _flag("maximize", maximize)
    rule = _adam.adam_w_rule(
        lr, beta1_power, beta2_power, beta1, beta2, epsilon, weight_decay, maximize
    )

    def step(var: Any, m: Any, v: Any, grad: Any, v_max: Any = None) -> _adam_step.State:
        _checks.alike(var=var, m=m, v=v, grad=grad)
        if uses_maximum:
            _checks.alike(var=var, max_grad_norm=v_max)
        return _adam_step.step(var, m, v, grad, rule, v_max=v_max)

    return _out.update(targets, step, grad, *[max_grad_norm] * uses_maximum)


def npu_bert_apply_adam(
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    grad: Tensor,
    max_grad_norm: Number,
    global_grad_norm: Number,
    weight_decay: Number,
    step_size: Number | None = None,
    adam_mode: int | None = 0,
    *,
    out: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """`npujax.bert_apply_adam` on `out`. Any nonzero `adam_mode` is mode 1."""
    targets = _targets(out)
    step = partial(
        _adam.bert_apply_adam,
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        epsilon=epsilon,
        weight_decay=weight_decay,
        max_grad_norm=max_grad_norm,
        global_grad_norm=global_grad_norm,
        step_size=step_size,
        adam_mode=int(adam_mode is not None and _checks.static_number("adam_mode", adam_mode) != 0),
    )
    return _out.update(targets, step, grad)


def embedding_renorm_(
    input: Tensor, indices: Indices, max_norm: Number, norm_type: float
) -> Tensor:
    """`npujax.embedding_renorm`, treating `input` as the Adam operators treat `out`."""
    _out.check_writable(input=input)
    table, ids = _out.read(input, indices)
    _renorm.check_table("input", table)
    ids = _checks.indices(ids, table.shape[0])
    if not isinstance(input, np.ndarray) or _checks.is_traced(ids):
        result = _renorm.embedding_renorm(table, ids, max_norm, norm_type)
        return _out.write({"input": input}, [result])[0]
    # Only the named rows go to JAX and only the changed ones come back. That saves two copies of
    # the table, and with x64 off it leaves the other rows of a float64 table unrounded.
    # They are repeated up to a power of two, so that few batches need a compilation of their own.
    named = np.unique(np.asarray(ids))
    named = np.resize(named, named.size and 1 << (named.size - 1).bit_length())
    before = input[named].astype(_checks.dtype_of(input), copy=False)
    result = _renorm.embedding_renorm(before, np.arange(named.size), max_norm, norm_type)
    after = _out.to_host("input", result)
    bits = f"uint{8 * after.itemsize}"
    changed = (after.view(bits) != before.view(bits)).any(axis=1)
    input[named[changed]] = after[changed]
    return input


def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> jax.Array:
    """`npujax.linear`."""
    arrays = _out.read(input, weight, bias)
    _linear.check_inputs("input", *arrays)
    return _linear.linear(*arrays)


def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[jax.Array, jax.Array]:
    """`(grad_input, grad_weight)`, given the gradient of `npu_linear`'s result."""
    grad, x, weight = _out.read(grad, input, weight)
    _linear.check_inputs("input", x, weight, None)
    _checks.floats(grad=grad)
    _checks.shape("grad", grad, (*x.shape[:-1], weight.shape[0]), "", input=x, weight=weight)
    _checks.same_dtype("grad", grad, "input", x)
    return _linear.linear_backward(grad, x, weight)


def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> jax.Array:
    """`npujax.mhc_post`."""
    return _mhc_post.mhc_post(*_out.read(x, h_res, h_out, h_post))


def npu_mhc_post_backward(
    grad_y: Tensor, x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """`(dx, dh_res, dh_out, dh_post)`, given the gradient of `npu_mhc_post`'s result.

    With `h_res=None`, `dh_res` is the gradient at the identity, in float32.
    """
    grad_y, x, *rest = _out.read(grad_y, x, h_res, h_out, h_post)
    _mhc_post.check_inputs(x, *rest)
    _checks.alike(x=x, grad_y=grad_y)
    _checks.same_dtype("grad_y", grad_y, "x", x)
    return _mhc_post.mhc_post_backward(grad_y, x, *rest)


def npu_mhc_sinkhorn(
    x: Tensor, *, eps: Number = 1e-6, num_iters: int = 20, out_flag: int = 0
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """`(y, norm_out, sum_out)`, where `y` is `npujax.mhc_sinkhorn`'s result.

    The other two are `None` unless `out_flag` is 1. Then they are flat, and hold each step's
    matrices and divisors with the last axis padded to 8: Ascend's sizes, but not its layout.
    """
    (x,) = _out.read(x)
    y = _sinkhorn.mhc_sinkhorn(x, eps=eps, num_iters=num_iters)
    if not _flag("out_flag", out_flag):
        return y, None, None
    if x.shape[-1] > 8:
        raise ValueError(f"x must have n of at most 8 with out_flag=1, got shape {x.shape}")
    norm_out, sum_out = (
        jnp.pad(steps, [(0, 0)] * (steps.ndim - 1) + [(0, 8 - x.shape[-1])]).ravel()
        for steps in _sinkhorn.mhc_sinkhorn_steps(x, eps, num_iters)
    )
    return y, norm_out, sum_out


def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
    out_flag: int = 0,
    inner_precise: int = 0,
) -> tuple[Any, ...]:
    """`(h_in, h_post, h_res, inv_rms, h_mix, h_pre)`: `npujax.mhc_pre` and what its backward needs.

    The last three are `None` unless `out_flag` is 1. With a two-element `alpha`, `h_res` is one
    float32 zero. `inner_precise` has no effect.
    """
    keeps = _flag("out_flag", out_flag)
    _flag("inner_precise", inner_precise)
    results = _mhc_pre.mhc_pre_in_full(*_out.read(x, phi, alpha, bias, gamma), norm_eps, hc_eps)
    if results.h_res is None:
        results = results._replace(h_res=jnp.zeros_like(results.inv_rms, jnp.float32, (1,)))
    return tuple(results) if keeps else (*results[:3], None, None, None)


def npu_mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    grad_h_in: Tensor,
    grad_h_post: Tensor,
    grad_h_res: Tensor | None,
    inv_rms: Tensor,
    h_mix: Tensor,
    h_pre: Tensor,
    h_post: Tensor,
    gamma: Tensor | None = None,
    hc_eps: Number = 1e-6,
    grad_x_post: Tensor | None = None,
) -> tuple[jax.Array, ...]:
    """`(dx, dphi, dalpha, dbias, dgamma)`, from what `npu_mhc_pre` gave with `out_flag=1`.

    `grad_x_post` is added to `dx`. Without `gamma`, `dgamma` is zeros. With a two-element `alpha`,
    `grad_h_res` is ignored.
    """
    grads, saved = (grad_h_in, grad_h_post, grad_h_res), (inv_rms, h_mix, h_pre, h_post)
    arrays = _out.read(x, phi, alpha, *grads, *saved, gamma, grad_x_post)
    return _mhc_pre.mhc_pre_backward(*arrays, hc_eps)


def _flag(name: str, value: Any) -> bool:
    return value is not None and _checks.flag(name, value)


def _targets(out: Any) -> dict[str, Tensor]:
    if not isinstance(out, tuple | list):
        raise TypeError(f"out must be a tuple or list (var, m, v), got {type(out).__name__}")
    if len(out) != 3:
        raise ValueError(f"out must hold the three arrays (var, m, v), got {len(out)}")
    targets = {f"out[{i}] ({name})": out[i] for i, name in enumerate(("var", "m", "v"))}
    _out.check_writable(**targets)
    return targets
