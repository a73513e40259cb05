"""`torch.embedding_renorm_` as Ascend has it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from npujax._ascend.common import card, out
from npujax._ascend.common.description import (
    CardRules,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Written, ascend_operator
from npujax._core import checks
from npujax._core.alignment import next_power_of_two
from npujax._core.checks import Indices, Number
from npujax._ops.renorm.api import check_table, embedding_renorm
from npujax._ops.renorm.passes import renorm_kernel


@ascend_operator
def embedding_renorm_(
    input: Written, indices: Indices, max_norm: Number, norm_type: float
) -> Written:
    """`torch.embedding_renorm_`: rescales rows of a table in place.

    In JAX: `npujax.embedding_renorm`. The other arguments are those of `npujax.embedding_renorm`.

    Args:
        input: The table, which is treated as the Adam operators treat `out`. Of a NumPy one, only
            the rows that change are written.

    Returns:
        The table.

    Raises:
        IndexError: A concrete index is out of range.
        ValueError: `input` is not 2-D, or is read-only.
        TypeError: A dtype is wrong, `input` is a NumPy array under `jit`, or it is a `jax.Array`
            and the result is thrown away.

    Examples:
        >>> import numpy as np
        >>> table = np.array([[3.0, 4.0]])
        >>> _ = embedding_renorm_(table, [0], 1, 2)
        >>> print(table.round(4))
        [[0.6 0.8]]
    """
    out.check_writable(input=input)
    table, ids = out.read(input, indices)
    check_table("input", table)
    ids = checks.indices(ids, table.shape[0])
    if not isinstance(input, np.ndarray) or checks.is_traced(ids):
        (result,) = out.write({"input": input}, [embedding_renorm(table, ids, max_norm, norm_type)])
        return result

    limit = checks.narrow(checks.number("max_norm", max_norm), checks.compute_dtype(table))
    run = out.host_runner([input], [ids, limit])
    if run is None:
        _renorm_through_jax(input, np.asarray(ids), max_norm, norm_type)
        return input
    ids, limit = out.host_input(ids, [input]), out.host_input(limit, [input])
    p = checks.static_number("norm_type", norm_type)
    return renorm_kernel(run, table, ids, limit, norm_type=p)


def _renorm_through_jax(
    table: np.ndarray, ids: np.ndarray, max_norm: Number, norm_type: float
) -> None:
    """Only the named rows go to JAX, and only the changed ones come back.

    That saves two copies of the table.
    """
    named = np.unique(ids)
    if named.size:  # Repeated up to a power of two, so that few batches need a new compilation.
        named = np.resize(named, next_power_of_two(named.size))
    before = table[named]
    result = embedding_renorm(before, np.arange(named.size), max_norm, norm_type)
    after = out.to_host("input", result)
    bits = f"uint{8 * after.itemsize}"
    changed = (after.view(bits) != before.view(bits)).any(axis=1)
    table[named[changed]] = after[changed]


def _limits(input: Any, indices: Any) -> None:
    """The table has two axes, and the indices are int32 or int64."""
    card.ranks(2, input=input)
    card.dtypes("int32", "int64", indices=indices)


def _warnings(input: Any) -> Iterator[str]:
    return card.float64_warnings("embedding_renorm_", input)


OPERATORS = [
    Operator(embedding_renorm_, Schema(is_pytorchs=True), CardRules(_limits, warnings=_warnings))
]
