"""For `torchrun`: trains on the device that it is given, in each of PyTorch's three ways."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

kind, rank = sys.argv[1], int(os.environ["LOCAL_RANK"])
device = torch.device("cpu")
if kind == "npu":
    import torch_npu

    device = torch.device("npu", rank)
    torch_npu.npu.set_device(device)
dist.init_process_group("hccl" if kind == "npu" else "gloo")


def ddp(model, **options):
    ids = [rank] if kind == "npu" else None
    return nn.parallel.DistributedDataParallel(model, ids, **options)


def with_a_hook(model):
    model = ddp(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


def with_an_unused_parameter(model):
    model.unused = nn.Parameter(torch.ones(1, device=device))
    return ddp(model, find_unused_parameters=True)


def losses(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1)).to(device))
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), []
    torch.manual_seed(rank + 1)
    x = torch.randn(8, 4).to(device)
    for _ in range(5):
        loss = (model(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        history.append(loss.item())
    return history


results = {f.__name__: losses(f) for f in (ddp, with_a_hook, with_an_unused_parameter)}
if kind == "npu":
    results["fully_shard"] = losses(fsdp.fully_shard)
    results["FullyShardedDataParallel"] = losses(fsdp.FullyShardedDataParallel)
if rank == 0:
    print(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
