"""`torch.npu`'s settings and figures, formats, the profiler, and other processes."""

import json
import os

import pytest
import torch
import torch.multiprocessing
import torch_npu
import transformers
from torch.utils.data import DataLoader

from npujax.torch import CardWarning


def test_memory_figures_are_the_hosts():
    free, total = torch.npu.mem_get_info()
    before = torch.accelerator.memory_allocated(1)
    x = torch.zeros(1000, device="npu:1")
    assert total == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert torch.accelerator.get_memory_info(1) == (free - x.nbytes, total)
    assert torch.npu.get_device_properties(device_name=1).total_memory == total
    torch.accelerator.reset_peak_memory_stats(1)
    stats = torch.accelerator.memory_stats(1)
    assert stats["allocated_bytes.all.peak"] == before + 4000
    assert torch.accelerator.max_memory_reserved(1) == before + 4000
    assert f"{before + 4000} B" in torch.npu.memory_summary(1)


def test_upstreams_keywords_and_settings():
    assert torch.npu.is_bf16_supported(including_emulation=False)
    assert torch.npu.get_device_name(device_name=1) == torch.npu.get_device_name(device=1)
    assert torch.npu.Event(interprocess=True).query()
    assert [m.allow_hf32 for m in (torch.npu.matmul, torch.npu.conv)] == [False, True]
    assert torch.npu.aclnn.allow_hf32
    assert torch.npu.can_device_access_peer(0, 1) and not torch.npu.can_device_access_peer(1, 1)


def test_default_generators_are_the_devices():
    torch.npu.default_generators[1].manual_seed(5)
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5))
    assert torch.equal(torch.rand(3, device="npu:1").cpu(), expected)
    assert [str(g.device) for g in torch.npu.default_generators] == ["npu:0", "npu:1"]


def test_legacy_types():
    x = torch.npu.LongTensor(2, 3)
    assert (x.shape, x.dtype, x.type()) == ((2, 3), torch.int64, "torch.npu.LongTensor")
    assert isinstance(x, torch.npu.LongTensor) and not isinstance(x.cpu(), torch.npu.LongTensor)
    assert isinstance(torch.ones(1).type("torch.npu.HalfTensor"), torch.npu.HalfTensor)
    assert x.type(torch.FloatTensor).is_cpu and x.type(torch.half).is_npu


def test_a_scaler_that_is_not_dynamic_skips_an_overflow_and_keeps_its_scale():
    p = torch.zeros(1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([p], 1), torch.npu.amp.GradScaler()
    scaler.load_state_dict(torch.npu.amp.GradScaler(4.0, 2.0, 0.5, 1, False).state_dict())
    for factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(factor * p.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
    assert p.item() == -2


def test_a_format_changes_no_value():
    x = torch.rand(1, 2, 3, 4, device="npu", requires_grad=True)
    y = torch_npu.npu_format_cast(x, 29, customize_dtype=None, input_dtype=None)
    assert [torch_npu.get_npu_format(t) for t in (x, y, x[0].clone())] == [0, 29, 2]
    assert torch.equal(x, y) and torch.autograd.grad(y.sum(), x)[0].eq(1).all()
    with pytest.raises(RuntimeError, match="only an npu tensor"):
        torch_npu.npu_format_cast(x.cpu(), 29)


def test_the_profilers_trace_names_the_operators(tmp_path):
    profiler, x = torch_npu.profiler, torch.ones(2, 4, device="npu", requires_grad=True)
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(tmp_path),
        record_shapes=True,
        experimental_config=profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1),
    ) as profile:
        for _ in range(5):
            range_id = torch.npu.mstx.range_start("forward")
            y = torch_npu.npu_swiglu(x).tanh()
            torch.npu.mstx.range_end(range_id)
            y.sum().backward()
            profile.step()
    (trace,) = tmp_path.iterdir()
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert [names.count(n) for n in ("npu::npu_swiglu", "NpuSwigluBackward", "forward")] == [2] * 3
    assert "aten::tanh" in names


def test_stacks_by_the_devices_time_and_marks_without_a_message(tmp_path):
    with torch_npu.profiler.profile(with_stack=True) as profile:
        assert torch.npu.mstx.range_start(None) == 0 and torch.npu.mstx.range_push("") == -1
        torch.npu.mstx.range_end(0), torch.npu.mstx.mark(None)
        torch.ones(10_000).npu().tanh()
    profile.export_stacks(str(tmp_path / "stacks"), "self_npu_time_total")
    assert "tanh" in (tmp_path / "stacks").read_text()
    torch_npu.profiler.profiler.analyse(tmp_path)
    with pytest.raises(FileNotFoundError, match="no profile at"):
        torch_npu.profiler.profiler.analyse(tmp_path / "nowhere")


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
def test_data_parallel_splits_a_batch_between_the_devices():
    layer, seen = torch.nn.Linear(2, 1).npu(), set()
    layer.register_forward_hook(lambda module, x, y: seen.add((y.device.index, len(y))))
    torch.nn.DataParallel(layer)(torch.arange(6.0).view(3, 2)).sum().backward()
    assert seen == {(0, 2), (1, 1)} and layer.weight.grad.tolist() == [[6, 9]]


def test_device_map_auto_lands_on_npu(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=4, **sizes)
    on_cpu, tokens = transformers.LlamaForCausalLM(config), torch.arange(6)[None]
    on_cpu.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    assert all(param.is_npu for param in model.parameters())
    torch.testing.assert_close(model(tokens.to(model.device)).logits.cpu(), on_cpu(tokens).logits)


def double_and_send_back(inbox, outbox):
    x = inbox.get()
    outbox.put(x.mul_(2) + torch_npu.npu_fast_gelu(0 * x))
    inbox.get()


def test_a_tensor_crosses_a_queue_and_shares_its_memory():
    context = torch.multiprocessing.get_context("spawn")
    there, back = context.Queue(), context.Queue()
    child = context.Process(target=double_and_send_back, args=(there, back), daemon=True)
    child.start()
    x = torch.arange(4.0, device="npu:1")
    there.put(x[1:])
    answer = back.get(timeout=120)
    there.put(None)
    child.join()
    assert (answer.device, answer.tolist(), x.tolist()) == (x.device, [2, 4, 6], [0, 2, 4, 6])


@pytest.mark.filterwarnings("ignore:os.fork", "error::npujax.torch.CardWarning")
def test_a_forked_worker_cannot_use_the_device():
    x = torch_npu.npu_gelu(torch.ones(2).npu())
    for use, error in ((torch_npu.npu_gelu, RuntimeError), (torch.neg, CardWarning)):
        options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
        with pytest.raises(error, match="Cannot re-initialize NPU in forked subprocess"):
            list(DataLoader([0], collate_fn=lambda batch, use=use: use(x), **options))
