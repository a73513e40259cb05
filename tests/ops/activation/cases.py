from tests.case import of_call

KERNELS = {"forward_kernels": ("activation_forward",), "backward_kernels": ("activation_backward",)}
OPERATORS = [
    of_call("clipped_swiglu"),
    of_call("swiglu", **KERNELS),
    of_call("geglu", **KERNELS, same_rule_as="swiglu"),
    of_call("fast_gelu", **KERNELS, takes_any_shape=True),
]
