"""The family's rows of the table of example calls."""

import numpy as np

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.quantization.api import quantize


def calls(size: Size) -> list[Call]:
    by_rows = {"dtype": np.int8, "block": (1, None)}
    return [Call(quantize, {"x": (TOKENS, size.width)}, options=by_rows)]
