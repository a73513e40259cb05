"""The rotary embeddings of inference as Ascend has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card, out
from npujax._ascend.common.ascend_checks import out_of_scope
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.common.padding import Layout, Padding, Varying, by_token
from npujax._ascend.kv_cache import in_place
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.kv_cache.pages import checked_slots
from npujax._ops.norm.api import rms_norm
from npujax._ops.rotary import api
from npujax._ops.rotary import api as rotary


@ascend_operator
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[jax.Array, jax.Array]:
    """Turns the queries and the keys by their tokens' positions.

    In JAX: `npujax.rotary_embedding`.

    Args:
        positions: `[T]`, or `[len(mrope_section), T]`.
        query: `[T, heads * head_size]`.
        key: The same, with any number of heads.
        cos_sin_cache: That function's `table`. All three have one dtype.
        head_size: The width of a head.
        mrope_section: That function's `sections`. [0, 0, 0] means None.
        rotary_mode: "half" or "interleave".
        cache_mode: "default", or "interleave" for `alternate_sections`.

    Returns:
        New arrays like `(query, key)`.

    Raises:
        IndexError: A concrete position is not a row of the table.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[1.0, 2.0, 3.0]])
        >>> print(npu_mrope([0], x, x, jnp.array([[0.0, 1.0]]), 3)[0])
        [[-2.  1.  3.]]
    """
    interleaved = _is_interleaved("half" if rotary_mode is None else rotary_mode)
    cache_mode = "default" if cache_mode is None else cache_mode
    alternates = checks.choice("cache_mode", cache_mode, "default", "interleave") == "interleave"
    positions, query, key, table = read(positions, query, key, cos_sin_cache)
    head_size = checks.count("head_size", head_size)
    api.check_table("cos_sin_cache", table, head_size, "head_size")
    sections = () if mrope_section is None else checks.whole_numbers("mrope_section", mrope_section)
    count = len(sections) if any(sections) else None
    sources = api.sources_of("mrope_section", sections, table, alternates) if count else None

    def turned(name: str, x: Any) -> jax.Array:
        checks.floats(**{name: x})
        checks.same_dtype(name, x, "cos_sin_cache", table)
        if x.ndim != 2 or x.shape[1] % head_size != 0:
            raise ValueError(f"{name} must be [T, heads * head_size ({head_size})], got {x.shape}")
        rows = api.checked_positions(positions, count, name, x, "cos_sin_cache", table)
        heads = x.reshape(x.shape[0], x.shape[1] // head_size, head_size)
        return api.jitted_embedding(heads, rows, table, interleaved, sources).reshape(x.shape)

    return turned("query", query), turned("key", key)


def _is_interleaved(rotary_mode: Any) -> bool:
    return checks.choice("rotary_mode", rotary_mode, "half", "interleave") == "interleave"


@ascend_operator
def npu_apply_rotary_pos_emb(
    query: Written,
    key: Written,
    cos: Tensor,
    sin: Tensor,
    layout: str = "BSND",
    rotary_mode: str = "half",
) -> tuple[Written, Written]:
    """Turns the queries and the keys, **in place**.

    In JAX: `npujax.rotary_mul`.

    Args:
        query: In `layout`.
        key: The same, with any number of heads.
        cos: In that layout, with 1 for `N`. All four have one dtype.
        sin: Like `cos`.
        layout: "BSND", "SBND", "BNSD" or "TND". "BSH" means "BSND", and also has four axes.
        rotary_mode: "half" or "interleave".

    Returns:
        `(query, key)`.

    Raises:
        ValueError: A shape or an option is wrong, or an array that it writes is read-only.
        TypeError: A dtype is wrong.
        NotImplementedError: `rotary_mode="quarter"`, and a `cos` that is shorter than a head.

    Examples:
        >>> import numpy as np
        >>> query, key, ones = np.array([[[1.0, 2.0]]]), np.zeros((1, 1, 2)), np.ones((1, 1, 2))
        >>> _ = npu_apply_rotary_pos_emb(query, key, 0 * ones, ones, "TND")
        >>> print(query)
        [[[-2.  1.]]]
    """
    if isinstance(rotary_mode, str) and rotary_mode == "quarter":
        raise NotImplementedError("rotary_mode='quarter' is not implemented")
    interleaved = _is_interleaved(rotary_mode)
    layout = checks.choice("layout", layout, "BSND", "SBND", "BNSD", "TND", "BSH")
    layout = "BSND" if layout == "BSH" else layout
    targets = {"query": query, "key": key}
    out.check_writable(**targets)
    *arrays, cos, sin = read(query, key, cos, sin)
    checks.alike(cos=cos, sin=sin)
    checks.same_dtype("sin", sin, "cos", cos)
    checks.rank("cos", cos, *layout)
    if cos.shape[layout.index("N")] != 1:
        raise ValueError(f"cos must have 1 for N under layout {layout}, got {cos.shape}")
    for name, x in zip(targets, arrays, strict=True):
        checks.floats(**{name: x})
        checks.rank(name, x, *layout)
        if cos.shape[-1] < x.shape[-1]:
            raise NotImplementedError(f"a cos that is shorter than {name} is not implemented")
        rotary.check_inputs(**{name: x}, cos=cos, sin=sin)
        checks.same_dtype(name, x, "cos", cos)
    turned = [rotary.jitted_rotary_mul(x, cos, sin, interleaved) for x in arrays]
    new_query, new_key = out.write(targets, turned)
    return new_query, new_key


@ascend_operator
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> jax.Array:
    """Puts the even values before the odd ones, turns the two halves, and leaves them so.

    It is **not** the interleaved form of `rotary_mul`. In JAX: `npujax.rotary_mul`.

    Args:
        x: `[B, N, S, D]`.
        cos: `[B, 1, S, D]`, where `S` may be 1.
        sin: Like `cos`.

    Returns:
        An array like `x`.

    Raises:
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, ones = jnp.arange(1.0, 5).reshape(1, 1, 1, 4), jnp.ones((1, 1, 1, 4))
        >>> print(npu_interleave_rope(x, 0 * ones, ones).ravel())
        [-2. -4.  1.  3.]
    """
    x, cos, sin = read(x, cos, sin)
    rotary.check_inputs(x=x, cos=cos, sin=sin)
    checks.rank("x", x, "B", "N", "S", "D")
    return _unzipped_and_turned(x, cos, sin)


@jax.jit
def _unzipped_and_turned(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    unzipped = jnp.concatenate([x[..., ::2], x[..., 1::2]], -1)
    return rotary.jitted_rotary_mul(unzipped, cos, sin, False)


@ascend_operator
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Written,
    ckv_cache: Written,
    *,
    k_rope_scale: None = None,
    c_kv_scale: None = None,
    k_rope_offset: None = None,
    c_kv_offset: None = None,
    v: None = None,
    epsilon: Number = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Written, Written, jax.Array, jax.Array]:
    """For latent attention: normalizes one part of `kv`, turns the other, and caches both.

    In JAX: `npujax.rms_norm`, `npujax.rotary_mul` and `npujax.write_pages`.

    Args:
        kv: `[B, 1, S, C + R]`. `c_kv` is the RMSNorm of the first `C` values, and `k_rope` is
            `npu_interleave_rope` of the last `R`.
        gamma: `[C]`.
        cos: `[B, 1, S, R]`.
        sin: Like `cos`.
        index: `[B * S]` slots for a paged cache, and otherwise `[B, S]` rows. A negative one is
            skipped.
        k_cache: Where `k_rope` goes. It comes **first**, though its values come last.
        ckv_cache: Where `c_kv` goes.
        epsilon: RMSNorm's.
        cache_mode: "PA" or "PA_BNSD" for caches of `[P, page, 1, width]`, and "Norm" for
            `[B, 1, L, width]`.
        is_output_kv: Whether the last two results are wanted. Without it, and under "Norm", they
            are zeros.

    Returns:
        `(k_cache, ckv_cache, k_rope, c_kv)`.

    Raises:
        IndexError: A concrete index is past the end of the cache.
        ValueError: A shape or an option is wrong, or a cache is read-only.
        TypeError: A dtype is wrong.
        NotImplementedError: Another `cache_mode`, `v`, `k_rope_scale`, `c_kv_scale`,
            `k_rope_offset`, `c_kv_offset`.

    Examples:
        >>> import numpy as np
        >>> kv, ones = np.array([[[[-3.0, 1.0, 2.0]]]]), np.ones((1, 1, 1, 2))
        >>> caches = np.zeros((1, 1, 2, 2)), np.zeros((1, 1, 2, 1))
        >>> _ = npu_kv_rmsnorm_rope_cache(kv, np.ones(1), ones, 0 * ones, [[1]], *caches, epsilon=0)
        >>> print(caches[0].ravel(), caches[1].ravel())
        [0. 0. 1. 2.] [ 0. -1.]
    """
    out_of_scope(
        k_rope_scale=k_rope_scale,
        c_kv_scale=c_kv_scale,
        k_rope_offset=k_rope_offset,
        c_kv_offset=c_kv_offset,
        v=v,
    )
    kv, gamma, cos, sin, index = read(kv, gamma, cos, sin, index)
    k_rope, c_kv = _latent_parts(kv, gamma, cos, sin, epsilon)
    shown = _shown(k_rope, c_kv, cache_mode, is_output_kv)
    to_rows = _paged_rows if _is_paged(cache_mode) else _rows_by_sequence
    new_k_cache, new_ckv_cache = in_place.write(
        k_cache=to_rows("k_cache", k_cache, index, k_rope),
        ckv_cache=to_rows("ckv_cache", ckv_cache, index, c_kv),
    )
    return new_k_cache, new_ckv_cache, *shown


def latent_results(
    kv: Any,
    gamma: Any,
    cos: Any,
    sin: Any,
    epsilon: Any,
    cache_mode: Any,
    is_output_kv: Any,
) -> tuple[jax.Array, jax.Array]:
    """The last two results of `npu_kv_rmsnorm_rope_cache`, with nothing written."""
    return _shown(*_latent_parts(kv, gamma, cos, sin, epsilon), cache_mode, is_output_kv)


def _is_paged(cache_mode: Any) -> bool:
    if isinstance(cache_mode, str) and cache_mode in ("PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"):
        raise NotImplementedError(f"cache_mode={cache_mode!r} is not implemented")
    return checks.choice("cache_mode", cache_mode, "Norm", "PA", "PA_BNSD") != "Norm"


def _shown(k_rope: Any, c_kv: Any, cache_mode: Any, is_output_kv: Any) -> tuple[Any, Any]:
    if checks.flag("is_output_kv", is_output_kv) and _is_paged(cache_mode):
        return k_rope, c_kv
    return jnp.zeros_like(k_rope), jnp.zeros_like(c_kv)


def _latent_parts(kv: Any, gamma: Any, cos: Any, sin: Any, epsilon: Any) -> tuple[Any, Any]:
    checks.floats(kv=kv, gamma=gamma, cos=cos)
    checks.rank("kv", kv, "B", "1", "S", "C + R")
    checks.rank("gamma", gamma, "C")
    checks.rank("cos", cos, "B", "1", "S", "R")
    expected = kv.shape[0], 1, kv.shape[2], len(gamma) + cos.shape[3]
    checks.shape("kv", kv, expected, "[B, 1, S, C + R]", gamma=gamma, cos=cos)
    latent, rope = kv[..., : len(gamma)], kv[..., len(gamma) :]
    rotary.check_inputs(kv=rope, cos=cos, sin=sin)
    return _unzipped_and_turned(rope, cos, sin), rms_norm(latent, gamma, epsilon=epsilon)


def _paged_rows(name: str, target: Written, index: Any, values: jax.Array) -> in_place.Rows:
    cache = in_place.described(name, target)
    batch, _, length, width = values.shape
    checks.shape(name, cache, (*cache.shape[:2], 1, width), "[P, page, 1, width]")
    checks.same_dtype(name, cache, "kv", values)
    slots = checked_slots("index", index, name, cache.shape[0] * cache.shape[1])
    checks.shape("index", slots, (batch * length,), "[B * S]")
    return in_place.Rows(target, slots, values.reshape(batch * length, 1, width))


def _rows_by_sequence(name: str, target: Written, index: Any, values: jax.Array) -> in_place.Rows:
    cache = in_place.described(name, target)
    batch, _, length, width = values.shape
    checks.rank(name, cache, "B", "1", "L", "width")
    room = cache.shape[2]
    checks.shape(name, cache, (batch, 1, room, width), "[B, 1, L, width]")
    checks.same_dtype(name, cache, "kv", values)
    rows = checked_slots("index", index, f"a sequence of {name}", room)
    checks.shape("index", rows, (batch, length), "[B, S]")
    first_slots = room * np.arange(batch, dtype=np.int32)[:, None]
    slots = in_place.numpy_or_jax(rows).where((rows >= 0) & (rows < room), first_slots + rows, -1)
    return in_place.Rows(target, slots.ravel(), values.reshape(batch * length, width))


def _mrope_limits(query: Any) -> None:
    """The tensors are float16, bfloat16 or float32."""
    card.floats(query=query)


def _mrope_padding(positions: Any, query: Any) -> Padding:
    tokens = Varying(query.shape[:1])
    rows: dict[str, Layout] = {"query": (tokens,), "key": (tokens,)}
    return Padding(rows | {"positions": (None, tokens)[-positions.ndim :]}, rows)


def _apply_limits(query: Any) -> None:
    """The tensors are float16, bfloat16 or float32. Before the 950 it warns unless the mode is
    "half", the layout is `BSND` or `TND`, and `D` is 64 or 128.
    """
    card.floats(query=query)


def _apply_needs_950(query: Any, layout: str, rotary_mode: str) -> Iterator[str]:
    if rotary_mode == "interleave":
        yield "rotary_mode='interleave'"
    if layout in ("SBND", "BNSD"):
        yield f"layout={layout!r}"
    if query.ndim > 0 and query.shape[-1] not in (64, 128):
        yield "a D other than 64 or 128"


def _interleave_limits(x: Any, cos: Any, sin: Any) -> None:
    """The tensors are all float16 or all bfloat16, and `D` is 64."""
    card.halves(x=x, cos=cos, sin=sin)
    card.ranks(4, x=x)
    card.require(x.shape[3] == 64, "D must be 64", x.shape[3])


def _latent_limits(kv: Any, gamma: Any, cos: Any, sin: Any, index: Any) -> None:
    """The floats are all float16 or all bfloat16, `index` is int64, `C` is 512 and `R` is 64."""
    card.halves(kv=kv, gamma=gamma, cos=cos, sin=sin)
    card.dtypes("int64", index=index)
    card.shape("gamma", gamma, 512)
    card.ranks(4, cos=cos)
    card.require(cos.shape[3] == 64, "R must be 64", cos.shape[3])


def _by_batch(x: Any, *results: str, fills: dict[str, float] | None = None) -> Padding | None:
    """Servers give each token a row of the batch."""
    if x.ndim != 4 or x.shape[2] != 1:
        return None
    arguments = "x", "kv", "cos", "sin", "index"
    return by_token(x.shape[:1], arguments=arguments, results=results, fills=fills)


def _interleave_padding(x: Any) -> Padding | None:
    return _by_batch(x, "y")


def _latent_padding(kv: Any, cache_mode: str) -> Padding | None:
    fills = {"kv": 1.0, "index": -1}
    return None if cache_mode == "Norm" else _by_batch(kv, "k_rope", "c_kv", fills=fills)


OPERATORS = [
    Operator(
        npu_mrope,
        Schema(["query", "key"]),
        CardRules(_mrope_limits),
        Execution(_mrope_padding),
        NO_BACKWARD,
    ),
    Operator(
        npu_apply_rotary_pos_emb,
        Schema(),
        CardRules(_apply_limits, needs_950=_apply_needs_950),
        autograd=NO_BACKWARD,
    ),
    Operator(
        npu_interleave_rope,
        Schema(["y"]),
        CardRules(_interleave_limits),
        Execution(_interleave_padding),
        NO_BACKWARD,
    ),
    Operator(
        npu_kv_rmsnorm_rope_cache,
        Schema(["k_rope", "c_kv"]),
        CardRules(_latent_limits),
        Execution(_latent_padding, computes=latent_results),
        NO_BACKWARD,
    ),
]
