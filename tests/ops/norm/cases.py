from tests.case import of_call

KERNELS = {"forward_kernels": ("rms_norm_forward",), "backward_kernels": ("rms_norm_backward",)}
OPERATORS = [
    of_call("rms_norm", **KERNELS),
    of_call("add_rms_norm", **KERNELS, same_rule_as="rms_norm"),
]
