"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.kv_cache import paged as api


def samples(size: Size) -> list[Sample]:
    pages, width = size.tokens // 4, size.width // 4
    table, lengths = size.integers(pages, 4, pages), size.lengths(4, 16 * pages)
    attend = partial(api.paged_attention, page_table=table, key_lengths=lengths)
    arrays = [size.normal(4, 6, width), *(size.normal(pages, 16, 2, width) for _ in range(2))]
    return [Sample("paged_attention", attend, arrays, has_gradients=False)]
