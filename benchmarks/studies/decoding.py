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


def _row(name: str, runs: dict[str, Run], rounds: int, calls: int = 32) -> dict[str, Any]:
    """The ratio is the first's time over that of the fastest other."""
    seconds = take_turns(runs, rounds, calls)
    ours, *others = seconds.values()
    return study_row(f"decoding/{name}", seconds, max(median_ratio(ours, t) for t in others))


def _on_copies(f: Callable[..., Any], small: Any, large: Any, scale: float) -> Run:
    jitted = jax.jit(f)

    def on_one_copy() -> Run:
        return partial(jitted, small, *jax.tree.map(jnp.copy, large))

    return _in_rotation(on_one_copy, nbytes(large), scale)


def _beside_reading(
    name: str, f: Callable[..., Any], small: Any, large: Any, scale: float, rounds: int
) -> dict[str, Any]:
    reading = _in_rotation(partial(reader, nbytes(large)), nbytes(large), scale)
    return _row(name, {"npujax": _on_copies(f, small, large, scale), "reading": reading}, rounds)


def _int8(*shape: int) -> jax.Array:
    return npujax.quantize(normal(shape, BF16), jnp.int8, block=(None, None))[0]


def _products(scale: float, rounds: int) -> Rows:
    """A weight of 8192 by 2048 in each of its forms."""
    outputs = count(scale, 8192, 8192)
    weight, integers = normal((outputs, 2048), BF16), _int8(2048, outputs)

    def by_int8(x: jax.Array, weight: jax.Array, scales: jax.Array) -> jax.Array:
        block = 2048 // len(scales), 1
        return npujax.quantized_matmul(x, weight, None, scales, dtype=BF16, rhs_block=block)

    forms: dict[str, Any] = {
        "linear": (npujax.linear, [weight]),
        "int8_weight": (by_int8, [integers, normal((1, outputs), jnp.float32)]),
        "int8_weight_in_groups": (by_int8, [integers, normal((16, outputs), jnp.float32)]),
        "8_bits": (npujax.linear, [npujax.quantize_weight(weight, 8)]),
        "4_bits": (npujax.linear, [npujax.quantize_weight(weight, 4)]),
    }

    def beside_reading(name: str, rows: int) -> dict[str, Any]:
        f, arrays = forms[name]
        x = normal((rows, 2048), BF16)
        return _beside_reading(f"{name}/{rows}", f, x, arrays, scale, rounds)

    def beside_another(name: str, other: str, rows: int) -> dict[str, Any]:
        x, pair = normal((rows, 2048), BF16), {key: forms[key] for key in (name, other)}
        runs = {key: _on_copies(f, x, arrays, scale) for key, (f, arrays) in pair.items()}
        return _row(f"{name}/{rows}", runs, rounds, calls=2 if rows > 8 else 32)

    return [
        *(beside_reading(name, rows) for name in ("linear", "int8_weight") for rows in (1, 4)),
        beside_another("int8_weight_in_groups", "int8_weight", 1),
        beside_another("int8_weight_in_groups", "linear", 512),
        *(
            beside_another(name, "linear", rows)
            for name in ("8_bits", "4_bits")
            for rows in (1, 8, 512)
        ),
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
    return _row("int8_by_int8", runs, rounds, calls=16)


def _paged(scale: float, rounds: int) -> Rows:
    query, random = normal((16, 32, 128), BF16), np.random.default_rng(0)

    def call(capacity: int, keys: int) -> tuple[Callable[..., Any], Any, list[jax.Array]]:
        pages = 16 * -(-capacity // 16)
        table = jnp.array(random.permutation(pages).reshape(16, -1))

        def attend(small: Any, *cache: jax.Array) -> jax.Array:
            return npujax.paged_attention(small[0], *cache, *small[1:])

        cache = [normal((pages, 16, 8, 128), BF16) for _ in range(2)]
        return attend, (query, table, jnp.full(16, keys)), cache

    def short(capacity: int) -> Run:
        attend, small, cache = call(capacity, 16)
        return Jitted(attend, small, *cache)

    def in_int8(keys: int) -> dict[str, Run]:
        attend, small, cache = call(keys, keys)
        scales: dict[str, Any] = {"key_scale": normal((8, 128), BF16) / 32, "value_scale": 1 / 32}

        def on_int8(small: Any, *cache: jax.Array) -> jax.Array:
            return npujax.paged_attention(small[0], *cache, *small[1:], **scales)

        stored = [(32 * pages).astype(jnp.int8) for pages in cache]
        return {"int8": Jitted(on_int8, small, *stored), "bfloat16": Jitted(attend, small, *cache)}

    keys = count(scale, 4096, 4096)
    by_capacity = {"8192": short(64 + count(scale, 8128, 8128)), "64": short(64)}
    return [
        _beside_reading("paged_attention", *call(keys, keys), scale, rounds),
        _row("paged_attention/capacity", by_capacity, rounds, calls=50),
        _row("paged_attention/int8", in_int8(keys), rounds, calls=4),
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
    rows = [*_products(scale, rounds), _int8_by_int8(scale, rounds), *_paged(scale, rounds)]
    return [*rows, _write(scale, rounds), _quantize(scale, rounds)]
