"""Plans the formula's blocks of queries, so that they skip the keys that a static window hides.

A loop's blocks must all take the same number of keys. Under a causal mask that number grows, so the
blocks are split into a few loops, each with its own.
"""

from itertools import pairwise
from typing import NamedTuple

from npujax._ops.attention.known import Window

# Four loops do 5/8 of the unmasked work under a causal mask. Each more takes longer to compile.
_MOST_LOOPS = 4


class Stage(NamedTuple):
    """Some consecutive blocks of `size` queries, from the query `first`."""

    first: int
    blocks: int
    size: int
    key_count: int  # Enough for the keys that any one of these blocks may see.


def stages(window: Window, queries: int, keys: int, block: int) -> list[Stage]:
    def key_count(first: int, size: int) -> int:
        begin = 0 if window.left is None else max(first - window.left, 0)
        end = keys if window.right is None else min(first + size + window.right, keys)
        return min(max(end - begin, 1), keys)

    whole_blocks, rest = divmod(queries, block)
    bounds = sorted({whole_blocks * loop // _MOST_LOOPS for loop in range(_MOST_LOOPS + 1)})
    planned: list[Stage] = []
    for start, stop in pairwise(bounds):
        most_keys = max(key_count(index * block, block) for index in range(start, stop))
        if planned and planned[-1].key_count == most_keys:
            planned[-1] = planned[-1]._replace(blocks=planned[-1].blocks + stop - start)
        else:
            planned.append(Stage(start * block, stop - start, block, most_keys))
    if rest or not planned:
        planned.append(Stage(queries - rest, 1, rest, key_count(queries - rest, rest)))
    return planned
