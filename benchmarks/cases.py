"""What is timed: each case as npujax, plain JAX and PyTorch would compute it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import npujax

# One call. It returns the arrays on which the contenders must agree.
Run = Callable[[], Any]


@dataclass
class Case:
    size: str
    ours: "Jitted"
    plain: Run
    pytorch: Run
    least_bytes: int  # What any implementation must read and write.


class Jitted:
    """A compiled `f(*arguments)`. With `donate`, it turns a first argument into the next one."""

    def __init__(self, f: Callable[..., Any], *arguments: Any, donate: bool = False) -> None:
        self.arguments, self.donate = list(arguments), donate
        if donate:
            self.arguments[0] = jax.tree.map(jnp.copy, arguments[0])
        self.f = jax.jit(f, donate_argnums=(0,) if donate else ()).lower(*arguments).compile()

    def __call__(self) -> Any:
        result = self.f(*self.arguments)
        if not self.donate:
            return result
        self.arguments[0] = result
        return result[0]


_seeds = itertools.count()


def _normal(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(next(_seeds)), shape).astype(dtype)


def _tensor(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(array).clone()


def _bytes(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(trees))


def _count(scale: float, cpu: int, gpu: int) -> int:
    return max(1, round(scale * (cpu if jax.default_backend() == "cpu" else gpu)))


# Late in training bias correction is 1, so BERT-Adam and AdamW compute the same step. The rate is
# large so that a wrong update would show in bfloat16 parameters.
_LATE, _LR, _EPS, _DECAY = 100_000, 0.1, 1e-4, 0.01


def _optimizer_step(optimizer: Any, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _adam(size: str, shapes: list[tuple[int, ...]], dtype: Any, ours: Callable[..., Any]) -> Case:
    params, mu, grads = ([_normal(shape, dtype) for shape in shapes] for _ in range(3))
    state = optax.ScaleByAdamState(jnp.int32(_LATE), mu, [1 + m * m for m in mu])

    plain = optax.adamw(_LR, eps=_EPS, weight_decay=_DECAY)
    plain_carry = params, (state, *plain.init([])[1:])

    tensors = [_tensor(p) for p in params]
    fused = torch.optim.AdamW(tensors, _LR, eps=_EPS, weight_decay=_DECAY, fused=True)
    for tensor, grad, m, v in zip(tensors, grads, state.mu, state.nu, strict=True):
        tensor.grad = _tensor(grad)
        step = torch.tensor(float(_LATE), device=tensor.device)
        fused.state[tensor] = {"step": step, "exp_avg": _tensor(m), "exp_avg_sq": _tensor(v)}

    def pytorch() -> Any:
        fused.step()
        return tensors

    return Case(
        size,
        Jitted(ours, (params, state), grads, donate=True),
        Jitted(partial(_optimizer_step, plain), plain_carry, grads, donate=True),
        pytorch,
        7 * _bytes(params),
    )


def bert_apply_adam(dtype: Any, scale: float) -> Case:
    def ours(carry: Any, grads: Any) -> Any:
        (var,), (count, (m,), (v,)) = carry
        var, m, v = npujax.bert_apply_adam(
            var, m, v, grads[0], lr=_LR, epsilon=_EPS, weight_decay=_DECAY
        )
        return [var], optax.ScaleByAdamState(count, [m], [v])

    values = _count(scale, 2**25, 2**28)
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
    return _adam(size, shapes, dtype, partial(_optimizer_step, optimizer))


def embedding_renorm(dtype: Any, scale: float) -> Case:
    rows, named, dim = _count(scale, 250_000, 250_000), _count(scale, 16384, 16384), 768
    table = _normal((rows, dim), dtype)
    ids = jnp.asarray(np.random.default_rng(0).integers(rows, size=named))
    # The limit falls at each call, so that every named row is rescaled every time.
    first, fall = 20.0, 0.98

    def gather_and_scatter(table: jax.Array, ids: jax.Array, limit: jax.Array) -> jax.Array:
        picked = table[ids].astype(jnp.float32)
        norm = jnp.linalg.norm(picked, axis=1, keepdims=True)
        scaled = jnp.where(norm > limit, picked * (limit / (norm + 1e-7)), picked)
        return table.at[ids].set(scaled.astype(table.dtype))

    def jitted(renorm: Callable[..., jax.Array]) -> Jitted:
        def step(carry: Any, ids: jax.Array) -> Any:
            return renorm(carry[0], ids, carry[1]), carry[1] * fall

        return Jitted(step, (table, jnp.float32(first)), ids, donate=True)

    weight, index = _tensor(table), _tensor(ids).long()
    limits = (first * fall**call for call in itertools.count())
    return Case(
        f"{rows} x {dim}, {named} indices",
        jitted(npujax.embedding_renorm),
        jitted(gather_and_scatter),
        lambda: torch.embedding_renorm_(weight, index, next(limits), 2.0),
        2 * len(np.unique(ids)) * dim * table.dtype.itemsize,
    )


def linear(dtype: Any, scale: float) -> Case:
    tokens = _count(scale, 6144, 8192)
    inner, outer = _count(1, 1024, 4096), _count(1, 256, 4096)
    arrays = [_normal(shape, dtype) for shape in [(tokens, inner), (outer, inner), (outer,)]]
    return Case(
        f"{tokens} x {inner} x {outer}",
        Jitted(npujax.linear, *arrays),
        Jitted(lambda x, w, b: jnp.dot(x, w.T, precision="highest") + b, *arrays),
        partial(torch.nn.functional.linear, *map(_tensor, arrays)),
        _bytes(arrays) + tokens * outer * arrays[0].dtype.itemsize,
    )


def _einsum_post(x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array) -> jax.Array:
    kept = jnp.einsum("tij,tid->tjd", h_res, x.astype(jnp.float32))
    return (kept + h_post[:, :, None] * h_out[:, None, :]).astype(x.dtype)


def _torch_post(x: Any, h_res: Any, h_out: Any, h_post: Any) -> Any:
    kept = (h_res[..., None] * x[:, :, None, :].float()).sum(1)
    return (kept + h_post[:, :, None] * h_out[:, None, :].float()).to(x.dtype)


def mhc_post(dtype: Any, scale: float, backward: bool = False, awkward: bool = False) -> Case:
    tokens, n, width = _count(scale, 2048, 8192), 4, _count(1, 2560, 7168)
    if awkward:
        tokens, n, width = _count(scale, 26_879, 301_237), 6, 130
    x, h_out = _normal((tokens, n, width), dtype), _normal((tokens, width), dtype)
    arrays = [x, _normal((tokens, n, n), jnp.float32), h_out, _normal((tokens, n), jnp.float32)]
    tensors = [_tensor(a).requires_grad_(backward) for a in arrays]
    compiled = torch.compile(_torch_post)
    size, forward_bytes = f"{tokens} x {n} x {width}", _bytes(arrays, x)
    if not backward:
        ours, plain = (Jitted(f, *arrays) for f in (npujax.mhc_post, _einsum_post))
        return Case(size, ours, plain, partial(compiled, *tensors), forward_bytes)

    def both_ways(f: Callable[..., jax.Array], grad: jax.Array, *arrays: jax.Array) -> Any:
        y, pull = jax.vjp(f, *arrays)
        return y, *pull(grad)

    def pytorch() -> Any:
        y = compiled(*tensors)
        return y, *torch.autograd.grad(y, tensors, grad_tensor)

    grad = _normal(x.shape, dtype)
    grad_tensor = _tensor(grad)
    ours, plain = (
        Jitted(partial(both_ways, f), grad, *arrays) for f in (npujax.mhc_post, _einsum_post)
    )
    return Case(size, ours, plain, pytorch, forward_bytes + _bytes(grad, arrays, arrays))


_BOTH = ("float32", "bfloat16")
_TABLE: list[tuple[str, Callable[..., Case], tuple[str, ...]]] = [
    ("bert_apply_adam", bert_apply_adam, (*_BOTH, "float16")),
    ("optim.adamw", adamw, ("float32",)),
    ("embedding_renorm", embedding_renorm, _BOTH),
    ("linear", linear, _BOTH),
    ("mhc_post", mhc_post, _BOTH),
    ("mhc_post+backward", partial(mhc_post, backward=True), _BOTH),
    ("mhc_post+backward/awkward", partial(mhc_post, backward=True, awkward=True), ("float16",)),
]
CASES = {f"{name}/{kind}": partial(build, kind) for name, build, kinds in _TABLE for kind in kinds}
