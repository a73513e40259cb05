"""For `torchrun` with two processes: each collective's result over `hccl`."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist

from npujax.torch import CardWarning

rank = int(os.environ["LOCAL_RANK"])
torch.npu.set_device(rank)
assert dist.is_hccl_available()
dist.init_process_group("hccl")
assert dist.get_backend() == "hccl"


def own():
    return torch.tensor([1.0, 2.0], device="npu") + 10 * rank


def blank(size):
    return torch.zeros(size, device="npu")


for op, expected in [("SUM", [12, 14]), ("AVG", [6, 7]), ("MAX", [11, 12])]:
    for dtype in (torch.float32, torch.bfloat16):
        work = dist.all_reduce(x := own().to(dtype), getattr(dist.ReduceOp, op), async_op=True)
        (result,) = work.get_future().wait()
        assert work.wait() and result.device == x.device and x.tolist() == expected

dist.broadcast(x := own(), 1)
assert x.tolist() == [11, 12]
dist.reduce(x := own(), 0)
assert rank == 1 or x.tolist() == [12, 14]
dist.all_gather(parts := [blank(2), blank(2)], own())
dist.all_gather_into_tensor(whole := blank(4), own())
assert torch.cat(parts).tolist() == whole.tolist() == [1, 2, 11, 12]
dist.reduce_scatter(x := blank(1), list(own().chunk(2)))
dist.reduce_scatter_tensor(y := blank(1), own())
assert x.item() == y.item() == 12 + 2 * rank
dist.all_to_all(parts := [blank(1), blank(1)], list(own().chunk(2)))
dist.all_to_all_single(whole := blank(2), own())
assert torch.cat(parts).tolist() == whole.tolist() == [1 + rank, 11 + rank]
dist.scatter(x := blank(1), list(own().chunk(2)) if rank == 0 else None)
assert x.item() == 1 + rank

x = own()
dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
assert x.tolist() == [1, 2]
exchange = [dist.P2POp(dist.isend, own(), 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
for work in dist.batch_isend_irecv(exchange):
    work.wait()
assert x.tolist() == [11 - 10 * rank, 12 - 10 * rank]

table = torch.arange(6.0, device="npu").view(2, 3) + 10 * rank
before = table.tolist()
for view in (table[:, 0], table[0, :1].expand(2)):  # With gaps, and with overlaps.
    for collective in [
        dist.all_reduce,
        partial(dist.broadcast, src=0),
        partial(dist.reduce, dst=0),
        partial(dist.send, dst=1 - rank),
        partial(dist.recv, src=1 - rank),
        partial(dist.all_gather, [blank(2), blank(2)]),
        partial(dist.all_gather_into_tensor, blank(4)),
        partial(dist.all_to_all_single, input=own()),
        partial(dist.reduce_scatter_tensor, input=blank(4)),
        lambda view: dist.all_gather([blank(2), view], own()),
    ]:
        with pytest.raises(RuntimeError, match="Tensors must be contiguous"):
            collective(view)
        assert table.tolist() == before

# The ranks lay the same values out in different ways.
image = torch.arange(24.0).view(1, 2, 3, 4)
dist.all_reduce(x := (image.contiguous(memory_format=torch.channels_last) if rank else image).npu())
assert x.tolist() == (2 * image).tolist()
dist.all_gather(parts := [blank((3, 2)).T, blank((3, 2)).T], table)
assert parts[rank].tolist() == before and parts[1][1, 0] == 13
with pytest.raises(CardWarning, match="Tensors must be contiguous"):  # This runs under --strict.
    dist.all_reduce(table.T)

dist.all_gather_object(names := [None, None], f"rank {rank}")
assert names == ["rank 0", "rank 1"]
with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
    dist.all_reduce(torch.ones(1))
mixed = dist.new_group(backend="cpu:gloo,npu:hccl")
for x in (own(), own().cpu()):
    dist.all_reduce(x, group=mixed)
    assert x.tolist() == [12, 14]
dist.barrier()
dist.barrier(device_ids=[rank])
dist.destroy_process_group()
