"""What the float64 references share."""

import numpy as np
from numpy.typing import ArrayLike


def f64(value: ArrayLike) -> np.ndarray:
    """A copy in float64."""
    return np.array(value, np.float64)
