"""MoE routing as Ascend has it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import optional_flag
from npujax._ascend.common.description import (
    Autograd,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Flat, Layout, Padding, Varying
from npujax._core import checks
from npujax._ops.moe import api

_NO_ROW = np.int32(2**31 - 1)


@ascend_operator
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[jax.Array, jax.Array]:
    """A copy of each token for each of its experts, sorted by expert.

    In JAX: `npujax.moe_permute`.

    Args:
        tokens: `[T, H]`.
        indices: The experts, `[T, k]` or `[T]`.
        num_out_tokens: A nonzero one keeps `permuted[:num_out_tokens]`.

    Returns:
        `(permuted, sorted_indices)`. The second is `moe_permute`'s `positions`, flattened, and
        **not** the order that Megatron returns.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `padded_mode`.

    Examples:
        >>> import jax.numpy as jnp
        >>> permuted, positions = npu_moe_token_permute(jnp.array([[1.0], [2.0], [3.0]]), [2, 0, 1])
        >>> print(permuted.ravel(), positions)
        [2. 3. 1.] [2 0 1]
    """
    _refuse_padded(padded_mode)
    tokens, indices = read(tokens, indices)
    ids = api.checked_ids("indices", indices, tokens)
    kept = 0 if num_out_tokens is None else checks.whole("num_out_tokens", num_out_tokens)
    permuted, positions, _ = api.permute(tokens, ids, 1)
    return permuted[:kept] if kept else permuted, positions.ravel()


@ascend_operator
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Any = None,
) -> jax.Array:
    """For each token, the weighted sum of its copies.

    In JAX: `npujax.moe_unpermute`.

    Args:
        permuted_tokens: `[rows, H]`.
        sorted_indices: `[T * k]`, from `npu_moe_token_permute`. A position of -1 adds nothing.
        probs: `[T, k]`. Without it `k` is 1, and nothing is summed.
        restore_shape: It has no effect.

    Returns:
        `[T, H]`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `padded_mode`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_moe_token_unpermute(jnp.array([[2.0], [3.0], [1.0]]), [2, 0, 1]).ravel())
        [1. 2. 3.]
    """
    _refuse_padded(padded_mode)
    permuted, indices, probs = read(permuted_tokens, sorted_indices, probs)
    checks.floats(permuted_tokens=permuted)
    checks.rank("permuted_tokens", permuted, "rows", "H")
    positions = checks.as_int32(checks.integers("sorted_indices", indices))
    xp = jnp if checks.is_traced(positions) else np
    positions = checks.naturals("sorted_indices", xp.where(positions == -1, _NO_ROW, positions))
    checks.rank("sorted_indices", positions, "T * k")
    if probs is not None:
        checks.floats(probs=probs)
        checks.rank("probs", probs, "T", "k")
        checks.shape("sorted_indices", positions, (probs.size,), "[T * k]", probs=probs)
        positions = positions.reshape(probs.shape)
    return api.moe_unpermute(permuted, positions, probs)


def _refuse_padded(padded_mode: Any) -> None:
    if optional_flag("padded_mode", padded_mode):
        raise NotImplementedError("padded_mode=True is not implemented")


def _copies_limit(per_token: Any) -> None:
    if per_token is not None and per_token.ndim == 2:
        card.require(per_token.shape[1] <= 512, "k must be at most 512", per_token.shape[1])


def _permute_limits(tokens: Any, indices: Any) -> None:
    """The floats are float16, bfloat16 or float32, the indices are int32 or int64, and `k` is at
    most 512. The manual allows only bfloat16, which is not enforced.
    """
    card.floats(tokens=tokens)
    card.dtypes("int32", "int64", indices=indices)
    _copies_limit(indices)


def _unpermute_limits(permuted_tokens: Any, sorted_indices: Any, probs: Any) -> None:
    """The floats are float16, bfloat16 or float32, the indices are int32 or int64, and `k` is at
    most 512. The manual allows only bfloat16, which is not enforced.
    """
    card.floats(permuted_tokens=permuted_tokens, probs=probs)
    card.dtypes("int32", "int64", sorted_indices=sorted_indices)
    _copies_limit(probs)


_LAST = 2**31 - 1  # An expert that sorts last, and a position that adds nothing.


def _permute_padding(indices: Any, num_out_tokens: int | None) -> Padding | None:
    if num_out_tokens and num_out_tokens < indices.numel():
        return None
    tokens = Varying(indices.shape[:1])
    copies = (Flat(1, tokens, indices.shape[1] if indices.ndim == 2 else 1),)
    layouts = {"tokens": (tokens,), "indices": (tokens,)}
    results = {"permuted": copies, "sorted_indices": copies}
    return Padding(layouts, results, {"indices": _LAST}, {"num_out_tokens": None})


def _unpermute_padding(permuted_tokens: Any, sorted_indices: Any, probs: Any) -> Padding | None:
    if probs is not None and probs.ndim != 2:
        return None
    tokens = Varying((sorted_indices if probs is None else probs).shape[:1])
    layouts: dict[str, Layout] = {
        "permuted_tokens": (Varying(permuted_tokens.shape[:1]),),
        "sorted_indices": (Flat(1, tokens, 1 if probs is None else probs.shape[1]),),
        "probs": (tokens,),
    }
    return Padding(
        layouts, {"tokens": (tokens,)}, {"sorted_indices": _LAST}, {"restore_shape": None}
    )


def _unsaved_without_probs(probs: Any) -> list[str]:
    return ["permuted_tokens"] if probs is None else []


OPERATORS = [
    Operator(
        npu_moe_token_permute,
        Schema(["permuted", "sorted_indices"]),
        CardRules(_permute_limits),
        Execution(_permute_padding),
    ),
    Operator(
        npu_moe_token_unpermute,
        Schema(["tokens"], types={"restore_shape": "int[]?"}),
        CardRules(_unpermute_limits),
        Execution(_unpermute_padding),
        Autograd(unsaved=_unsaved_without_probs),
    ),
]
