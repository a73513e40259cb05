from tests.case import of_call

OPERATORS = [
    of_call("rotary_mul", forward_kernels=("rotary",)),
    of_call("rotary_embedding", forward_kernels=("rotary",)),
]
