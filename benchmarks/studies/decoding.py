"""The operators of decoding, each beside the least that its memory traffic could cost."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import npujax
from benchmarks.case import Jitted, Run, count, nbytes, normal, on_gpu, to_torch
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns

BF16 = jnp.bfloat16
_BEYOND_THE_CACHES = 2**29  # Bytes.


def reader(size: int) -> Run:
    """Reads so many bytes, as fast as PyTorch's sum of floats does."""
    return torch.ones(max(size // 4, 1), device="cuda" if on_gpu() else "cpu").sum


def _in_rotation(make: Callable[[], Run], size: int, scale: float) -> Run:
    """Calls take turns among enough runs, each with `size` bytes of its own, to miss the caches."""
    runs = itertools.cycle([make() for _ in range(1 + int(scale * _BEYOND_THE_CACHES / size))])
    return lambda: jax.block_until_ready(next(runs)())


def _row(name: str, runs: dict[str, Run], rounds: int, calls: int = 8) -> dict[str, Any]:
    """The ratio is the first's time over that of the fastest other."""
    seconds = take_turns(runs, rounds, calls)
    ours, *others = seconds.values()
    return study_row(f"decoding/{name}", seconds, max(median_ratio(ours, t) for t in others))


def _beside_reading(
    name: str, f: Callable[..., Any], small: Any, large: Any, scale: float, rounds: int
) -> dict[str, Any]:
    jitted, size = jax.jit(f), nbytes(large)

    def ours() -> Run:
        return partial(jitted, small, *map(jnp.copy, large))

    makers: dict[str, Any] = {"npujax": ours, "reading": partial(reader, size)}
    return _row(
        name, {key: _in_rotation(make, size, scale) for key, make in makers.items()}, rounds
    )


def _int8(*shape: int) -> jax.Array:
    return npujax.quantize(normal(shape, BF16), jnp.int8, block=(None, None))[0]


def _few_rows(scale: float, rounds: int) -> Rows:
    outputs = count(scale, 8192, 8192)
    weight, scales = normal((outputs, 2048), BF16), normal((1, outputs), jnp.float32)
    quantized = _int8(2048, outputs)

    def by_int8(x: jax.Array, weight: jax.Array) -> jax.Array:
        return npujax.quantized_matmul(x, weight, None, scales, dtype=BF16)

    products = ("linear", npujax.linear, weight), ("int8_weight", by_int8, quantized)
    return [
        _beside_reading(f"{name}/{rows}", f, normal((rows, 2048), BF16), [array], scale, rounds)
        for name, f, array in products
        for rows in (1, 4)
    ]


def _int8_by_int8(scale: float, rounds: int) -> dict[str, Any]:
    lhs, rhs = _int8(32 + count(scale, 480, 480), 2048), _int8(2048, 2048)
    ours = partial(npujax.quantized_matmul, lhs_scale=None, rhs_scale=None, dtype=jnp.int32)
    runs: dict[str, Run] = {
        "npujax": Jitted(ours, lhs, rhs),
        "jax": Jitted(partial(jnp.matmul, preferred_element_type=jnp.int32), lhs, rhs),
        "pytorch": partial(torch._int_mm, to_torch(lhs), to_torch(rhs)),
    }
    check_agreement(runs, 0)
    return _row("int8_by_int8", runs, rounds, calls=1)


def _paged(scale: float, rounds: int) -> Rows:
    query, random = normal((8, 32, 128), BF16), np.random.default_rng(0)

    def call(capacity: int, keys: int) -> tuple[Callable[..., Any], Any, list[jax.Array]]:
        pages = 8 * -(-capacity // 16)
        table = jnp.array(random.permutation(pages).reshape(8, -1))

        def attend(small: Any, *cache: jax.Array) -> jax.Array:
            return npujax.paged_attention(small[0], *cache, *small[1:])

        cache = [normal((pages, 16, 8, 128), BF16) for _ in range(2)]
        return attend, (query, table, jnp.full(8, keys)), cache

    def short(capacity: int) -> Run:
        attend, small, cache = call(capacity, 16)
        return Jitted(attend, small, *cache)

    keys = count(scale, 2048, 2048)
    by_capacity = {"8192": short(64 + count(scale, 8128, 8128)), "64": short(64)}
    return [
        _beside_reading("paged_attention", *call(keys, keys), scale, rounds),
        _row("paged_attention/capacity", by_capacity, rounds, calls=50),
    ]


def _write(scale: float, rounds: int) -> dict[str, Any]:
    def into(size: int) -> Run:
        def write(cache: list[jax.Array], rows: jax.Array, slots: jax.Array) -> list[jax.Array]:
            return [npujax.write_pages(cache[0], rows, slots)]

        pages = jnp.zeros((size // 2**15, 16, 8, 128), BF16)
        slots = jnp.linspace(0, 16 * len(pages) - 1, 8, dtype=jnp.int32)
        return Jitted(write, [pages], normal((8, 8, 128), BF16), slots, donate=True)

    runs = {"1GB": into(2**20 * count(scale, 1024, 1024)), "1MB": into(2**20)}
    return _row("write_pages", runs, rounds, calls=50)


def _quantize(scale: float, rounds: int) -> dict[str, Any]:
    x = normal((count(scale, 4096, 4096), 4096), BF16)
    by_rows = jax.jit(partial(npujax.quantize, dtype=jnp.int8, block=(1, None)))
    size = 3 * x.size  # Read and written.

    def copy() -> Run:
        return Jitted(lambda a: [-a[0]], [jnp.ones(size // 8)], donate=True)

    makers: dict[str, Any] = {"npujax": lambda: partial(by_rows, jnp.copy(x)), "copy": copy}
    runs = {name: _in_rotation(make, size, scale) for name, make in makers.items()}
    return _row("quantize", runs, rounds)


def study(scale: float, rounds: int) -> Rows:
    rows = [*_few_rows(scale, rounds), _int8_by_int8(scale, rounds), *_paged(scale, rounds)]
    return [*rows, _write(scale, rounds), _quantize(scale, rounds)]
