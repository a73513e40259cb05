"""The caches' operators for the stand-in: the card's limits, and tiled formats."""

from functools import partial
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.kv_cache import caches as ascend

_TILED = 29  # FRACTAL_NZ


def _slot_limits(slot_indices: Any = None, slot_mapping: Any = None, **_: Any) -> None:
    """The slots are int32 or int64."""
    card.dtypes("int32", "int64", slot_indices=slot_indices, slot_mapping=slot_mapping)


def _index_limits(indices: Any, **_: Any) -> None:
    """The indices are int32 or int64."""
    card.dtypes("int32", "int64", indices=indices)


def _is_tiled(key_cache: int, value_cache: int, **_: int) -> dict[str, Any]:
    if (key_cache == _TILED) != (value_cache == _TILED):
        raise RuntimeError("key_cache and value_cache must both be in format 29, or neither")
    return {"is_tiled": key_cache == _TILED}


def _reshape_and_cache(slot_indices: Any, **others: Any) -> Any:
    return ascend.write_both(slots_name="slot_indices", slots=slot_indices, **others)


def _refuse_tiles(key_cache: int, value_cache: int, **_: int) -> dict[str, Any]:
    if _TILED in (key_cache, value_cache):
        raise NotImplementedError("gathering from a cache in format 29 is not implemented")
    return {}


_writing = partial(card.Operator, returns_none=True, differentiable=0)
OPERATORS = [
    _writing(
        ascend._npu_reshape_and_cache,
        namespace="atb",
        limits=_slot_limits,
        from_formats=_is_tiled,
        computes=_reshape_and_cache,
    ),
    _writing(ascend.npu_scatter_pa_kv_cache, limits=_slot_limits),
    _writing(ascend.npu_gather_pa_kv_cache, from_formats=_refuse_tiles),
    card.Operator(ascend.npu_scatter_nd_update_, differentiable=0, limits=_index_limits),
    card.Operator(ascend.npu_scatter_nd_update, "Tensor y", differentiable=0, limits=_index_limits),
]
