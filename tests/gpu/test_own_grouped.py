"""`grouped_matmul`'s own tests, on tokamax's route.

Those that put NaN in another group's rows or weights are left out, since this route may spread it.
"""

import pytest

from tests.gpu.conftest import NEEDS_TOKAMAX
from tests.ops.matmul.test_grouped import (  # noqa: F401
    test_each_row_of_ascends_table,
    test_the_worked_values,
    test_traced_sizes_that_do_not_fit_give_nan_from_there_on,
)

pytestmark = [pytest.mark.slow, NEEDS_TOKAMAX, pytest.mark.usefixtures("by_tokamax")]


@pytest.fixture
def any_form():
    pass


@pytest.fixture
def implementation():
    """The route takes the place of this choice."""
