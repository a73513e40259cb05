"""Translates Ascend's fused attention, forward and backward, to npujax's."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from npujax._ascend.attention.arguments import FusionArguments, TrueSizes
from npujax._ascend.attention.layout import Layout, layout_of
from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import (
    are_both_given,
    between_ends,
    none_if_empty,
    out_of_scope,
)
from npujax._core import checks
from npujax._core.spoiling import spoiled
from npujax._ops.attention import api, core, dropout
from npujax._ops.attention.known import Band, Known, Window, dense_window, known_of
from npujax._ops.attention.operands import Inputs, Results, logits_shape
from npujax._ops.attention.spans import Pattern, band_array

COMPRESSED_MASK = 2048, 2048


class Arrays(NamedTuple):
    """What has a gradient, in the caller's layout."""

    query: Any
    key: Any
    value: Any
    pse: Any
    query_rope: Any
    key_rope: Any
    sink: Any


class _Static(NamedTuple):
    layout: Layout
    scales_pse: bool
    known: Known


class _Call(NamedTuple):
    static: _Static
    arrays: Arrays
    scale: Any
    pattern: Pattern  # Its mask is still Ascend's, in which true hides.
    logits_shape: tuple[int, ...]
    true_sizes: TrueSizes | None


def forward(given: FusionArguments) -> tuple[Any, ...]:
    call = _checked(given)
    numels = _count_logits(call)
    seed, offset = _seed_and_offset(given)
    is_seeded = given.has_traced_seed or seed != 0 or isinstance(given.seed, card.DrawnSeed)
    bits, keep_prob = given.dropout_mask, _keep_prob(given)
    if bits is not None:
        _check_dropout_mask(bits, numels)
    elif not is_seeded and keep_prob < 1:
        raise ValueError(f"a keep_prob of {keep_prob} needs a nonzero seed, or a dropout_mask")
    pattern = _with_dropout(call, keep_prob, seed, offset, bits)
    return *_forward(call.static, call.arrays, call.scale, pattern), seed, offset, numels


def backward(given: FusionArguments) -> tuple[Any, ...]:
    dquery, dkey, dvalue, dpse, _, _, dsink = backward_v2(given)
    return dquery, dkey, dvalue, dpse, dsink


def backward_v2(given: FusionArguments) -> tuple[Any, ...]:
    *others, dsink = gradients(given)
    return *others, jnp.zeros(0, jnp.float32) if dsink is None else dsink


def gradients(given: FusionArguments) -> Arrays:
    call = _checked(given)
    seed, offset = _seed_and_offset(given)
    pattern = _with_dropout(call, _keep_prob(given), seed, offset, given.dropout_mask)
    saved: dict[str, Any] = {
        "attention_in": given.attention_in,
        "softmax_max": given.softmax_max,
        "softmax_sum": given.softmax_sum,
        "dy": given.dy,
    }
    for name, array in saved.items():
        if array is None:
            raise ValueError(f"{name} is required: the backward pass uses it, and does not redo it")
    checks.floats(**saved)
    layout, (query, _, value, *_) = call.static.layout, call.arrays
    batch, _, queries, _ = call.logits_shape
    out_shape = (*query.shape[:-1], value.shape[-1])
    if "H" in layout.name:
        out_shape = (*query.shape[:-1], value.shape[-1] // layout.key_heads * layout.heads)
    for name in ("dy", "attention_in"):
        checks.shape(name, saved[name], out_shape, "the result's", query=query, value=value)
        checks.same_dtype(name, saved[name], "query", query)
    for name in ("softmax_max", "softmax_sum"):
        checks.shape(name, saved[name], layout.statistics_shape(batch, queries), "", query=query)
    return _backward(call.static, call.arrays, call.scale, pattern, *saved.values())


def check(given: FusionArguments) -> None:
    """Raises what `forward` or `backward` would for the sizes that the stand-in pads."""
    call = _checked(given)
    if given.dropout_mask is not None:
        _check_dropout_mask(given.dropout_mask, _count_logits(call))


def _checked(given: FusionArguments) -> _Call:
    out_of_scope(
        padding_mask=given.padding_mask,
        prefix=given.prefix,
        q_start_idx=given.q_start_idx,
        kv_start_idx=given.kv_start_idx,
    )
    mode = checks.whole("sparse_mode", given.sparse_mode, 0, 8)
    pse_type = checks.whole("pse_type", given.pse_type, 0, 3)
    for name, value, most in (("sparse_mode", mode, 4), ("pse_type", pse_type, 1)):
        if value > most:
            raise NotImplementedError(f"{name}={value} is not implemented, only 0 to {most}")

    arrays = Arrays(*(getattr(given, name) for name in Arrays._fields))
    main = {"query": arrays.query, "key": arrays.key, "value": arrays.value}
    checks.floats(**main)
    layout = layout_of(given.input_layout, given.head_num, given.softmax_layout, **main)
    query = _standard("query", arrays, layout)
    key, value = _standard("key", arrays, layout), _standard("value", arrays, layout)
    api.check_head_shapes(query, key, value, "B", "S")
    _check_ropes(arrays, layout)
    shape = logits_shape(query, key)
    _check_pse(arrays.pse, layout, shape)
    scale = checks.number(given.name_of("scale"), given.scale)
    scale = api.checked_inputs(query, key, value, arrays.pse, arrays.sink, scale).scale

    lengths = _lengths(given, layout, shape)
    mask = _mask(given.atten_mask, mode, shape, lengths)
    band = _band(given, mode)
    pattern = Pattern(band_array(band), mask, *lengths)
    if sizes := given.true_sizes:
        pattern = pattern._replace(counts=np.array([sizes.queries, sizes.keys], np.int32))
    static = _Static(layout, pse_type == 1, known_of(_window(given, band, shape, lengths), scale))
    return _Call(static, arrays, scale, pattern, shape, given.true_sizes)


def _heads_of(name: str, layout: Layout) -> int:
    return layout.heads if name.startswith("query") else layout.key_heads


def _standard(name: str, arrays: Arrays, layout: Layout) -> Any:
    """The shape and dtype of that array as `[B, S, N, D]`."""
    array = getattr(arrays, name)
    checks.same_dtype(name, array, "query", arrays.query)
    return ShapeDtypeStruct(
        layout.standard_shape(array.shape, _heads_of(name, layout)), array.dtype
    )


def _check_ropes(arrays: Arrays, layout: Layout) -> None:
    if not are_both_given(query_rope=arrays.query_rope, key_rope=arrays.key_rope):
        return
    checks.floats(query_rope=arrays.query_rope, key_rope=arrays.key_rope)
    checks.rank("query_rope", arrays.query_rope, *layout.name)
    width = _standard("query_rope", arrays, layout).shape[-1]
    for name, joined_to in (("query_rope", arrays.query), ("key_rope", arrays.key)):
        rope = getattr(arrays, name)
        last = width * _heads_of(name, layout) if "H" in layout.name else width
        checks.shape(name, rope, (*joined_to.shape[:-1], last), "one width for both ropes")
        checks.same_dtype(name, rope, "query", arrays.query)


def _check_pse(pse: Any, layout: Layout, shape: tuple[int, ...]) -> None:
    if pse is None:
        return
    if layout.name == "TND":
        raise NotImplementedError("pse with input_layout TND is not implemented")
    checks.floats(pse=pse)
    batch, heads, queries, keys = shape
    if pse.ndim == 4 and pse.shape[2] == 1024 < queries:
        raise NotImplementedError("a pse that is cut to its last 1024 rows is not implemented")
    if pse.shape not in [(b, heads, q, keys) for b in (batch, 1) for q in (queries, 1)]:
        raise ValueError(
            f"pse must have shape {shape} ([B, N, Sq, Sk], of query and key), where B and Sq may be"
            f" 1, got {pse.shape}"
        )


def _lengths(given: FusionArguments, layout: Layout, shape: tuple[int, ...]) -> tuple[Any, Any]:
    given_ends = {
        "actual_seq_qlen": none_if_empty(given.actual_seq_qlen),
        "actual_seq_kvlen": none_if_empty(given.actual_seq_kvlen),
    }
    names = list(given_ends)
    for name in names:
        if (given_ends[name] is None) == (layout.name == "TND"):
            raise ValueError(f"{name} must be given with input_layout TND, and with no other")
    if layout.name != "TND":
        return None, None
    all_ends = [checks.naturals(name, given_ends[name]) for name in names]
    checks.rank(names[0], all_ends[0], "B")
    checks.shape(names[1], all_ends[1], all_ends[0].shape, f"that of {names[0]}")
    lengths = []
    for name, ends, rows, of in zip(names, all_ends, shape[2:], ("query", "key"), strict=True):
        # Trailing zeros are unused entries, and become empty sequences.
        xp: Any = jnp if checks.is_traced(ends) else np
        ends = xp.asarray(ends)
        is_unused = xp.cumsum(ends[::-1] != 0)[::-1] == 0
        ends = xp.where(is_unused, ends.max(initial=0), ends)
        lengths.append(checks.lengths(name, between_ends(name, ends), rows, of))
    return lengths[0], lengths[1]


def _mask(mask: Any, mode: int, shape: tuple[int, ...], lengths: tuple[Any, Any]) -> Any:
    if mask is None:
        return None
    checks.booleans("atten_mask", mask, np.uint8)
    batch, heads, *matrix = shape
    if mode >= 2:
        checks.shape("atten_mask", mask, COMPRESSED_MASK, f"compressed, for sparse_mode {mode}")
        return None
    if lengths[0] is not None:
        api.check_corner("atten_mask", mask, *lengths)
    elif mask.shape not in [(*lead, *matrix) for lead in ((), (1, 1), (batch, 1), (batch, heads))]:
        raise ValueError(
            f"atten_mask must be [Sq, Sk], [1, 1, Sq, Sk], [B, 1, Sq, Sk] or [B, N, Sq, Sk], which"
            f" is {shape} for this query and key, in sparse_mode {mode}; got {mask.shape}"
        )
    return mask


def _band(given: FusionArguments, mode: int) -> Band:
    names = given.name_of("pre_tokens"), given.name_of("next_tokens")
    before, after = map(checks.whole, names, (given.pre_tokens, given.next_tokens))
    if given.atten_mask is None or mode == 1:
        return Band()
    if mode in (2, 3):
        return Band(None, 0, mode == 3)
    if before + after < 0:
        raise ValueError(f"{' + '.join(names)} must not be negative, got {before} + {after}")
    return Band(before, after, mode == 4)


def _window(
    given: FusionArguments, band: Band, shape: tuple[int, ...], lengths: tuple[Any, Any]
) -> Window:
    """Callers give their longest sequence as a limit, and a new one must compile nothing."""
    query_lengths, key_lengths = lengths
    if given.true_sizes:
        return Window()
    if query_lengths is None:
        return dense_window(band, *shape[2:])
    are_alike = given.actual_seq_qlen is given.actual_seq_kvlen and shape[2] == shape[3]
    if not (are_alike or any(map(checks.is_traced, lengths))):
        are_alike = np.array_equal(query_lengths, key_lengths)
    return Window(right=0) if are_alike and band.right == 0 else Window()


def _count_logits(call: _Call) -> Any:
    query_lengths, key_lengths = call.pattern.query_lengths, call.pattern.key_lengths
    if call.true_sizes:
        return call.static.layout.heads * math.prod(call.true_sizes)
    if query_lengths is None:
        return math.prod(call.logits_shape)
    if checks.is_traced(query_lengths) or checks.is_traced(key_lengths):
        return call.static.layout.heads * jnp.sum(query_lengths * key_lengths, dtype=int)
    return call.static.layout.heads * int(query_lengths.astype(np.int64) @ key_lengths)


def _seed_and_offset(given: FusionArguments) -> tuple[int, int]:
    if given.has_traced_seed:
        return given.seed, given.offset
    most = 2**64 - 1
    return checks.whole("seed", given.seed, most=most), checks.whole(
        "offset", given.offset, most=most
    )


def _keep_prob(given: FusionArguments) -> float:
    keep_prob = checks.static_number("keep_prob", given.keep_prob)
    if not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, got {keep_prob}")
    return keep_prob


def _check_dropout_mask(bits: Any, numels: Any) -> None:
    bits = checks.integers("dropout_mask", bits)
    if bits.dtype != np.uint8:
        raise TypeError(f"dropout_mask must have dtype uint8, got {bits.dtype}")
    checks.rank("dropout_mask", bits, "bytes")
    if checks.is_static(numels) and not numels <= min(8 * bits.size, 2**32):
        raise ValueError(
            f"dropout_mask must have a bit for each of the {numels} weights, which must be at most"
            f" 2^32, got {bits.size} bytes"
        )


def _with_dropout(call: _Call, keep_prob: float, seed: int, offset: int, bits: Any) -> Pattern:
    if keep_prob == 1:
        return call.pattern
    if bits is not None:
        source = {"bits": bits}
    elif isinstance(seed, jax.Array):
        source = {"key": jnp.array([seed, offset]).astype(jnp.int32)}
    else:
        source = {"key": dropout.key_from_seed(seed, offset)}
    pattern = call.pattern._replace(stream=dropout.stream(keep_prob, call.scale.dtype, **source))
    if bits is not None and checks.is_traced(numels := _count_logits(call)):
        has_too_few_bits = (numels + 7) // 8 > bits.size
        return pattern._replace(query_lengths=spoiled(pattern.query_lengths, has_too_few_bits))
    return pattern


def _inputs(static: _Static, scale: jax.Array, arrays: Arrays) -> Inputs:
    def standard(name: str) -> jax.Array:
        return static.layout.to_standard(getattr(arrays, name), _heads_of(name, static.layout))

    query, key, bias = standard("query"), standard("key"), arrays.pse
    if arrays.query_rope is not None:
        query = jnp.concatenate([query, standard("query_rope")], -1)
        key = jnp.concatenate([key, standard("key_rope")], -1)
    if bias is not None and static.scales_pse:
        bias = scale * bias.astype(scale.dtype)
    return Inputs(query, key, standard("value"), bias, arrays.sink, scale)


def _showing(pattern: Pattern) -> Pattern:
    return pattern if pattern.mask is None else pattern._replace(mask=~pattern.mask.astype(bool))


@partial(jax.jit, static_argnums=0)
def _forward(static: _Static, arrays: Arrays, scale: jax.Array, pattern: Pattern) -> tuple:
    inputs = _inputs(static, scale, arrays)
    results = core.attend(inputs, _showing(pattern), static.known)
    out, largest, total, _ = core.with_true_largest(
        inputs, _showing(pattern), results, static.known
    )
    total = jnp.where(total == 0, jnp.finfo(total.dtype).max, total)
    statistics = (static.layout.from_statistics(a, pattern.query_lengths) for a in (largest, total))
    return static.layout.from_standard(out), *statistics, jnp.zeros(0, out.dtype)


@partial(jax.jit, static_argnums=0)
def _backward(
    static: _Static,
    arrays: Arrays,
    scale: jax.Array,
    pattern: Pattern,
    out: jax.Array,
    largest: jax.Array,
    total: jax.Array,
    dy: jax.Array,
) -> Arrays:
    layout, lengths = static.layout, pattern.query_lengths
    inputs, pull = jax.vjp(partial(_inputs, static, scale), arrays)
    statistics = (layout.to_statistics(a, lengths).astype(scale.dtype) for a in (largest, total))
    results = Results(layout.to_standard(out, layout.heads), *statistics)
    dout = layout.to_standard(dy, layout.heads)
    (darrays,) = pull(core.gradients(inputs, _showing(pattern), results, dout, static.known))
    return darrays
