from tests.case import of_call

OPERATORS = [
    of_call("paged_attention", is_tokenwise=False, forward_kernels=("paged_decode",)),
    of_call("merge_attention", is_tokenwise=False),
    of_call("write_pages", is_tokenwise=False, forward_kernels=("write_pages",)),
    of_call("read_pages", is_tokenwise=False),
]
