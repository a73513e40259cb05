from tests.case import of_call

KERNELS = {
    "forward_kernels": ("mhc_pre_forward",),
    "backward_kernels": ("mhc_pre_gate_gradient", "mhc_pre_stream_gradients", "mhc_pre_sum_rows"),
}
OPERATORS = [
    of_call(
        "mhc_post", forward_kernels=("mhc_post_forward",), backward_kernels=("mhc_post_backward",)
    ),
    of_call("mhc_pre", **KERNELS),
    of_call("mhc_head", **KERNELS, same_rule_as="mhc_pre"),
    of_call(
        "mhc_sinkhorn",
        forward_kernels=("sinkhorn_forward",),
        backward_kernels=("sinkhorn_backward",),
    ),
]
