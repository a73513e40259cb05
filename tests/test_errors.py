"""Each refusal, with its message."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, optim


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def calling(f, **defaults):
    return lambda **changed: partial(f, **{**defaults, **changed})


STATE = {"var": ones(3), "m": ones(3), "v": ones(3), "grad": ones(3), "lr": 0.1}
POWERS = {**STATE, "beta1_power": 0.5, "beta2_power": 0.5}
STREAMS = {"x": ones(2, 4, 5), "h_res": ones(2, 4, 4), "h_out": ones(2, 5), "h_post": ones(2, 4)}
adam = calling(npujax.apply_adam, **POWERS)
adam_w = calling(npujax.apply_adam_w, **POWERS)
bert = calling(npujax.bert_apply_adam, **STATE)
renorm = calling(npujax.embedding_renorm, weight=ones(3, 2), indices=[0], max_norm=1)
linear = calling(npujax.linear, x=ones(2, 3), weight=ones(4, 3), bias=ones(4))
post = calling(npujax.mhc_post, **STREAMS)
post_backward = calling(compat.npu_mhc_post_backward, grad_y=ones(2, 4, 5), **STREAMS)
linear_backward = calling(
    compat.npu_linear_backward, grad=ones(2, 4), input=ones(2, 3), weight=ones(4, 3)
)
sinkhorn = calling(npujax.mhc_sinkhorn, x=ones(2, 4, 4))
GATES = {"x": ones(3, 2, 5), "phi": ones(8, 10), "alpha": ones(3)}
pre = calling(npujax.mhc_pre, **GATES, bias=ones(8))
head = calling(npujax.mhc_head, x=ones(3, 2, 5), phi=ones(2, 10), alpha=ones(1), bias=ones(2))
pre_backward = calling(
    compat.npu_mhc_pre_backward,
    **GATES,
    **dict.fromkeys(["grad_h_post", "h_pre", "h_post"], ones(3, 2)),
    grad_h_in=ones(3, 5),
    grad_h_res=ones(3, 2, 2),
    inv_rms=ones(3),
    h_mix=ones(3, 8),
)
HALF = np.float16
PARAMS = {"a": ones(3)}


def update(grads=PARAMS, params=PARAMS, **options):
    optimizer = optim.adamw(0.1, **options)
    return lambda: optimizer.update(grads, optimizer.init(PARAMS), params)


def amsgrad(maximum):
    out = ones(3), ones(3), ones(3)
    return partial(compat.npu_apply_adam_w, *[0.5] * 7, ones(3), maximum, True, False, out=out)


def traced(make, name, value):
    return partial(jax.jit(lambda value: make(**{name: value})()), value)


WRONG_VALUES = [
    (adam(m=ones(1)), "m must have shape (3,) (that of var), got (1,)"),
    (adam_w(v=ones(3, 1)), "v must have shape (3,) (that of var), got (3, 1)"),
    (bert(grad=ones()), "grad must have shape (3,) (that of var), got ()"),
    (adam(lr=ones(3)), "lr must be one number, got an array of shape (3,)"),
    (adam(use_nesterov=2), "use_nesterov must be True or False, got 2"),
    (bert(adam_mode=2), "adam_mode must be 0 (BERT) or 1 (mBART), got 2"),
    (renorm(weight=ones(3)), "weight must have shape [rows, dim], got (3,)"),
    (renorm(norm_type=np.nan), "norm_type must be a number, got nan"),
    (renorm(indices=[[0], [1, 2]]), "indices must be a rectangular list of integers"),
    (linear(x=ones()), "x must have shape [..., in], got ()"),
    (linear(weight=ones(3)), "weight must have shape [out, in], got (3,)"),
    (linear(weight=ones(3, 4)), "weight must have shape (3, 3) ([out, in], for x of shape (2, 3))"),
    (linear(bias=ones(1)), "bias must have shape (4,) ([out], for weight of shape (4, 3)), got"),
    (linear(precision="exact"), "Precision argument must be"),
    (post(x=ones(5)), "x must have shape [..., n, D], got (5,)"),
    (post(h_res=ones(4, 4)), "h_res must have shape (2, 4, 4) ([..., n, n], for x of shape"),
    (post(h_out=ones(1, 5)), "h_out must have shape (2, 5) ([..., D], for x of shape (2, 4, 5))"),
    (post(h_post=ones(2, 4, 1)), "h_post must have shape (2, 4) ([..., n], for x of shape"),
    (post_backward(grad_y=ones(2, 5)), "grad_y must have shape (2, 4, 5) (that of x), got (2, 5)"),
    (sinkhorn(x=ones(4)), "x must have shape [..., n, n], got (4,)"),
    (sinkhorn(x=ones(2, 4, 3)), "x must have shape (2, 4, 4) ([..., n, n]), got (2, 4, 3)"),
    (sinkhorn(num_iters=0), "num_iters must be a whole number from 1 to 100000, got 0"),
    (sinkhorn(num_iters=2.5), "num_iters must be a whole number from 1 to 100000, got 2.5"),
    (sinkhorn(num_iters=10**9), "num_iters must be a whole number from 1 to 100000"),
    (partial(compat.npu_mhc_sinkhorn, ones(9, 9), out_flag=1), "x must have n of at most 8"),
    (partial(compat.npu_mhc_sinkhorn, ones(4, 4), out_flag=2), "out_flag must be True or False"),
    (pre(x=ones(10)), "x must have shape [..., n, D], got (10,)"),
    (pre(alpha=ones(1)), "alpha must have shape (3,) or (2,), got (1,)"),
    (pre(alpha=ones(2)), "phi must have shape (4, 10) ([2n, n*D], for x of shape (3, 2, 5) and"),
    (pre(phi=ones(10, 8)), "phi must have shape (8, 10) ([2n + n*n, n*D]"),
    (pre(bias=ones(1)), "bias must have shape (8,) (one for each row of phi), got (1,)"),
    (pre(gamma=ones(10)), "gamma must have shape (2, 5) ([n, D], for x of shape (3, 2, 5))"),
    (head(alpha=ones()), "alpha must have shape (1,), got ()"),
    (head(phi=ones(8, 10)), "phi must have shape (2, 10) ([n, n*D]"),
    (pre_backward(inv_rms=ones(3, 1)), "inv_rms must have shape (3,) (for x of shape (3, 2, 5))"),
    (pre_backward(grad_x_post=ones(2, 5)), "grad_x_post must have shape (3, 2, 5)"),
    (linear_backward(grad=ones(4)), "grad must have shape (2, 4) (for input of shape (2, 3) and"),
    (linear_backward(input=ones()), "input must have shape [..., in], got ()"),
    (amsgrad(None), "amsgrad needs max_grad_norm, the running maximum of v, got None"),
    (amsgrad(ones(1)), "max_grad_norm must have shape (3,) (that of var), got (1,)"),
    (partial(optim.adam, 0.1, b2=1), "b2 must be at least 0 and below 1, got 1.0"),
    (partial(optim.bert_adam, 0.1, max_grad_norm=-1), "max_grad_norm must be positive, or None"),
    (update(params=None), "weight decay needs the parameters"),
    (update(grads={"a": ones(1)}), "updates['a'] must have shape (3,) (that of state.mu['a'])"),
    (update(params={"a": ones(1)}), "params['a'] must have shape (3,)"),
    (update(grads={"b": ones(3)}), "state must have the tree structure of updates"),
    (update(params=[ones(3)]), "params must have the tree structure of updates"),
    (update(mask={"b": True}), "mask must be a tree of booleans that fits params"),
]
WRONG_TYPES = [
    (adam(var=[1.0] * 3), "var must be a JAX or NumPy array, got list"),
    (adam(m=None), "m must be a JAX or NumPy array, got NoneType"),
    (lambda: adam(v=jax.new_ref(jnp.ones(3)))(), "v must be an array, got a jax.Ref"),
    (
        bert(grad=ones(3, dtype=np.int32)),
        "grad must have dtype float32, float16, bfloat16 or float64, got int32",
    ),
    (adam_w(v=ones(3, dtype=np.complex64)), "v must have dtype float32"),
    (adam(lr="0.1"), "lr must be a real number, got str"),
    (adam(lr=[0.1]), "lr must be a real number, got list"),
    (adam(epsilon=True), "epsilon must be a real number, got bool"),
    (bert(step_size=1j), "step_size must be a real number, got complex"),
    (adam_w(maximize="no"), "maximize must be True or False, got str"),
    (traced(adam, "use_nesterov", True), "use_nesterov must be static, got a traced value"),
    (traced(bert, "adam_mode", 1), "adam_mode must be static"),
    (traced(renorm, "norm_type", 2), "norm_type must be static"),
    (renorm(max_norm=None), "max_norm must be a real number, got NoneType"),
    (renorm(indices=[0.0]), "indices must have an integer dtype, got float64"),
    (renorm(indices=[True]), "indices must have an integer dtype, got bool"),
    (renorm(indices=None), "indices must be an array or a list of integers, got NoneType"),
    (renorm(indices={0}), "indices must be an array or a list of integers, got set"),
    (renorm(indices=np.array([0.5], object)), "indices must have an integer dtype, got object"),
    (traced(renorm, "indices", ones(1)), "indices must have an integer dtype, got float32"),
    (linear(x=ones(2, 3, dtype=np.int32)), "x must have dtype float32"),
    (
        linear(weight=ones(4, 3, dtype=HALF)),
        "weight must have the dtype of x, float32, got float16",
    ),
    (linear(bias=ones(4, dtype=HALF)), "bias must have the dtype of x, float32, got float16"),
    (post(h_out=ones(2, 5, dtype=HALF)), "h_out must have the dtype of x, float32, got float16"),
    (post(h_res=ones(2, 4, 4, dtype=bool)), "h_res must have dtype float32"),
    (post_backward(grad_y=ones(2, 4, 5, dtype=HALF)), "grad_y must have the dtype of x"),
    (sinkhorn(x=[[1.0]]), "x must be a JAX or NumPy array, got list"),
    (traced(sinkhorn, "num_iters", 3), "num_iters must be static"),
    (pre(alpha=[1.0] * 3), "alpha must be a JAX or NumPy array, got list"),
    (pre(gamma=ones(2, 5, dtype=int)), "gamma must have dtype float32"),
    (head(hc_eps=None), "hc_eps must be a real number, got NoneType"),
    (pre_backward(h_mix=None), "h_mix must be a JAX or NumPy array, got NoneType"),
    (pre_backward(grad_h_in=ones(3, 5, dtype=HALF)), "grad_h_in must have the dtype of x"),
    (linear_backward(grad=ones(2, 4, dtype=HALF)), "grad must have the dtype of input"),
    (partial(compat.npu_apply_adam, *[0.5] * 6, ones(3), False, False), "argument: 'out'"),
    (partial(optim.adam, None), "learning_rate must be a real number, got NoneType"),
    (partial(optim.adam, 0.1, moment_dtype=int), "moment_dtype must be float32, float16"),
    (partial(optim.adam, 0.1, moment_dtype="bf16"), "moment_dtype must be float32, float16"),
    (partial(optim.adam(0.1).init, {"n": np.arange(2)}), "params['n'] must have dtype float32"),
]
WRONG_INDICES = [
    (renorm(indices=[0, 3]), "indices holds 3, out of range for a table of 3 rows"),
    (lambda: renorm(indices=jnp.array([[-4]]))(), "indices holds -4"),
    (renorm(indices=np.array([2**32])), "indices holds 4294967296"),
    (renorm(indices=np.array([2**64 - 1], np.uint64)), "indices holds 18446744073709551615"),
    (renorm(indices=[-1, 2**70]), f"indices holds {2**70}"),
    (renorm(weight=ones(0, 2)), "indices holds 0, out of range for a table of 0 rows"),
]
REFUSALS = [
    pytest.param(call, error, message, id=message[:40])
    for error, table in [
        (ValueError, WRONG_VALUES),
        (TypeError, WRONG_TYPES),
        (IndexError, WRONG_INDICES),
    ]
    for call, message in table
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS)
def test_refusal(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_refusals_come_at_trace_time():
    with pytest.raises(ValueError, match="m must have shape"):
        jax.eval_shape(lambda m: adam(m=m)(), ones(1))
    with pytest.raises(IndexError, match="indices holds 3"):
        jax.eval_shape(lambda weight: renorm(weight=weight, indices=[3])(), ones(3, 2))
    with pytest.raises(TypeError, match=r"v must be an array, got a jax\.Ref"):
        jax.eval_shape(lambda v: adam(v=jax.new_ref(v))(), ones(3))
