from tests.case import of_call

OPERATORS = [
    of_call("moe_gate"),
    of_call("moe_permute", is_tokenwise=False, forward_kernels=("moe_sort", "moe_combine_forward")),
    of_call(
        "moe_unpermute",
        forward_kernels=("moe_combine_forward",),
        backward_kernels=("moe_combine_backward",),
    ),
]
