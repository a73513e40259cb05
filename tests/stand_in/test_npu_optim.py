"""`torch_npu.optim`, against PyTorch's optimizers and a formula, in float64 on the CPU."""

import io
import math

import pytest
import torch
import torch_npu
from torch.testing import assert_close
from torch_npu import optim


def start(device="npu", dtype=torch.float32):
    torch.manual_seed(0)
    values = torch.randn(5, 3).T, torch.randn(70), torch.randn(())
    return [value.to(device, dtype).requires_grad_() for value in values]


def groups_of(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}]


def set_gradients(params, step):
    torch.manual_seed(step)
    for param in params:
        param.grad = (torch.randn(param.shape) * 0.1 ** (step % 3)).to(param)
    if step == 3:
        params[1].grad = None


def train(optimizer, params, steps):
    for step in steps:
        set_gradients(params, step)
        optimizer.step()


def assert_follows(params, exact):
    assert_close([p.detach().cpu() for p in params], [p.detach().float() for p in exact])


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


ADAM = {"betas": (0.8, 0.5), "eps": 1e-3, "weight_decay": 0.1}
PAIRS = [
    *((name, ADAM | {"amsgrad": on}) for name in ("Adam", "AdamW") for on in (False, True)),
    ("Adam", {}),
    ("AdamW", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True}),
    ("Adadelta", {}),
]


@pytest.mark.parametrize(("name", "options"), PAIRS)
@pytest.mark.parametrize("resumes_from", ["itself", "PyTorch"])
def test_follows_pytorch_across_a_saved_state(name, options, resumes_from):
    params, exact = start(), start("cpu", torch.float64)
    theirs = getattr(torch.optim, name)(groups_of(exact), 0.1, **options)
    ours, resumed = (
        getattr(optim, f"NpuFused{name}")(groups_of(params), 0.1, **options) for _ in range(2)
    )
    train(ours, params, range(6))
    train(theirs, exact, range(6))
    resumed.load_state_dict(reloaded((ours if resumes_from == "itself" else theirs).state_dict()))
    train(resumed, params, range(6, 12))
    train(theirs, exact, range(6, 12))
    assert_follows(params, exact)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")
def test_one_group_may_mix_dtypes_and_hold_an_empty_tensor(dtype):
    values = [torch.arange(70.0).to(dtype), torch.ones(0), torch.arange(5.0)]
    params = [value.npu() for value in values]
    for param in params:
        param.grad = torch.full_like(param, 8)
    optim.NpuFusedAdamW(params, lr=0.5, weight_decay=1).step()
    assert_close([param.cpu() for param in params], [value / 2 - 0.5 for value in values])


SHARES = {  # Of the learning rate, for a warm-up of a half, at each quarter of the run.
    "warmup_linear": [0, 0.5, 1, 0.5],
    "warmup_constant": [0, 0.5, 1, 1],
    "warmup_cosine": [0, 0.5, 0.5, 0.5 - 0.5**1.5],
    "warmup_poly": [0, 0.5, 0.5**0.5, 0.5],
}


@pytest.mark.parametrize("schedule", SHARES)
def test_bert_adam_clips_each_group_and_follows_its_schedule(schedule):
    params, exact = start(), [p.detach() for p in start("cpu", torch.float64)]
    moments = dict.fromkeys(exact, (0, 0))
    state = None
    for step, share in zip((0, 1, 2, 6), SHARES[schedule], strict=True):
        ours = optim.NpuFusedBertAdam(groups_of(params), 0.1, 0.5, 4, schedule, max_grad_norm=0.5)
        if state:
            ours.load_state_dict(state)
        train(ours, params, [step])
        state = reloaded(ours.state_dict())
        set_gradients(exact, step)
        for group in groups_of(exact):
            norm = math.sqrt(sum(p.grad.square().sum() for p in group["params"]))
            for p in group["params"]:
                grad = p.grad * min(1, 0.5 / (norm + 1e-6))
                m, v = moments[p]
                m, v = moments[p] = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
                p -= share * group.get("lr", 0.1) * (m / (v.sqrt() + 1e-6) + 0.01 * p)
    assert_follows(params, exact)


@pytest.mark.parametrize("make", [optim.NpuFusedAdamW, optim.NpuFusedSGD])
def test_clipping_and_zeroing(make):
    params = [torch.zeros(4, dtype=dtype, device="npu") for dtype in (torch.half, torch.float32)]
    optimizer = make([{"params": [param]} for param in params], 0.1)
    assert optimizer.clip_grad_norm_fused_(1) == 0
    for param, value in zip(params, (3 * 2**14, 4 * 2**14), strict=True):
        param.grad = torch.full_like(param, value)
    assert optimizer.clip_grad_norm_fused_(10 * 2**4).item() == 10 * 2**14
    assert [param.grad.tolist() for param in params] == [[48] * 4, [64] * 4]
    assert optimizer.clip_grad_norm_fused_(100, math.inf).item() == 64
    with pytest.raises(ValueError, match="set_to_none"):
        optimizer.zero_grad(set_to_none=True)
    optimizer.zero_grad()
    assert [param.grad.tolist() for param in params] == [[0] * 4] * 2


def test_a_closure_a_scheduler_a_scaler_and_the_version_counter():
    param = torch.ones(1, device="npu", requires_grad=True)
    optimizer, scaler = optim.NpuFusedAdam([param], 0.25), torch.npu.amp.GradScaler()
    scheduler, stale = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), param * param
    assert optimizer.step(lambda: param.sum().backward() or "loss") == "loss"
    scheduler.step()
    optimizer.zero_grad()
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert param.item() == pytest.approx(1 - 0.25 - 0.125)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_refused_step_changes_nothing():
    params = [*start(), torch.ones(1, requires_grad=True)]
    with pytest.raises(RuntimeError, match="needs parameters on npu, but got one on cpu"):
        train(optim.NpuFusedAdamW(params), params, [0])
    assert_close(params[:3], start(), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [{"lr": -1}, {"warmup": 1}, {"schedule": "x"}, {"t_total": 0}])
def test_bert_adams_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(bad))}"):
        optim.NpuFusedBertAdam(start(), **{"lr": 0.1} | bad)


@pytest.mark.parametrize("name", ["NpuFusedLamb", "NpuFusedAdamP", "NpuFusedRMSpropTF"])
def test_those_that_are_lacking(name):
    with pytest.raises(NotImplementedError, match=name):
        getattr(optim, name)(start())


def test_combined_gradients_and_parameters_are_the_tensors_own_memory():
    dtypes = torch.float32, torch.half, torch.float32, torch.float32
    params = [torch.ones(2, 1, dtype=dtype, device="npu", requires_grad=True) for dtype in dtypes]
    optimizer = torch_npu.optim.NpuFusedSGD(params, lr=1)
    assert optimizer.get_combined_grads() == [None, None]
    for scale, param in enumerate(params[:3], 1):
        (scale * param).sum().backward()
    wide, narrow = optimizer.get_combined_grads()
    assert (wide.tolist(), narrow.tolist()) == ([1, 1, 3, 3], [2, 2])
    assert optimizer.get_combined_grads()[0].data_ptr() == wide.data_ptr()
    wide *= 2
    optimizer.get_combined_params()[1].fill_(10)
    optimizer.step()
    assert [param[0].item() for param in params] == [-1, 8, -5, 1]
