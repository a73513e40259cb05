"""`moe_permute` and `moe_unpermute`: tokens to their experts, and back."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import append_axis_spec, automatically_sharded, spec_of, vary_alike
from npujax._core.spoiling import spoiled
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.moe import passes


@takes_wrapped_arrays
def moe_permute(
    tokens: Array, expert_ids: Indices, num_experts: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A copy of each token for each of its experts, sorted by expert.

        order     = stable argsort of the flattened expert_ids
        permuted  = tokens[order // k]
        positions = argsort(order)

    Args:
        tokens: `[T, H]`.
        expert_ids: `[T, k]` or `[T]`. Ids of `num_experts` or more sort last and are not counted,
            so `grouped_matmul` gives their rows zeros. A traced negative one gives a copy of NaN
            and a position of -1.
        num_experts: It is static.

    Returns:
        `(permuted, positions, group_sizes)`: the `[T * k, H]` copies, the row to which each went,
        in the shape of `expert_ids`, and each expert's count. The last two are int32.

    Raises:
        ValueError: The shapes do not fit one another, or a concrete id is negative.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> tokens = jnp.array([[10.0], [20.0]])
        >>> permuted, positions, sizes = moe_permute(tokens, [[2, 0], [1, 2]], 3)
        >>> print(permuted.ravel(), positions.ravel(), sizes)
        [10. 20. 10. 20.] [2 0 1 3] [1 1 2]
    """
    ids = checked_ids("expert_ids", expert_ids, tokens)
    return permute(tokens, ids, checks.count("num_experts", num_experts))


@takes_wrapped_arrays
def moe_unpermute(permuted: Array, positions: Indices, probs: Array | None = None) -> jax.Array:
    """For each token, the sum over its copies of `probs * permuted[positions]`.

    Args:
        permuted: `[rows, H]`.
        positions: `[T, k]` or `[T]`. One past the last row adds nothing. A traced negative one
            makes its token NaN.
        probs: In that shape, and any float dtype. None means ones.

    Returns:
        `[T, H]`, in the dtype of `permuted`.

    Raises:
        ValueError: The shapes do not fit one another, or a concrete position is negative.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(moe_unpermute(jnp.array([[1.0], [10.0]]), [[1, 0]], jnp.array([[0.5, 2.0]])))
        [[7.]]
    """
    checks.floats(permuted=permuted)
    checks.rank("permuted", permuted, "rows", "H")
    positions = checks.naturals("positions", positions)
    if positions.ndim != 1:
        checks.rank("positions", positions, "T", "k")
    if probs is not None:
        checks.floats(probs=probs)
        checks.shape("probs", probs, positions.shape, "that of positions")
    return _unpermute(permuted, positions, probs)


def checked_ids(name: str, expert_ids: Indices, tokens: Array) -> Array:
    checks.floats(tokens=tokens)
    checks.rank("tokens", tokens, "T", "H")
    ids = checks.naturals(name, expert_ids)
    checks.shape(name, ids, (tokens.shape[0], *ids.shape[1:2]), "[T, k] or [T]", tokens=tokens)
    return ids


def _with_copies(per_token: jax.Array) -> jax.Array:
    return per_token[:, None] if per_token.ndim == 1 else per_token


@partial(jax.jit, static_argnums=2)
def permute(tokens: jax.Array, ids: jax.Array, num_experts: int) -> Any:
    def results(tokens: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        order, positions = passes.sort(ids)
        is_bad = ids.ravel() < 0
        order, positions = spoiled(order, is_bad[order]), spoiled(positions, is_bad)
        permuted = _copy(tokens, order, positions.reshape(_with_copies(ids).shape))
        counts = jnp.zeros(num_experts, jnp.int32)
        group_sizes = counts.at[ids].add(1, mode="drop", wrap_negative_indices=False)
        return permuted, positions.reshape(ids.shape), group_sizes

    specs = PartitionSpec(*spec_of(tokens)), PartitionSpec(*spec_of(ids)), PartitionSpec()
    return automatically_sharded(results, specs, *vary_alike((tokens, ids)))


@jax.jit
def _unpermute(permuted: jax.Array, positions: jax.Array, probs: jax.Array | None) -> jax.Array:
    positions, probs = jax.tree.map(_with_copies, (positions, probs))
    spec = PartitionSpec(*append_axis_spec(spec_of(positions)[:1], spec_of(permuted)[1]))
    combine = partial(_combine, permuted.shape[0])
    return automatically_sharded(combine, spec, *vary_alike((permuted, positions, probs)))


def _copy_tokens(tokens: jax.Array, order: jax.Array, positions: jax.Array) -> jax.Array:
    token_of_row = order // positions.shape[1]
    return passes.forward(tokens, token_of_row[:, None], None)


def _copy_and_save(tokens: jax.Array, order: jax.Array, positions: jax.Array) -> tuple[Any, Any]:
    return _copy_tokens(tokens, order, positions), positions


def _sum_copies(positions: jax.Array, grad: jax.Array) -> tuple[jax.Array, None, None]:
    """Each token gathers its own copies' gradients, so nothing is scattered."""
    return passes.forward(grad, positions, None), None, None


_copy = with_gradient_rule(_copy_tokens, _copy_and_save, _sum_copies, is_linear_in_first=True)


def _combine_rows(
    row_count: Any, rows: jax.Array, positions: jax.Array, probs: jax.Array | None
) -> Any:
    return passes.forward(rows, positions, probs)


def _combine_and_save(
    row_count: Any, rows: jax.Array, positions: jax.Array, probs: jax.Array | None
) -> tuple[jax.Array, Any]:
    saved_rows = None if probs is None else rows
    return passes.forward(rows, positions, probs), (saved_rows, positions, probs)


def _pullback(row_count: Any, saved: Any, grad: jax.Array) -> tuple:
    drows, dprobs = passes.backward(grad, *saved, row_count=row_count)
    return drows, None, dprobs


_combine = with_gradient_rule(
    _combine_rows, _combine_and_save, _pullback, static_count=1, is_linear_in_first=True
)
