from tests.case import of_call

OPERATORS = [of_call("embedding_renorm", is_tokenwise=False, forward_kernels=("renorm",))]
