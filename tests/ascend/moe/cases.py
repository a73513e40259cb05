import numpy as np

from npujax import compat, reference
from tests.case import Case


def npu_moe_token_permute(tokens, indices, num_out_tokens, padded_mode):
    permuted, positions, _ = reference.moe_permute(tokens, indices, 1)
    return permuted[: num_out_tokens or None], positions.ravel()


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    positions = np.reshape(sorted_indices, -1 if probs is None else probs.shape)
    return reference.moe_unpermute(permuted_tokens, positions, probs)


def two_each(tokens):
    return (tokens[:, None] * 5 + np.array([[2, 0]], np.int32)) % 4


ASCEND = [
    Case(
        compat.npu_moe_token_permute,
        npu_moe_token_permute,
        {"tokens": "t,5"},
        per_token={"indices": two_each},
    ),
    Case(
        compat.npu_moe_token_unpermute,
        npu_moe_token_unpermute,
        {"probs": "t,2", "permuted_tokens": "6,5"},
        options={"sorted_indices": np.array([4, 0, 2, 5, 1, 3])},
    ),
]
