import numpy as np

import npujax
from npujax import compat, reference
from tests.case import Case


def npu_scaled_masked_softmax(x, mask, scale, fixed_triu_mask):
    shown = None if fixed_triu_mask else ~mask
    return reference.scaled_masked_softmax(x, shown, scale=scale, is_causal=fixed_triu_mask)


ROW = {"x": "t,4,4"}, {"scale": 0.5}, {"mask": np.array([True, False, True, True])}
OPERATORS = [Case(npujax.scaled_masked_softmax, reference.scaled_masked_softmax, *ROW)]
ASCEND = [Case(compat.npu_scaled_masked_softmax, npu_scaled_masked_softmax, *ROW)]
