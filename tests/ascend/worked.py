"""A row of a family's `worked.py`: a call of one of Ascend's operators, and its known results."""

import copy
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import f64


def spelled_as(dtype):
    return lambda values, *shape: np.array(values, dtype).reshape(shape or np.shape(values))


half, bfloat, single = map(spelled_as, (np.float16, jnp.bfloat16, np.float32))
int8, uint8, int32, int64 = map(spelled_as, (np.int8, np.uint8, np.int32, np.int64))
e4m3 = spelled_as(jnp.float8_e4m3fn)


@dataclass(eq=False)
class Worked:
    name: str
    given: dict  # By name, with NumPy's arrays.
    expected: list  # Each result of the function in `compat`, in its dtype.
    fits_a_card: bool = True  # False if only the sizes of its arrays are not a card's.

    def arguments(self):
        """They may be written."""
        return copy.deepcopy(self.given)

    def assert_results(self, results):
        for got, exact in zip(jax.tree.leaves(results), self.expected, strict=True):
            assert got.dtype in (exact.dtype, jax.dtypes.canonicalize_dtype(exact.dtype))
            if jnp.issubdtype(exact.dtype, jnp.integer):
                np.testing.assert_array_equal(int64(got), int64(exact), strict=True)
            else:  # The figures are given to five decimals, and only 16-bit results lose any.
                unit = float(jnp.finfo(exact.dtype).eps) if exact.dtype.itemsize == 2 else 0
                np.testing.assert_allclose(f64(got), f64(exact), unit, 1e-5, strict=True)
