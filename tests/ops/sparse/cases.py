from tests.case import of_call

OPERATORS = [
    of_call("index_top_k"),
    of_call(
        "sparse_attention",
        forward_kernels=("attention_forward",),
        backward_kernels=("attention_backward",),
    ),
]
