"""mHC's kernels in Mosaic GPU, for streams of `[tokens, n, D]` and float32 coefficients.

A block of 128 threads takes one token, and walks along `D` in chunks. It reads a chunk straight
from the card's memory into registers, widens it there, and rounds each result once as it writes it.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

THREADS = 128
# Of a thread's 255 registers, so many may hold chunks. Past that, the compiler spills to memory.
_CHUNK_REGISTERS = 128
_MOST_PER_THREAD = 8  # In 16 bits, that is the widest load.
_TOKENS_PER_BLOCK, _TOKENS_IN_FLIGHT = 64, 4


def post_forward(x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array) -> jax.Array:
    tokens, n, width = x.shape
    chunk = _chunk(width, held=n + 2)

    def kernel(x: Any, h_res: Any, h_out: Any, h_post: Any, y: Any) -> None:
        t = lax.axis_index("block")
        # The branch's output is one more stream, whose weights are `h_post`.
        sources = [*(x.at[t, i] for i in range(n)), h_out.at[t]]
        weights = [[*(h_res[t, i, j] for i in range(n)), h_post[t, j]] for j in range(n)]

        @pl.loop(0, width, step=chunk)
        def _(start: jax.Array) -> None:
            columns = pl.ds(start, chunk)
            streams = [_read(source.at[columns]) for source in sources]
            for j in range(n):
                _write(y.at[t, j, columns], _weighted_sum(weights[j], streams))

    return _launch(kernel, tokens, _like(x))(x, h_res, h_out, h_post)


def post_backward(
    grad: jax.Array, x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array
) -> tuple[jax.Array, ...]:
    """`(dx, dh_res, dh_out, dh_post)`."""
    tokens, n, width = x.shape
    chunk = _chunk(width, held=(n + 1) * n + 2 * n + 1)

    def kernel(grad: Any, x: Any, h_res: Any, h_out: Any, h_post: Any, *results: Any) -> None:
        dx, dh_res, dh_out, dh_post = results
        t = lax.axis_index("block")
        sources = [*(x.at[t, i] for i in range(n)), h_out.at[t]]
        targets = [*(dx.at[t, i] for i in range(n)), dh_out.at[t]]
        weights = [[h_res[t, i, j] for j in range(n)] for i in range(n)]
        weights.append([h_post[t, j] for j in range(n)])

        def step(index: jax.Array, sums: list[list[jax.Array]]) -> list[list[jax.Array]]:
            columns = pl.ds(index * chunk, chunk)
            grads = [_read(grad.at[t, j, columns]) for j in range(n)]
            streams = [_read(source.at[columns]) for source in sources]
            for i, target in enumerate(targets):
                _write(target.at[columns], _weighted_sum(weights[i], grads))
            return [[sums[i][j] + streams[i] * grads[j] for j in range(n)] for i in range(n + 1)]

        sums = lax.fori_loop(0, width // chunk, step, [[_zeros(chunk)] * n] * (n + 1))
        for j in range(n):
            for i in range(n):
                dh_res[t, i, j] = sums[i][j].sum()
            dh_post[t, j] = sums[n][j].sum()

    results = _like((x, h_res, h_out, h_post))
    return _launch(kernel, tokens, results)(grad, x, h_res, h_out, h_post)


def collapse(
    x: jax.Array, scaled_mix: jax.Array, bias: jax.Array, epsilons: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`(h_in, inv_rms)`, where `h_pre` is `sigmoid(scaled_mix * inv_rms + bias) + hc_eps`.

    It reads a token twice in a row, and so the second time from the cache.
    """
    tokens, n, width = x.shape
    chunk = _chunk(width, held=n + 1)

    def kernel(x: Any, scaled_mix: Any, bias: Any, epsilons: Any, h_in: Any, inv_rms: Any) -> None:
        t = lax.axis_index("block")
        norm_eps, hc_eps = epsilons[0], epsilons[1]

        def streams_at(columns: Any) -> list[jax.Array]:
            return [_read(x.at[t, i, columns]) for i in range(n)]

        def add_squares(index: jax.Array, squares: jax.Array) -> jax.Array:
            streams = streams_at(pl.ds(index * chunk, chunk))
            return squares + _weighted_sum(streams, streams)

        squares = lax.fori_loop(0, width // chunk, add_squares, _zeros(chunk))
        inv_rms[t] = tokens_inv_rms = lax.rsqrt(squares.sum() / (n * width) + norm_eps)
        logits = [scaled_mix[t, i] * tokens_inv_rms + bias[i] for i in range(n)]
        h_pre = [1 / (1 + jnp.exp(-logit)) + hc_eps for logit in logits]

        @pl.loop(0, width, step=chunk)
        def _(start: jax.Array) -> None:
            columns = pl.ds(start, chunk)
            _write(h_in.at[t, columns], _weighted_sum(h_pre, streams_at(columns)))

    results = ShapeDtypeStruct((tokens, width), x.dtype), ShapeDtypeStruct((tokens,), jnp.float32)
    return _launch(kernel, tokens, results)(x, scaled_mix, bias, epsilons)


def gate_gradient(x: jax.Array, dh_in: jax.Array) -> jax.Array:
    """What reaches `h_pre` through `h_in`: each stream's inner product with `dh_in`."""
    tokens, n, width = x.shape
    chunk = _chunk(width, held=2 * n + 1)

    def kernel(x: Any, dh_in: Any, dh_pre: Any) -> None:
        t = lax.axis_index("block")

        def step(index: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            columns = pl.ds(index * chunk, chunk)
            grad = _read(dh_in.at[t, columns])
            return [sums[i] + _read(x.at[t, i, columns]) * grad for i in range(n)]

        sums = lax.fori_loop(0, width // chunk, step, [_zeros(chunk)] * n)
        for i in range(n):
            dh_pre[t, i] = sums[i].sum()

    return _launch(kernel, tokens, ShapeDtypeStruct((tokens, n), jnp.float32))(x, dh_in)


def stream_gradient(
    x: jax.Array,
    weight: jax.Array,
    dh_mix: jax.Array,
    h_pre: jax.Array,
    dh_in: jax.Array,
    x_factor: jax.Array,
    dx_added: jax.Array | None,
) -> jax.Array:
    """`mhc_pre`'s `dx`, which is `dh_mix @ weight + h_pre * dh_in + x_factor * x + dx_added`.

    Here a block keeps one chunk of each row of the `[k, n, D]` weight, and walks over tokens.
    """
    tokens, n, width = x.shape
    in_flight = math.gcd(tokens, _TOKENS_IN_FLIGHT)
    chunk = _chunk(width, held=len(weight) + 2 * in_flight)
    chunks = width // chunk

    def kernel(
        x: Any, weight: Any, dh_mix: Any, h_pre: Any, dh_in: Any, x_factor: Any, *rest: Any
    ) -> None:
        *dx_added, dx = rest
        # Neighbouring blocks take the same chunk of each stream, and share `dh_in` in the cache.
        block = lax.axis_index("block")
        i, columns = block % n, pl.ds(block // n % chunks * chunk, chunk)
        first = block // (n * chunks) * _TOKENS_PER_BLOCK
        rows = [_read(weight.at[k, i, columns]) for k in range(weight.shape[0])]

        def without_projection(t: jax.Array) -> jax.Array:
            terms = [
                x_factor[t] * _read(x.at[t, i, columns]),
                h_pre[t, i] * _read(dh_in.at[t, columns]),
                *(_read(added.at[t, i, columns]) for added in dx_added),
            ]
            return reduce(jnp.add, terms)

        @pl.loop(first, jnp.minimum(first + _TOKENS_PER_BLOCK, tokens), step=in_flight)
        def _(start: jax.Array) -> None:
            # The compiler moves no load past a store, so several tokens' loads come first.
            some = [start + offset for offset in range(in_flight)]
            partial_sums = [without_projection(t) for t in some]
            for t, partial_sum in zip(some, partial_sums, strict=True):
                projected = _weighted_sum([dh_mix[t, k] for k in range(len(rows))], rows)
                _write(dx.at[t, i, columns], partial_sum + projected)

    blocks = pl.cdiv(tokens, _TOKENS_PER_BLOCK) * chunks * n
    added = [] if dx_added is None else [dx_added]
    return _launch(kernel, blocks, _like(x))(x, weight, dh_mix, h_pre, dh_in, x_factor, *added)


def _chunk(width: int, held: int) -> int:
    """The most columns that divide `width`, if a kernel has `held` chunks in registers at once."""
    per_thread = min(_MOST_PER_THREAD, max(1, _CHUNK_REGISTERS // held))
    power_of_two = 1 << (per_thread.bit_length() - 1)
    return math.gcd(width, THREADS * power_of_two)


def _launch(kernel: Callable[..., None], blocks: int, results: Any) -> Callable[..., Any]:
    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup)
    return plgpu.kernel(
        kernel, out_type=results, grid=(blocks,), grid_names=("block",), compiler_params=params
    )


def _like(arrays: Any) -> Any:
    return jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, array.dtype), arrays)


def _layout(chunk: int) -> Any:
    """Each thread has one run of neighbouring columns."""
    return plgpu.Layout.WG_STRIDED((chunk,), vec_size=chunk // THREADS)


def _read(ref: Any) -> jax.Array:
    load: Any = plgpu.load  # The oldest JAX, which mypy reads, has another signature.
    return load(ref, layout=_layout(ref.size), optimized=False).astype(jnp.float32)


def _write(ref: Any, values: jax.Array) -> None:
    ref[...] = values.astype(ref.dtype)


def _zeros(chunk: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(chunk, jnp.float32), _layout(chunk))


def _weighted_sum(weights: Iterable[jax.Array], chunks: Iterable[jax.Array]) -> jax.Array:
    return reduce(jnp.add, (weight * chunk for weight, chunk in zip(weights, chunks, strict=True)))
