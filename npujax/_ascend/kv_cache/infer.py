"""Checks the arguments of Ascend's attention for inference. `routes.py` then computes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct

from npujax._ascend.attention.fusion import COMPRESSED_MASK
from npujax._ascend.common.ascend_checks import (
    are_both_given,
    between_ends,
    none_if_empty,
    out_of_scope,
    require_mode,
)
from npujax._ascend.common.out import Tensor, read
from npujax._ascend.kv_cache import antiquant, layouts, routes, sequences
from npujax._ascend.kv_cache.layouts import Axes
from npujax._ascend.quantization import nibbles
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention.known import Band, Window, known_of
from npujax._ops.attention.spans import Pattern, band_array
from npujax._ops.kv_cache import pages


@dataclass(frozen=True)
class Arguments:
    """Under the names of `npu_fused_infer_attention_score`, which describes them."""

    query: Tensor
    key: Tensor
    value: Tensor
    input_layout: str
    num_heads: int
    num_key_value_heads: int
    scale: Number
    pse_shift: Tensor | None = None
    atten_mask: Tensor | None = None
    actual_seq_lengths: Sequence[int] | Tensor | None = None
    actual_seq_lengths_kv: Sequence[int] | Tensor | None = None
    block_table: Tensor | None = None
    block_size: int = 0
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    learnable_sink: Tensor | None = None
    pre_tokens: int = 2**31 - 1
    next_tokens: int = 2**31 - 1
    sparse_mode: int = 0
    scales: tuple[antiquant.Given, antiquant.Given] | None = None  # Of the keys and the values.
    has_plain_lengths: bool = False  # Even where the sequences are packed.
    is_for_prompts: bool = False  # Then a single query is not taken for a step of decoding.
    callers_names: Mapping[str, str] = field(default_factory=dict)

    def name_of(self, field_name: str) -> str:
        """What the caller calls that field, for an error's message."""
        return self.callers_names.get(field_name, field_name)


def attend(given: Arguments, wants_lse: bool = False) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`, in Ascend's layouts. `lse` is empty unless it is wanted."""
    arrays = routes.Arrays(*read(*(getattr(given, name) for name in routes.Arrays._fields)))
    query_axes, key_axes, out_axes = _axes(given)
    query, key, value = _standard_shapes(given, arrays, query_axes, key_axes)
    is_packed = query.ndim == 3
    is_one_query = not is_packed and query.shape[1] == 1
    ignores_band = is_one_query and arrays.query_rope is None and not given.is_for_prompts
    if ignores_band:
        _listed(given.name_of("actual_seq_lengths"), given.actual_seq_lengths)  # For its type.
        given = replace(given, actual_seq_lengths=None)
    query_lengths, key_lengths = _lengths(given, query, key)
    table = _table(given, key, key_lengths)

    batch = len(query_lengths) if is_packed else query.shape[0]
    mask, band = _mask_and_band(given, batch, is_one_query, ignores_band)
    bias = _bias(given, batch, query_axes.heads)
    scales = _scales(given, batch, key, value)
    pattern = Pattern(band_array(band), mask, query_lengths, key_lengths)

    if arrays.learnable_sink is not None:
        checks.floats(learnable_sink=arrays.learnable_sink)
        checks.shape("learnable_sink", arrays.learnable_sink, (query_axes.heads,), "[N]")
    number = checks.number(given.name_of("scale"), given.scale)
    scale = checks.narrow(number, checks.compute_dtype(query, bias, arrays.learnable_sink))
    operands = routes.Operands(arrays, scale, pattern, bias, table, scales)
    room = _room(given, query, key, operands)
    route = routes.choose(operands, key_axes, band)
    plan = routes.Plan(
        route,
        query_axes,
        key_axes,
        out_axes,
        room if route is routes.side_by_side else (0, 0),
        known_of(Window(), scale),
        wants_lse,
    )
    return routes.run(plan, _in_few_shapes(plan, operands, is_packed, key.shape[1]))


def _room(given: Arguments, query: Any, key: Any, operands: routes.Operands) -> tuple[int, int]:
    """The most queries and keys of a sequence. Masks, biases and scales must cover those."""
    pattern, table = operands.pattern, operands.table
    most_queries, most_keys = query.shape[-3], key.shape[-3]
    if table is not None:
        most_keys *= sequences.pages_in_use(table, pattern.key_lengths, key.shape[1])
    for name, corner in (("atten_mask", pattern.mask), ("pse_shift", operands.bias)):
        if corner is not None:
            name, (rows, columns) = given.name_of(name), corner.shape[2:]
            most_queries = _covered(name, rows, "queries", pattern.query_lengths, most_queries)
            most_keys = _covered(name, columns, "keys", pattern.key_lengths, most_keys)
    for named, side in zip(given.scales or (), operands.scales or (), strict=True):
        if antiquant.is_by_token(side):
            tokens = side.scale.shape[1]
            most_keys = _covered(named.scale_name, tokens, "keys", pattern.key_lengths, most_keys)
    if query.ndim == 3:
        most_queries = sequences.room_for(pattern.query_lengths, most_queries)
    if query.ndim == 3 and table is None:
        most_keys = sequences.room_for(pattern.key_lengths, most_keys)
    return most_queries, most_keys


def _in_few_shapes(
    plan: routes.Plan, operands: routes.Operands, is_packed: bool, page_size: int
) -> routes.Operands:
    """The table's width and the number of sequences, rounded so that few programs compile."""
    pattern, table = operands.pattern, operands.table
    copies_no_page = routes.copies_no_page(plan, operands)
    if table is not None:
        free_pages = sequences.FREE_PAGES if copies_no_page else 0
        table = sequences.in_use(table, pattern.key_lengths, page_size, free_pages)
    if is_packed and (copies_no_page or plan.route is routes.packed):
        lengths = pattern.query_lengths, pattern.key_lengths
        query_lengths, key_lengths, table = sequences.with_empty_ones(*lengths, table)
        pattern = pattern._replace(query_lengths=query_lengths, key_lengths=key_lengths)
    return operands._replace(pattern=pattern, table=table)


def _axes(given: Arguments) -> tuple[Axes, Axes, Axes]:
    source, target = layouts.of_input_and_output(given.input_layout)
    heads = checks.count(given.name_of("num_heads"), given.num_heads)
    key_heads_name = given.name_of("num_key_value_heads")
    key_heads = checks.whole(key_heads_name, given.num_key_value_heads, 0) or heads
    if heads % key_heads != 0:
        raise ValueError(
            f"{key_heads_name} must divide {given.name_of('num_heads')}, {heads}, got {key_heads}"
        )
    key_letters = source
    if given.block_table is not None:
        checks.arrays(key=given.key)
        key_letters = layouts.OF_CACHES.get(given.key.ndim, "BNSD")
    return Axes(source, heads), Axes(key_letters, key_heads), Axes(target, heads)


def _standard_shapes(
    given: Arguments, arrays: routes.Arrays, query_axes: Axes, key_axes: Axes
) -> tuple[Any, Any, Any]:
    """Those of the query, the key and the value, once all five arrays are seen to fit."""
    _check_dtypes(given, arrays)

    def standard(name: str) -> Any:
        array, is_query = getattr(arrays, name), name.startswith("query")
        heads_name = given.name_of("num_heads" if is_query else "num_key_value_heads")
        *lead, width = (query_axes if is_query else key_axes).standard_shape(
            name, array, heads_name
        )
        per_item = nibbles.PER_WORD if array.dtype == np.int32 else 1
        return ShapeDtypeStruct((*lead, width * per_item), array.dtype)

    query, key, value = standard("query"), standard("key"), standard("value")
    why = "with the heads last but one"
    has_own_batch = given.block_table is not None or query.ndim == 3
    batch = key.shape[:1] if has_own_batch else query.shape[:1]
    checks.shape("key", key, (*batch, *key.shape[1:-1], query.shape[-1]), why, query=query)
    checks.shape("value", value, (*key.shape[:-1], value.shape[-1]), why, key=key)
    if are_both_given(query_rope=arrays.query_rope, key_rope=arrays.key_rope):
        query_rope, key_rope = standard("query_rope"), standard("key_rope")
        width = query_rope.shape[-1]
        checks.shape("query_rope", query_rope, (*query.shape[:-1], width), why, query=query)
        checks.shape("key_rope", key_rope, (*key.shape[:-1], width), why, query_rope=query_rope)
    return query, key, value


def _check_dtypes(given: Arguments, arrays: routes.Arrays) -> None:
    query, key, value = arrays[:3]
    checks.arrays(query=query, key=key, value=value)
    for name, array in {"query": query, "key": key}.items():
        if array.dtype.name.startswith("float8") or (name, array.dtype) == ("query", np.int8):
            raise NotImplementedError(f"a {name} of {array.dtype} is not implemented")
    floats = {name: array for name, array in arrays._asdict().items() if array is not None}
    floats.pop("learnable_sink", None)
    if key.dtype in antiquant.DTYPES:
        if given.scales is None:
            needed = given.callers_names.get("scales", "scales that this operator lacks")
            raise TypeError(f"a key of {key.dtype} is quantized, and needs {needed}")
        out_of_scope(**{"key_rope with a quantized key": arrays.key_rope})
        checks.same_dtype("value", floats.pop("value"), "key", floats.pop("key"))
    elif given.scales:
        scale_name = given.scales[0].scale_name
        raise TypeError(f"{scale_name} needs a key of int8 or int32, got {key.dtype}")
    checks.floats(**floats)
    for name, array in floats.items():
        checks.same_dtype(name, array, "query", query)


def _scales(given: Arguments, batch: int, key: Any, value: Any) -> Any:
    if given.scales is None:
        return None
    sides = zip(given.scales, (key, value), strict=True)
    return tuple(antiquant.checked(side, batch, *array.shape[-2:]) for side, array in sides)


def _lengths(given: Arguments, query: Any, key: Any) -> tuple[Any, Any]:
    """Plain counts of each sequence's queries and keys. None means that they fill their array."""
    query_name, key_name = map(given.name_of, ("actual_seq_lengths", "actual_seq_lengths_kv"))
    of_queries = _listed(query_name, given.actual_seq_lengths)
    of_keys = _listed(key_name, given.actual_seq_lengths_kv)
    is_paged = given.block_table is not None
    if is_paged and of_keys is None:
        raise ValueError(f"block_table needs {key_name}")
    if query.ndim == 4:
        batch = query.shape[0]
        if of_queries is not None:
            of_queries = _for_each_sequence(query_name, of_queries, batch)
            sequences.require_at_most(query_name, of_queries, query.shape[1], "query")
        if of_keys is not None:
            of_keys = _for_each_sequence(key_name, of_keys, batch)
        if of_keys is not None and not is_paged:
            sequences.require_at_most(key_name, of_keys, key.shape[1], "key")
        return of_queries, of_keys

    def of_packed(name: str, listed: Any, array: Any, of: str) -> Any:
        plain = listed if given.has_plain_lengths else between_ends(name, listed)
        return checks.lengths(name, plain, array.shape[0], of)

    if of_queries is None or of_keys is None:
        raise ValueError(f"input_layout {given.input_layout} needs {query_name} and {key_name}")
    checks.shape(key_name, of_keys, of_queries.shape, f"that of {query_name}")
    of_keys = of_keys if is_paged else of_packed(key_name, of_keys, key, "key")
    return of_packed(query_name, of_queries, query, "query"), of_keys


def _listed(name: str, lengths: Any) -> Any:
    if none_if_empty(lengths) is None:
        return None
    array = checks.naturals(name, *read(lengths))
    checks.rank(name, array, "B")
    return array


def _for_each_sequence(name: str, lengths: Any, batch: int) -> Any:
    if len(lengths) == 1:
        return lengths.repeat(batch)
    if len(lengths) < batch:
        raise ValueError(f"{name} must have one entry, or at least {batch}, got {len(lengths)}")
    return lengths[:batch]


def _table(given: Arguments, key: Any, key_lengths: Any) -> Any:
    block_size = checks.whole("block_size", given.block_size)
    if given.block_table is None:
        return None
    page_size = key.shape[1]
    if block_size not in (0, page_size):
        raise ValueError(
            f"block_size must be the {page_size} rows of a page of key, got {given.block_size}"
        )
    names = pages.TableNames("block_table", "key", given.name_of("actual_seq_lengths_kv"))
    (table,) = read(given.block_table)
    return pages.checked_table(names, table, key.shape[:2], key_lengths)


def _mask_and_band(
    given: Arguments, batch: int, is_one_query: bool, ignores_band: bool
) -> tuple[Any, Band]:
    """The mask has four axes, and true still hides."""
    mode = checks.whole("sparse_mode", given.sparse_mode)
    if not ignores_band:
        require_mode("sparse_mode", mode, 0, 1, 2, 3, 4)
    before = checks.whole("pre_tokens", given.pre_tokens)
    after = checks.whole("next_tokens", given.next_tokens)
    (mask,), name = read(given.atten_mask), given.name_of("atten_mask")
    if mask is None:
        return None, Band()
    checks.booleans(name, mask, np.int8, np.uint8)
    is_compressed = mask.shape in [(*ones, *COMPRESSED_MASK) for ones in ((), (1,), (1, 1))]
    if ignores_band:
        is_unused = mode >= 2 and is_compressed
        return None if is_unused else _full_mask(name, mask, batch, True), Band()
    if mode == 1:
        return _full_mask(name, mask, batch, is_one_query), Band()
    if mode in (0, 4) and before + after < 0:
        raise ValueError(f"pre_tokens + next_tokens must not be negative, got {before} + {after}")
    if mode == 0:
        return _full_mask(name, mask, batch, is_one_query), Band(before, after)
    if not is_compressed:
        raise ValueError(
            f"{name} must have shape {COMPRESSED_MASK} (compressed, for sparse_mode {mode}), got"
            f" {mask.shape}"
        )
    return None, Band(before, after, True) if mode == 4 else Band(None, 0, mode == 3)


def _full_mask(name: str, mask: Any, batch: int, is_one_query: bool) -> Any:
    shape = mask.shape
    if mask.ndim == 2:
        mask = mask[:, None] if is_one_query and len(mask) == batch else mask[None]
    if mask.ndim == 3:
        mask = mask[:, None]
    if mask.ndim != 4 or mask.shape[:2] not in ((1, 1), (batch, 1)):
        raise ValueError(
            f"{name} must be [Sq, Sk], [B, Sq, Sk] or [B, 1, Sq, Sk], where B is 1 or {batch}, or"
            f" [B, Sk] for one query; got {shape}"
        )
    return mask


def _bias(given: Arguments, batch: int, heads: int) -> Any:
    (bias,), name = read(given.pse_shift), given.name_of("pse_shift")
    if bias is not None:
        checks.floats(**{name: bias})
        checks.rank(name, bias, "B", "N", "Sq", "Sk")
        checks.broadcasts(name, bias, (batch, heads, *bias.shape[2:]), "[B, N, Sq, Sk]")
    return bias


def _covered(name: str, size: int, what: str, lengths: Any, most: int) -> int:
    """Each sequence reads the top left corner of that array, whose `size` must cover it."""
    if not checks.is_traced(lengths):
        longest = most if lengths is None else np.asarray(lengths).max(initial=0)
        if longest > size:
            raise ValueError(f"{name} must cover a sequence's {longest} {what}, got {size}")
    return min(most, size)
