"""`index_top_k` and `sparse_attention`."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, Unpack, overload

import jax
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.attention import api as attention
from npujax._ops.attention.core import log_sum_exp
from npujax._ops.attention.formula import spoiled_results
from npujax._ops.attention.known import Known, Window, known_of
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.options import Options, WithLse
from npujax._ops.sparse import formula


@takes_wrapped_arrays
def index_top_k(
    query: Array, key: Array, weights: Array, k: int, *, is_causal: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Picks each query's `k` best keys for `sparse_attention`, as DeepSeek-V3.2's indexer does.

        score[i, j] = sum over the heads h of weights[i, h] * relu(query[i, h] . key[j])

    Its memory grows with the length, and its time with the square of the length.

    Args:
        query: `[B, Sq, N, D]`, where `B` may be absent.
        key: `[B, Sk, 1, D]`, in that dtype.
        weights: `[B, Sq, N]`.
        k: It is static, and may be more than `Sk`.
        is_causal: Whether a query sees no later key. The last query is level with the last key.

    Returns:
        `(indices, scores)`, both `[B, Sq, k]`: in int32, and in at least float32. The best key
        comes first, and a tie goes to the earlier. A score of NaN counts as the best. After the
        last key that a query sees come -1 and `-inf`.

    Raises:
        ValueError: The shapes do not fit one another, or `k` is below 1.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> keys = jnp.array([1.0, 3.0, 2.0]).reshape(3, 1, 1)
        >>> print(index_top_k(jnp.ones((2, 1, 1)), keys, jnp.ones((2, 1)), 3)[0])
        [[ 1  0 -1]
         [ 1  2  0]]
    """
    check_heads(query, key, key)
    checks.floats(weights=weights)
    checks.shape("weights", weights, query.shape[:-1], "[B, Sq, N]", query=query)
    options = checks.count("k", k), checks.flag("is_causal", is_causal)
    return _jitted_index_top_k(query, key, weights, *options)


@overload
def sparse_attention(
    query: Array,
    key: Array,
    value: Array,
    indices: Indices,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[Options],
) -> jax.Array: ...
@overload
def sparse_attention(
    query: Array,
    key: Array,
    value: Array,
    indices: Indices,
    *,
    return_residual: Literal[True],
    **options: Unpack[Options],
) -> WithLse: ...
@overload
def sparse_attention(
    query: Array,
    key: Array,
    value: Array,
    indices: Indices,
    *,
    return_residual: bool,
    **options: Unpack[Options],
) -> jax.Array | WithLse: ...
@takes_wrapped_arrays
def sparse_attention(
    query: Array,
    key: Array,
    value: Array,
    indices: Indices,
    *,
    scale: Number | None = None,
    is_causal: bool = False,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
) -> jax.Array | WithLse:
    """`attention` in which each query sees only the keys that it lists.

    It gathers those keys, so its time follows the size of `indices`. A NaN in a key reaches only
    the queries that list it. The other arguments are those of `npujax.attention`.

    Args:
        query: `[B, Sq, N, D]`, where `B` may be absent.
        key: `[B, Sk, 1, D]`.
        value: `[B, Sk, 1, Dv]`. All three have one dtype.
        indices: `[B, Sq, k]` integers, as `index_top_k` gives them. A query's list ends at its
            first negative entry. A key that is listed twice counts twice. A traced index past the
            last key makes its query NaN.
        is_causal: Also hides the later keys. The last query is level with the last key.

    Returns:
        `out`, which is `[B, Sq, N, Dv]`, or `(out, lse)`, with `lse` as `[B, Sq, N]`.

    Raises:
        IndexError: A concrete index is past the last key.
        ValueError: The shapes do not fit one another.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> values = jnp.array([1.0, 2.0, 5.0]).reshape(3, 1, 1)
        >>> print(sparse_attention(jnp.zeros((1, 1, 1)), values, values, [[2, 0, -1]]).ravel())
        [3.]
    """
    check_heads(query, key, value)
    indices = checks.as_int32(checks.integers("indices", indices))
    expected = *query.shape[:-2], *(indices.shape[-1:] or (1,))
    checks.shape("indices", indices, expected, "[B, Sq, k]", query=query)
    keys = key.shape[-3]
    if not checks.is_traced(indices) and checks.is_static(keys):
        last = np.asarray(indices).max(initial=-1)
        if last >= keys:
            raise IndexError(f"indices holds {last}, but key has {keys} rows")
    inputs = attention.checked_inputs(query, key, value, None, None, scale)
    return _jitted_sparse_attention(
        inputs,
        indices,
        known_of(Window(), inputs.scale, logits_soft_cap),
        checks.flag("is_causal", is_causal),
        checks.flag("return_residual", return_residual),
    )


def check_heads(query: Any, key: Any, value: Any) -> None:
    checks.floats(query=query)
    attention.check_heads(query, key, value, *(("S",) if query.ndim == 3 else ("B", "S")))
    if key.shape[-2] != 1:
        raise ValueError(f"key must have one head, got shape {key.shape}")


@partial(jax.jit, static_argnums=(3, 4))
def _jitted_index_top_k(
    query: jax.Array, key: jax.Array, weights: jax.Array, k: int, is_causal: bool
) -> Any:
    if query.ndim == 3:
        results = _jitted_index_top_k(query[None], key[None], weights[None], k, is_causal)
        return tuple(result[0] for result in results)
    specs = (PartitionSpec(*spec_of(query)[:2]),) * 2
    run = partial(formula.index_top_k, k=k, is_causal=is_causal)
    return automatically_sharded(run, specs, *vary_alike((query, key, weights, None)))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _jitted_sparse_attention(
    inputs: Inputs, indices: jax.Array, known: Known, is_causal: bool, with_lse: bool
) -> Any:
    query, key, value = inputs.query, inputs.key, inputs.value
    if query.ndim == 3:
        batched = inputs._replace(query=query[None], key=key[None], value=value[None])
        results = _jitted_sparse_attention(batched, indices[None], known, is_causal, with_lse)
        return jax.tree.map(lambda result: result[0], results)

    def attend(inputs: Inputs, indices: jax.Array) -> Any:
        results = formula.sparse_attention(inputs, indices, None, known, is_causal=is_causal)
        is_bad = (formula.is_in_the_list(indices) & (indices >= key.shape[1])).any(-1)
        results = spoiled_results(results, is_bad)
        return results.out, log_sum_exp(results)

    per_query = PartitionSpec(*spec_of(query)[:3])
    out, lse = automatically_sharded(attend, (per_query,) * 2, *vary_alike((inputs, indices)))
    return (out, lse) if with_lse else out
