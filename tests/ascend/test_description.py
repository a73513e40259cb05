"""A mistake in how an operator is described to the stand-in shows when it is made."""

import pytest

from npujax import compat
from npujax._ascend.common.description import (
    Autograd,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
    ask,
)


def misspelt(input, bais=None):
    raise RuntimeError(bais)


@pytest.mark.parametrize(
    "parts",
    [
        {"card": CardRules(misspelt)},
        {"card": CardRules(warnings=misspelt)},
        {"card": CardRules(adapted(lambda offset: None, offset="bais"))},
        {"card": CardRules(on_cpu=["bais"])},
        {"execution": Execution(misspelt)},
        {"autograd": Autograd(gradients=misspelt)},
        {"autograd": Autograd(saved_results=["bais"])},
        {"schema": Schema(["y"], types={"bais": "Tensor"})},
        {"schema": Schema(["y"], result_types={"bais": "Tensor?"})},
    ],
)
def test_a_misspelt_name_is_an_error(parts):
    with pytest.raises(TypeError, match="npu_linear has no 'bais'"):
        Operator(compat.npu_linear, **{"schema": Schema(["y"])} | parts)


def test_a_rule_gets_what_it_names_under_its_own_names():
    rule = adapted(lambda x, weight, bias: (x, weight, bias), x="input", bias=None)
    assert ask(rule, {"grad": 1, "input": 2, "weight": 3}) == (2, 3, None)
