import numpy as np

from tests.ascend.worked import Worked, bfloat, half, int32, single

TWO_TOKENS = {
    "query": bfloat([1, 0, 1, 1], 2, 1, 2),
    "key": bfloat([1, 0, 0.6, 0.8], 2, 1, 2),
    "value": bfloat([4, 2.6], 2, 1, 1),
    "beta": bfloat([0.5, 0.5], 2, 1),
    "g": single(np.log([0.5, 0.5]), 2, 1),
    "actual_seq_lengths": int32([2]),
    "scale": 1.0,
}
OUT = bfloat([2, 2.4], 2, 1, 1)
ON_A_POOL = TWO_TOKENS | {"state": bfloat([9, 9, 7, 7, 9, 9, 0, 0], 4, 1, 1, 2)}
ON_A_POOL |= {"ssm_state_indices": int32([3, 1])}
POOL_AFTER = bfloat([9, 9, 1.6, 0.8, 9, 9, 2, 0], 4, 1, 1, 2)

TAPS = half([1, 10, 100], 3, 1)
MASKED = {"input": half([1, 2, 3], 3, 1, 1), "weight": TAPS, "mask": np.array([[1, 0, 1]], bool)}
FUSED = {"x": half([4, 5], 1, 2, 1), "weight": TAPS, "conv_states": half([1, 2, 3], 1, 3, 1)}
PACKED = FUSED | {"x": half([4, 5], 2, 1), "query_start_loc": int32([0, 2])}

WORKED = [
    Worked(
        "npu_chunk_gated_delta_rule",
        TWO_TOKENS | {"initial_state": bfloat([0, 0], 1, 1, 1, 2)},
        [OUT, bfloat([1.6, 0.8], 1, 1, 1, 2)],
    ),
    Worked("npu_recurrent_gated_delta_rule", ON_A_POOL, [POOL_AFTER, OUT]),
    Worked("npu_recurrent_gated_delta_rule_functional", ON_A_POOL, [OUT, POOL_AFTER]),
    Worked("npu_masked_causal_conv1d", MASKED, [half([100, 0, 321], 3, 1, 1)]),
    Worked(
        "npu_masked_causal_conv1d_backward",
        MASKED | {"grad_output": half([1, 1, 1], 3, 1, 1)},
        [half([101, 10, 100], 3, 1, 1), half([1, 2, 4], 3, 1)],
    ),
    Worked("npu_fused_causal_conv1d", FUSED, [half([3, 4, 5], 1, 3, 1), half([432, 543], 1, 2, 1)]),
    Worked(
        "npu_fused_causal_conv1d",
        PACKED | {"num_accepted_tokens": int32([1])},
        [half([2, 4, 5], 1, 3, 1), half([421, 542], 2, 1)],
    ),
    Worked(  # One token came before, so only the first of these is zeroed before `x` is added.
        "npu_fused_causal_conv1d",
        PACKED
        | {"num_computed_tokens": int32([1]), "conv_mode": "pangu", "residual_connection": 1},
        [half([3, 4, 5], 1, 3, 1), half([4, 548], 2, 1)],
    ),
]
