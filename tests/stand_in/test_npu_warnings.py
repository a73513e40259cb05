"""`CardWarning`: what runs here and fails on a card."""

import warnings

import pytest
import torch
import torch_npu

from npujax.torch import CardWarning


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu", requires_grad=True)


def pre(width=64, groups=3, out_flag=1):
    rows = 24 if groups == 3 else 8
    arrays = ones(2, 4, width, dtype=torch.half), ones(rows, 4 * width), ones(groups), ones(rows)
    return torch_npu.npu_mhc_pre(*arrays, out_flag=out_flag)[0].sum()


def post_inputs(n):
    return ones(2, n, 16, dtype=torch.half), None, ones(2, 16, dtype=torch.half), ones(2, n)


def sinkhorn(out_flag):
    return torch_npu.npu_mhc_sinkhorn(ones(2, 4, 4), out_flag=out_flag)[0].sum()


def adam_w(dtype=torch.float32, by_keyword=False):
    var, m, v, grad = (ones(2, dtype=dtype) for _ in range(4))
    out = {"var": var, "m": m, "v": v} if by_keyword else {"out": (var, m, v)}
    torch_npu.npu_apply_adam_w(1, 1, 0.1, 0, 0.9, 0.9, 1e-8, grad, None, False, False, **out)


def renorm(dtype):
    torch.embedding_renorm_(ones(2, 2, dtype=dtype).detach(), ones(1).long(), 1, 2)


def binary_cross_entropy(enabled):
    with torch.autocast("npu", enabled=enabled):
        torch.nn.BCELoss()(ones(2), ones(2))


FAILING = [
    ("npu_mhc_pre with out_flag=0", lambda: pre(out_flag=0).backward()),
    ("two-element alpha", lambda: pre(groups=2).backward()),
    ("no multiple of 64", lambda: pre(width=16).backward()),
    ("npu_mhc_sinkhorn with out_flag=0", lambda: sinkhorn(0).backward()),
    ("n of 4, 6 or 8", lambda: torch_npu.npu_mhc_post(*post_inputs(2)).sum().backward()),
    ("n of 4, 6 or 8", lambda: torch_npu.npu_mhc_post_backward(post_inputs(2)[0], *post_inputs(2))),
    ("has no var=, m= or v=", lambda: adam_w(by_keyword=True)),
    ("float64 in npu_apply_adam_w", lambda: adam_w(torch.float64)),
    ("float64 in embedding_renorm_", lambda: renorm(torch.float64)),
    ("would give float32", lambda: ones(2).double()),
    ("would give float32", lambda: ones(2).to(torch.float64)),
    ("would give float32", lambda: torch.nn.Linear(1, 1).npu().double()),
    ("binary_cross_entropy", lambda: binary_cross_entropy(True)),
    ("float16 or float32", lambda: torch_npu.optim.NpuFusedAdam([ones(1, dtype=torch.bfloat16)])),
]


@pytest.mark.parametrize(("message", "call"), FAILING)
def test_it_warns_once_at_the_users_line_and_a_filter_makes_it_an_error(message, call):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(2):
            call()
            with warnings.catch_warnings():  # As libraries do. It clears Python's own record.
                pass
        (warning,) = (w for w in caught if w.category is CardWarning)
        assert message in str(warning.message) and warning.filename == __file__
        warnings.simplefilter("error", CardWarning)
        with pytest.raises(CardWarning, match=message):
            call()


def test_each_place_has_its_own():
    with pytest.warns(CardWarning) as caught:
        ones(1).double()
        ones(1).double()
    assert caught[1].lineno == caught[0].lineno + 1


def test_what_a_card_runs_is_silent():
    with warnings.catch_warnings(record=True, action="always") as caught:
        pre(width=16, groups=2, out_flag=0) + sinkhorn(0) + torch_npu.npu_mhc_post(*post_inputs(2))
        (pre() + sinkhorn(1) + torch_npu.npu_mhc_post(*post_inputs(4)).sum()).backward()
        adam_w()
        renorm(torch.float32)
        binary_cross_entropy(False)
        param, scaler = ones(2), torch.npu.amp.GradScaler()
        scaler.scale(param.sum()).backward()
        scaler.step(torch.optim.SGD([param]))
        repr(param), param.cpu().double(), param.to("cpu", torch.float64), param.long().histc()
    assert [str(warning.message) for warning in caught] == []
