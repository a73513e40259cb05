from tests.case import of_call

OPERATORS = [of_call("quantize", forward_kernels=("quantize_rows",))]
