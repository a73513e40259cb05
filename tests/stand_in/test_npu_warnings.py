"""`CardWarning`: what runs here, and fails or differs on a card."""

import warnings

import pytest
import torch
import torch_npu

from npujax.torch import CardWarning, install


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


def attention(**options):
    x = ones(1, 2, 4)
    return torch_npu.npu_fusion_attention(x, x, x, 1, "BSH", **options)[0].sum()


LAST = torch.channels_last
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
    ("binary_cross_entropy", lambda: binary_cross_entropy(True)),
    ("float16 or float32", lambda: torch_npu.optim.NpuFusedAdam([ones(1, dtype=torch.bfloat16)])),
    ("no channels_last", lambda: ones(1, 2, 2, 2).to(memory_format=LAST)),
    ("no channels_last", lambda: torch.ones(1, 2, 2, 2).to("npu", memory_format=LAST)),
    ("no channels_last", lambda: ones(1, 2, 2, 2).contiguous(memory_format=LAST)),
    ("no channels_last", lambda: torch.nn.Conv2d(2, 2, 2, device="npu").to(memory_format=LAST)),
    ("no channels_last", lambda: ones(1, 2, 2, 2, 2).to(memory_format=torch.channels_last_3d)),
]
DIFFERING = [
    ("would give float32", lambda: ones(2).double()),
    ("would give float32", lambda: ones(2).to(torch.float64)),
    ("would give float32", lambda: torch.nn.Linear(1, 1).npu().double()),
    ("draws a new one", lambda: attention(keep_prob=0.5, seed=7)),
]


@pytest.mark.usefixtures("restored_settings")
@pytest.mark.parametrize(("message", "call"), FAILING)
def test_strict_stops_at_what_fails_whatever_the_filters_say(message, call):
    install(strict=True)
    warnings.simplefilter("ignore")
    with pytest.raises(CardWarning, match=rf"{message}.* \(fails on a card\)$"):
        call()


@pytest.mark.usefixtures("restored_settings")
@pytest.mark.parametrize(("message", "call"), DIFFERING)
def test_strict_only_warns_of_what_differs(message, call):
    install(strict=True)
    with pytest.warns(CardWarning, match=rf"{message}.* \(differs on a card\)$"):
        call()


@pytest.mark.parametrize(("message", "call"), FAILING + DIFFERING)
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
        mask = torch.ones(16, dtype=torch.uint8).npu()
        (attention(keep_prob=0.5) + attention(keep_prob=0.5, seed=7, dropout_mask=mask)).backward()
        image = ones(1, 3, 3, 4).permute(0, 3, 1, 2)
        torch.nn.functional.group_norm(image[:, :, :2], 2).sum().backward()
        torch.nn.Conv2d(4, 2, 2).npu()(image).relu().cpu().to(memory_format=LAST).sum().backward()
        param, scaler = ones(2), torch.npu.amp.GradScaler()
        scaler.scale(param.sum()).backward()
        scaler.step(torch.optim.SGD([param]))
        repr(param), param.cpu().double(), param.to("cpu", torch.float64), param.long().histc()
    assert [str(warning.message) for warning in caught] == []
