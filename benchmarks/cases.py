"""What is timed: each case as npujax, plain JAX and PyTorch would compute it."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import npujax
from benchmarks import plain_mhc, plain_transformer, torch_mhc
from benchmarks import transformer_cases as transformer
from benchmarks.case import Case, Jitted, Run, count, from_functions, nbytes, normal, to_torch

# Late in training bias correction is 1, so BERT-Adam and AdamW compute the same step. The rate is
# large so that a wrong update would show in bfloat16 parameters.
_LATE, _LR, _EPS, _DECAY = 100_000, 0.1, 1e-4, 0.01


def our_step(optimizer: Any, carry: Any, grads: Any) -> Any:
    params, state = carry
    return optimizer.step(grads, state, params)


def optax_step(optimizer: Any, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _adam(size: str, shapes: list[tuple[int, ...]], dtype: Any, ours: Callable[..., Any]) -> Case:
    params, mu, grads = ([normal(shape, dtype) for shape in shapes] for _ in range(3))
    state = optax.ScaleByAdamState(jnp.int32(_LATE), mu, [1 + m * m for m in mu])

    plain = optax.adamw(_LR, eps=_EPS, weight_decay=_DECAY)
    plain_carry = params, (state, *plain.init([])[1:])

    def pytorch() -> Run:
        tensors = [to_torch(p) for p in params]
        fused = torch.optim.AdamW(tensors, _LR, eps=_EPS, weight_decay=_DECAY, fused=True)
        for tensor, *arrays in zip(tensors, grads, state.mu, state.nu, strict=True):
            tensor.grad, m, v = map(to_torch, arrays)
            step = torch.tensor(float(_LATE), device=tensor.device)
            fused.state[tensor] = {"step": step, "exp_avg": m, "exp_avg_sq": v}
        return lambda: fused.step() or tensors

    return Case(
        size,
        lambda: Jitted(ours, (params, state), grads, donate=True),
        lambda: Jitted(partial(optax_step, plain), plain_carry, grads, donate=True),
        pytorch,
        7 * nbytes(params),
    )


def bert_apply_adam(dtype: Any, scale: float) -> Case:
    def ours(carry: Any, grads: Any) -> Any:
        (var,), (steps, (m,), (v,)) = carry
        var, m, v = npujax.bert_apply_adam(
            var, m, v, grads[0], lr=_LR, epsilon=_EPS, weight_decay=_DECAY
        )
        return [var], optax.ScaleByAdamState(steps, [m], [v])

    values = count(scale, 2**25, 2**28)
    return _adam(f"{values} values", [(values,)], dtype, ours)


def _bert_base_shapes(width: int) -> Iterator[tuple[int, ...]]:
    vector, square, inner = (width,), (width, width), 4 * width
    yield from [(30522, width), (512, width), (2, width), vector, vector]
    for _ in range(12):
        yield from [square, vector] * 4
        yield from [(inner, width), (inner,), (width, inner), *[vector] * 5]
    yield from [square, vector]


def adamw(dtype: Any, scale: float) -> Case:
    shapes = list(_bert_base_shapes(max(1, round(768 * math.sqrt(scale)))))
    optimizer = npujax.optim.adamw(_LR, eps=_EPS, weight_decay=_DECAY)
    size = f"{sum(map(math.prod, shapes))} values in {len(shapes)} leaves"
    return _adam(size, shapes, dtype, partial(our_step, optimizer))


def gather_and_scatter(table: jax.Array, ids: jax.Array, limit: jax.Array) -> jax.Array:
    picked = table[ids].astype(jnp.float32)
    norm = jnp.linalg.norm(picked, axis=1, keepdims=True)
    scaled = jnp.where(norm > limit, picked * (limit / (norm + 1e-7)), picked)
    return table.at[ids].set(scaled.astype(table.dtype))


def embedding_renorm(dtype: Any, scale: float) -> Case:
    rows, named, dim = count(scale, 250_000, 250_000), count(scale, 16384, 16384), 768
    table = normal((rows, dim), dtype)
    ids = jnp.asarray(np.random.default_rng(0).integers(rows, size=named))
    # The limit falls at each call, so that every named row is rescaled every time.
    first, fall = 20.0, 0.98

    def jitted(renorm: Callable[..., jax.Array]) -> Jitted:
        def step(carry: Any, ids: jax.Array) -> Any:
            return renorm(carry[0], ids, carry[1]), carry[1] * fall

        return Jitted(step, (table, jnp.float32(first)), ids, donate=True)

    def pytorch() -> Run:
        weight, index = to_torch(table), to_torch(ids).long()
        limits = (first * fall**call for call in itertools.count())
        return lambda: torch.embedding_renorm_(weight, index, next(limits), 2.0)

    return Case(
        f"{rows} x {dim}, {named} indices",
        lambda: jitted(npujax.embedding_renorm),
        lambda: jitted(gather_and_scatter),
        pytorch,
        2 * len(np.unique(ids)) * dim * table.dtype.itemsize,
    )


def linear(dtype: Any, scale: float) -> Case:
    tokens = count(scale, 6144, 8192)
    inner, outer = count(1, 1024, 4096), count(1, 256, 4096)
    arrays = [normal(shape, dtype) for shape in [(tokens, inner), (outer, inner), (outer,)]]
    return Case(
        f"{tokens} x {inner} x {outer}",
        lambda: Jitted(npujax.linear, *arrays),
        lambda: Jitted(plain_transformer.linear, *arrays),
        lambda: partial(torch.nn.functional.linear, *map(to_torch, arrays)),
        nbytes(arrays) + tokens * outer * arrays[0].dtype.itemsize,
    )


def _mhc(
    pick: Callable[[Any], Callable[..., Any]], arrays: list[jax.Array], backward: bool
) -> Case:
    """`pick` takes the function to time from a module that has the mHC operators."""
    functions = pick(npujax), pick(plain_mhc), torch.compile(pick(torch_mhc))
    return from_functions(*functions, arrays, gradients=len(arrays) if backward else 0)


def _streams(dtype: Any, scale: float, awkward: bool) -> jax.Array:
    if awkward:
        return normal((count(scale, 26_879, 301_237), 6, 130), dtype)
    return normal((count(scale, 2048, 8192), 4, count(1, 2560, 7168)), dtype)


def mhc_post(dtype: Any, scale: float, backward: bool = False, awkward: bool = False) -> Case:
    x = _streams(dtype, scale, awkward)
    tokens, n, width = x.shape
    h_res, h_post = normal((tokens, n, n), "float32"), normal((tokens, n), "float32")
    return _mhc(lambda m: m.mhc_post, [x, h_res, normal((tokens, width), dtype), h_post], backward)


def _pre_inputs(dtype: Any, scale: float, awkward: bool = False) -> list[jax.Array]:
    x = _streams(dtype, scale, awkward)
    _, n, width = x.shape
    phi = normal((n * (n + 2), n * width), "float32") / math.sqrt(n * width)
    return [x, phi, jnp.ones(3), normal((len(phi),), "float32")]


def mhc_pre(dtype: Any, scale: float) -> Case:
    return _mhc(lambda m: m.mhc_pre, _pre_inputs(dtype, scale), backward=False)


def mhc_sinkhorn(dtype: Any, scale: float) -> Case:
    logits = normal((count(scale, 8192, 8192), 4, 4), dtype)
    return _mhc(lambda m: m.mhc_sinkhorn, [logits], backward=True)


def mhc_layer(dtype: Any, scale: float, awkward: bool = False) -> Case:
    def layer(module: Any, x: Any, *parameters: Any) -> Any:
        h_in, h_post, logits = module.mhc_pre(x, *parameters)
        return module.mhc_post(x, module.mhc_sinkhorn(logits), h_in, h_post)

    return _mhc(lambda m: partial(layer, m), _pre_inputs(dtype, scale, awkward), backward=True)


_BOTH = ("float32", "bfloat16")
_TABLE: list[tuple[str, Callable[..., Case], tuple[str, ...]]] = [
    ("bert_apply_adam", bert_apply_adam, (*_BOTH, "float16")),
    ("optim.adamw", adamw, ("float32",)),
    ("embedding_renorm", embedding_renorm, _BOTH),
    ("linear", linear, _BOTH),
    ("mhc_post", mhc_post, _BOTH),
    ("mhc_post+backward", partial(mhc_post, backward=True), _BOTH),
    ("mhc_post+backward/awkward", partial(mhc_post, backward=True, awkward=True), ("float16",)),
    ("mhc_pre", mhc_pre, ("bfloat16",)),
    ("mhc_sinkhorn+backward", mhc_sinkhorn, ("float32",)),
    ("mhc_layer+backward", mhc_layer, ("bfloat16",)),
    ("mhc_layer+backward/awkward", partial(mhc_layer, awkward=True), ("float16",)),
    ("rms_norm+backward", transformer.rms_norm, ("bfloat16",)),
    ("swiglu+backward", transformer.swiglu, ("bfloat16",)),
    ("rotary_mul+backward", transformer.rotary_mul, ("bfloat16",)),
    ("cross_entropy+backward", transformer.cross_entropy, ("bfloat16",)),
    ("attention+backward", transformer.attention, _BOTH),
    ("attention+backward/awkward", partial(transformer.attention, awkward=True), ("float32",)),
    ("packed_attention+backward", transformer.packed_attention, ("bfloat16",)),
    ("grouped_matmul", transformer.grouped_matmul, _BOTH),
    ("grouped_matmul+backward", partial(transformer.grouped_matmul, backward=True), _BOTH),
    ("moe_routing+backward", transformer.routing, ("bfloat16",)),
]
CASES = {f"{name}/{kind}": partial(build, kind) for name, build, kinds in _TABLE for kind in kinds}
