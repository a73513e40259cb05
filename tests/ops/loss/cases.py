from tests.case import of_call

OPERATORS = [
    of_call(
        "cross_entropy",
        ignoring=["axis_name"],
        forward_kernels=("cross_entropy_forward",),
        backward_kernels=("cross_entropy_backward",),
    ),
    of_call(
        "linear_cross_entropy",
        ignoring=["axis_name"],
        forward_kernels=("linear_products", "cross_entropy_forward"),
        backward_kernels=("cross_entropy_backward", "write_pages"),
    ),
]
