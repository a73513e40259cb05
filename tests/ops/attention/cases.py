from tests.case import of_call

KERNELS = {"forward_kernels": ("attention_forward",), "backward_kernels": ("attention_backward",)}
OPERATORS = [
    of_call("attention", ignoring=["dropout_key"], **KERNELS),
    of_call("packed_attention", ignoring=["dropout_key"], is_tokenwise=False, **KERNELS),
    of_call("scaled_masked_softmax"),
]
