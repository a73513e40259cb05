"""For `torchrun` with two processes: ranks that disagree, or that meet in another order."""

import gc
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_npu

from npujax.torch._hccl import jobs

rank = int(os.environ["LOCAL_RANK"])
other = 1 - rank
torch.npu.set_device(rank)
dist.init_process_group("hccl", timeout=timedelta(seconds=60))


def own(size=4, dtype=torch.float32):
    return torch.full([size], rank + 1, device="npu", dtype=dtype)


def disagreement(match):
    return pytest.raises(RuntimeError, match=f"disagree: rank . sends {match}")


for dtypes in [(torch.float16, torch.bfloat16), (torch.int32, torch.float32)]:
    x = own(dtype=dtypes[rank])
    with disagreement(f"{dtypes[0]} to rank 1, which expects {dtypes[1]}"):
        dist.all_reduce(x)
    with disagreement("torch"):
        dist.broadcast(x, 0)
    with disagreement("torch"):
        dist.all_gather_into_tensor(x.new_empty(8), x)
    with disagreement("torch"):
        dist.all_reduce(x, async_op=True).wait()
    with disagreement("torch"):
        dist.all_reduce(x.clone(), async_op=True).get_future().wait()
    dist.all_reduce(x, async_op=True)
    with disagreement("torch"):
        x.tolist()
    assert x.tolist() == [rank + 1] * 4
with disagreement("data for ReduceOp.SUM"):
    dist.all_reduce(own(), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])

hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
square = torch.ones(256, 256, device="npu", dtype=[torch.float16, torch.bfloat16][rank])
with disagreement("torch.float16"):
    torch_npu.npu_mm_all_reduce_base(square, square, hcom)
with disagreement("torch.float16"):
    torch_npu.npu_all_gather_base_mm(square, square, hcom, 2)

for sent in (own(2), own(8), own(0), own(4, torch.int32)):
    x = own()
    with disagreement(f"{len(sent)} values of {sent.dtype} to rank 1, which expects 4"):
        dist.send(sent, 1) if rank == 0 else dist.recv(x, 0)
    assert x.tolist() == [rank + 1] * 4

# Several messages are on their way at once, both ways, and arrive in order.
inbox = [own(size) for size in (3, 0, 5)]
works = [dist.irecv(x, other) for x in inbox] + [dist.isend(own(n) * n, other) for n in (3, 0, 5)]
assert all(work.wait(timedelta(seconds=30)) for work in works)
assert [x.tolist() for x in inbox] == [[n * (other + 1)] * n for n in (3, 0, 5)]
assert dist.send(own(), 0) is None if rank == 1 else dist.recv(own()) == 1

total, message = own(), own()
if rank == 0:
    work = dist.all_reduce(total, async_op=True)
    dist.send(message * 7, 1)
    work.wait()
else:
    dist.recv(message, 0)
    dist.all_reduce(total)
assert total.tolist() == [3] * 4 and message[0] == [1, 7][rank]

# Two groups in opposite orders. Nothing waits, and using a tensor still finds its result.
groups, sums = [dist.new_group(), dist.new_group()], [own(), own() * 10]
for index in (rank, other):
    dist.all_reduce(sums[index], group=groups[index], async_op=True)
assert [x[0].item() for x in sums] == [3, 30]

# What was sent in the background is freed like any other tensor.
gc.collect()
before = torch.npu.memory_allocated()
dist.all_reduce(own(2**18), async_op=True).wait()
for job in list(jobs._jobs):
    job.thread.join()
assert torch.npu.memory_allocated() <= before
dist.destroy_process_group()
