from tests.case import of_call

OPERATORS = [
    of_call(
        "gated_delta_rule",
        is_tokenwise=False,
        forward_kernels=("delta_rule_forward",),
        backward_kernels=("delta_rule_backward",),
    ),
    of_call(
        "causal_conv1d",
        is_tokenwise=False,
        forward_kernels=("causal_conv_forward",),
        backward_kernels=("causal_conv_backward",),
    ),
]
