"""ATB's rotary embedding."""

from __future__ import annotations

import itertools
import operator
from functools import partial
from typing import Any

import jax

from npujax._ascend.common import card, out
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._ops.rotary import api


@ascend_operator
def _npu_rotary_embedding(
    positions: Tensor,
    query: Written,
    key: Written,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox_style: bool,
) -> tuple[Written, Written]:
    """Turns the queries and the keys by their tokens' positions, **in place**.

    A card keeps the first table that a process passes, for all later calls. This uses the one that
    it is given. In JAX: `npujax.rotary_embedding`.

    Args:
        positions: An integer for each of `T` tokens, in any shape.
        query: `[T, heads * head_size]`. Either part may be several axes.
        key: The same, with any number of heads.
        head_size: The width of a head.
        cos_sin_cache: That function's `table`, as wide as a head.
        is_neox_style: Whether the two halves of a head are paired, and not its neighbours.

    Returns:
        `(query, key)`.

    Raises:
        IndexError: A concrete position is not a row of the table.
        ValueError: A shape is wrong, or an array that it writes is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> query, key = np.array([[1.0, 2.0, 3.0, 4.0]]), np.zeros((1, 4))
        >>> _ = _npu_rotary_embedding([0], query, key, 4, np.array([[0.0, 0, 1, 1]]), True)
        >>> print(query)
        [[-3. -4.  1.  2.]]
    """
    targets = {"query": query, "key": key}
    out.check_writable(**targets)
    interleaved = not checks.flag("is_neox_style", is_neox_style)
    positions, *arrays, table = read(positions, query, key, cos_sin_cache)
    head_size = checks.count("head_size", head_size)
    api.check_table("cos_sin_cache", table, head_size, "head_size")
    checks.shape("cos_sin_cache", table, (len(table), head_size), "[L, head_size]")
    positions = checks.integers("positions", positions).ravel()
    rows = api.checked_positions(positions, None, "positions", positions, "cos_sin_cache", table)
    for name, x in zip(targets, arrays, strict=True):
        _check_heads(name, x, len(rows), head_size)
    new_query, new_key = out.write(targets, _turned(arrays, rows, table, interleaved))
    return new_query, new_key


def _check_heads(name: str, x: Any, tokens: int, head_size: int) -> None:
    checks.floats(**{name: x})
    has_the_tokens = tokens in itertools.accumulate(x.shape[:-1], operator.mul)
    if not has_the_tokens or x.shape[-1] % head_size != 0:
        raise ValueError(
            f"{name} must be [T, heads * head_size], for {tokens} positions and a head_size of"
            f" {head_size}, got {x.shape}"
        )


@partial(jax.jit, static_argnums=3)
def _turned(arrays: list[Any], rows: jax.Array, table: jax.Array, interleaved: bool) -> list[Any]:
    def turned(x: jax.Array) -> jax.Array:
        if x.size == 0:
            return x
        heads = x.reshape(len(rows), -1, table.shape[1])
        return api.jitted_embedding(heads, rows, table, interleaved, None).reshape(x.shape)

    return list(map(turned, arrays))


def _limits(query: Any, key: Any) -> None:
    """`query` and `key` are both float16 or both bfloat16."""
    card.halves(query=query, key=key)


def _padding(positions: Any) -> Padding:
    return by_token(positions.shape, arguments=["positions", "query", "key"], results=[])


_SCHEMA = Schema(namespace="atb", returns_written=False)
OPERATORS = [
    Operator(_npu_rotary_embedding, _SCHEMA, CardRules(_limits), Execution(_padding), NO_BACKWARD)
]
