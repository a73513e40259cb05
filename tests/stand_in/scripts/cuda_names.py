"""What `transfer_to_npu` makes of each way to say `cuda`."""

import io
import os
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage
from torch_npu.contrib import transfer_to_npu  # noqa: F401

from npujax.torch import CardWarning


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def under_a_default(device):
    with torch.device(device):
        return torch.ones(1)


def in_a_thread(device):
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.ones(1, device=device)))
    thread.start()
    thread.join()
    return results[0]


x = torch.ones(2)
for device in ("cuda:1", torch.device("cuda", 1), 1):
    with torch.cuda.device(device):
        made = [
            x.cuda(),
            x.to("cuda"),
            torch.cuda.FloatTensor([1]),
            x.type("torch.cuda.HalfTensor"),
        ]
    made += [x.cuda(device), x.to(device), x.to(device=device), x.new_zeros(1, device=device)]
    made += [torch.arange(2, device=device), torch.ones_like(x, device=device), in_a_thread(device)]
    made += [nn.Linear(1, 1).cuda(device).weight, nn.Linear(1, 1, device=device).weight]
    made += [nn.LazyLinear(1).to(device).weight, under_a_default(device)]
    made += [torch.load(saved(x), device), torch.load(saved(x), map_location={"cpu": "cuda:1"})]
    made += [torch.rand(1, generator=torch.Generator(device), device=device)]
    assert [str(tensor.device) for tensor in made] == ["npu:1"] * len(made), device
    assert torch.cuda.Stream(device).device == made[0].device
    assert torch.cuda.memory_allocated(device) == torch.npu.memory_allocated(1) > 0

from_a_gpu = io.BytesIO()
torch.save(x.cuda(1), from_a_gpu, _use_new_zipfile_serialization=False)
relabelled = from_a_gpu.getvalue().replace(b"\x05\0\0\0npu:1", b"\x06\0\0\0cuda:1")
assert b"cuda:1" in relabelled and str(torch.load(io.BytesIO(relabelled)).device) == "npu:1"

assert x.cuda().is_cuda and not x.is_cuda and isinstance(x.cuda(), torch.cuda.FloatTensor)
assert torch.cuda.is_available() and torch.cuda.device_count() == 2
assert torch.Generator("cuda").device.type == "npu"
for context in (
    torch.cuda.amp.autocast(),
    torch.autocast("cuda"),
    torch.autocast(device_type="cuda"),
):
    with context:
        assert (x.cuda() @ x.cuda()).dtype == torch.half and torch.is_autocast_enabled()
for scaler in (torch.cuda.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.amp.GradScaler()):
    assert scaler.scale(x.cuda()).tolist() == [2**16] * 2
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    x.cuda().neg()
assert "aten::neg" in profile.key_averages().table()


def f(x):
    return x.cuda() + torch.ones(2, device="cuda") * x.to("cuda")


for index in (0, 1):
    with torch.cuda.device(index):
        y = torch.compile(f, fullgraph=True)(x)
    assert y.tolist() == [2, 2] and y.device.index == index


@torch.jit.script
def scripted(x):
    return torch.ones_like(x) + torch.zeros(2, device=x.device)


assert scripted(x.cuda()).is_npu
assert dist.is_nccl_available()
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[0])
model(x).backward()
assert dist.get_backend() == "hccl" and model.module.weight.grad.tolist() == [[1, 1]]

cuda = torch.device("cuda:0")
backend = dist.group.WORLD._get_backend(cuda)
assert isinstance(backend, dist.ProcessGroupNCCL) and backend.get_hccl_comm_name(0)
sharded = FullyShardedDataParallel(nn.Linear(2, 1), device_id=cuda)
assert sharded(x).is_npu
for stage in (PipelineStage(model.module, 0, 1, cuda), PipelineStage(model, 0, 1, device=cuda)):
    assert stage.device == torch.device("npu:0")

# As on a card, PyTorch's own `broadcast` needs a capability.
with pytest.warns(CardWarning, match="TORCH_NPU_DEVICE_CAPABILITY"), pytest.raises(TypeError):
    dist.broadcast(x.cuda(), 0)
os.environ["TORCH_NPU_DEVICE_CAPABILITY"] = "8.0"
dist.broadcast(x.cuda(), 0)
dcp.save({"x": x.cuda()}, checkpoint_id="saved")
dcp.load(state := {"x": torch.zeros(2, device="cuda")}, checkpoint_id="saved")
assert state["x"].tolist() == [1, 1]
dist.barrier()
dist.destroy_process_group()

for place, index in [(lambda s, _: s.cuda(), 0), (lambda s, _: s.cuda(1), 1)]:
    assert torch.load(saved(x), map_location=place).device == torch.device("npu", index)
assert x.untyped_storage().to(device="cuda:1").is_cuda and x.storage().cuda("cuda:1").is_cuda
start, end = torch.Event("cuda", enable_timing=True), torch.Event(device=cuda, enable_timing=True)
start.record(), end.record()
assert start.elapsed_time(end) >= 0 and isinstance(start, torch.Event)
assert torch.profiler.schedule(wait=0, active=1)(0) == torch.profiler.ProfilerAction.RECORD_AND_SAVE
assert torch._utils._get_available_device_type() == "npu"
for device_ids in (None, [0], ["cuda:0", "cuda:1"]):
    parallel = nn.DataParallel(nn.Linear(2, 1).cuda(), device_ids)
    parallel(torch.arange(6.0).view(3, 2)).sum().backward()
    assert parallel.module.weight.grad.tolist() == [[6, 9]]
graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
    counter += 1
graph.replay()
graph.replay()
assert counter.item() == 2

for lacking in (torch.cuda.memory_snapshot, torch.cuda.utilization):
    with pytest.raises(NotImplementedError, match=r"the npujax stand-in has no torch\.npu"):
        lacking()
