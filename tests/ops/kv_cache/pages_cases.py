import numpy as np

import npujax
from npujax import reference
from tests.case import Case, split_unevenly

OPERATORS = [
    Case(
        npujax.write_pages,
        reference.write_pages,
        {"pages": "t,2,2,3", "rows": "t,2,3"},
        per_token={"slots": lambda tokens: 2 * tokens - 1},
        is_tokenwise=False,
        updates=True,
        forward_kernels=("write_pages",),
    ),
    Case(
        npujax.read_pages,
        reference.read_pages,
        {"pages": "t,2,2,3"},
        options={"size": 8, "page_table": np.array([[2, 0, 1], [9, 9, 9], [1, 0, 2]])},
        per_token={"lengths": split_unevenly},
        is_tokenwise=False,
    ),
]
ASCEND = []
