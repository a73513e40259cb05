"""What `transfer_to_npu` makes of each way to say `cuda`."""

import io
import threading

import torch
import torch.distributed as dist
from torch import nn
from torch_npu.contrib import transfer_to_npu  # noqa: F401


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
dist.destroy_process_group()
