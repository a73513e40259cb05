"""Attention's own tests, on each route. Those that need PyTorch run where that is installed."""

import pytest

from tests.ascend.attention.test_fusion import (  # noqa: F401
    test_a_query_that_sees_nothing,
    test_each_layout_with_ropes,
    test_ring_attention_sums_the_blocks_gradients,
    test_the_worked_values,
)
from tests.ops.attention.test_attention import (  # noqa: F401
    test_a_query_that_sees_no_key_may_hold_nan,
    test_each_window_and_the_queries_that_see_nothing,
    test_nan_in_padding_does_not_reach_the_sink,
    test_padding_may_hold_nan_and_traced_lengths_that_do_not_fit_give_nan,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("route")]


@pytest.fixture
def implementation():
    """The route takes the place of this choice, and of the next."""


@pytest.fixture
def formula_or_kernel():
    pass
