"""For `torchrun` with two processes: each collective's result over `hccl`, under `--strict`."""

import os
import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from npujax.torch import CardWarning
from npujax.torch._settings import current as settings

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

# A card counts elements and compares no shapes, so the whole may be stacked, joined or flat.
both = torch.stack([torch.arange(6.0), torch.arange(6.0) + 10])
for shape in [(2, 2, 3), (4, 3), (12,), (3, 4)]:
    dist.all_gather_into_tensor(whole := blank(shape), table)
    assert whole.flatten().tolist() == both.flatten().tolist()
    dist.reduce_scatter_tensor(part := blank((2, 3)), whole)
    assert part.flatten().tolist() == (2 * both[rank]).tolist()
dist.all_gather_into_tensor(whole := blank(2), own()[0])
assert whole.tolist() == [1, 11]
whole[rank] = 5 + rank  # The input may be this rank's part of the output.
dist.all_gather_into_tensor(whole, whole[rank : rank + 1])
assert whole.tolist() == [5, 6]
for whole, message in [(blank(5), "2 times the elements"), (blank(4).half(), "the same type")]:
    with pytest.raises(RuntimeError, match=message):
        dist.all_gather_into_tensor(whole, own())
    with pytest.raises(RuntimeError, match=message):
        dist.reduce_scatter_tensor(own(), whole)

# The ranks' parts may differ in size, but each must know the others'.
dist.all_gather(parts := [blank(1), blank(2)], own()[: rank + 1])
assert torch.cat(parts).tolist() == [1, 11, 12]
dist.reduce_scatter(x := blank(2 * rank), [blank(0), own()])
assert x.tolist() == [12, 14] * rank
dist.all_to_all_single(x := blank(4 * rank), own(), [2 * rank] * 2, [0, 2])
assert x.tolist() == [1, 2, 11, 12] * rank
for collective in (dist.all_reduce, partial(dist.broadcast, src=0)):
    with pytest.raises(RuntimeError, match="rank 0 sends 4 bytes to rank 1, which expects 8"):
        collective(blank(1 + rank))

INTEGERS = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
for dtype in [torch.bool, *INTEGERS, *FLOATS, torch.float8_e4m3fn, torch.float8_e5m2]:
    values = torch.tensor([[0, 1], [2, 3]]).to(dtype).npu()
    dist.broadcast(x := values[rank].clone(), 1)
    dist.all_gather_into_tensor(whole := torch.empty_like(values), values[rank])
    dist.all_to_all_single(swapped := torch.empty_like(x), values[rank])
    dist.gather(x, parts := [torch.empty_like(x) for _ in range(2 * rank)], dst=1)
    dist.send(values[0], 1) if rank == 0 else dist.recv(x, 0)
    assert whole.tolist() == values.tolist() and swapped.tolist() == values[:, rank].tolist()
    assert x.tolist() == values[1 - rank].tolist()
    assert [part.tolist() for part in parts] == [values[1].tolist()] * 2 * rank


def reduced(dtype, op="SUM", first=3, second=5):
    x = torch.tensor([first, second][rank], dtype=dtype).npu()
    dist.all_reduce(x, getattr(dist.ReduceOp, op))
    return x.item()


for dtype in [*INTEGERS[:5], *FLOATS[:3]]:
    assert [reduced(dtype, op) for op in ("SUM", "PRODUCT", "MIN", "MAX")] == [8, 15, 3, 5]
dist.all_reduce(x := torch.tensor([True, rank == 1, False]).npu())
assert x.view(torch.uint8).tolist() == [1, 1, 0]
for factor in (0.5, torch.tensor([0.5]).npu()):
    dist.all_reduce(x := own(), dist._make_nccl_premul_sum(factor))
    dist.reduce_scatter_tensor(y := blank(1), own(), dist._make_nccl_premul_sum(factor * 4))
    assert x.tolist() == [6, 7] and y.item() == 24 + 4 * rank
with pytest.warns(CardWarning, match="only a 950 reduces float64.*differs on a card"):
    assert reduced(torch.float64) == 8


def scattered(dtype):
    dist.reduce_scatter_tensor(x := torch.zeros(1, dtype=dtype).npu(), own().to(dtype))
    return x.item()


def transposed():
    dist.all_reduce(x := table.clone().T)
    dist.send(x, 1) if rank == 0 else dist.recv(x := blank((2, 3)).T, 0)
    return x.T.tolist()


# What a card refuses still runs, unless the stand-in is strict. Then no rank has begun it.
NEED_A_950 = [
    ("uint64 needs a 950", partial(reduced, torch.uint64, "MAX", 2**63 + 1), 2**63 + 1),
    ("AVG on torch.int32 needs a 950", partial(reduced, torch.int32, "AVG", -3, 0), -1),
]
ALWAYS_REFUSED = [
    ("Unsupported data type.*uint16", partial(reduced, torch.uint16), 8),
    ("Unsupported data type.*float8_e5m2", partial(reduced, torch.float8_e5m2), 8),
    ("Unsupported data type.*reduce-scatter", partial(scattered, torch.uint8), 12 + 2 * rank),
    ("Cannot use ReduceOp.BAND", partial(reduced, torch.int32, "BAND"), 1),
    ("Cannot use ReduceOp.BOR", partial(reduced, torch.int32, "BOR"), 7),
    ("Cannot use ReduceOp.BXOR", partial(reduced, torch.int32, "BXOR"), 6),
    ("Tensors must be contiguous", transposed, [[10, 12, 14], [16, 18, 20]]),
]
for message, call, expected in NEED_A_950 + ALWAYS_REFUSED:
    with pytest.raises(CardWarning, match=message):
        call()
    with patch.object(settings, "strict", False), pytest.warns(CardWarning, match=message):
        assert call() == expected
with patch.object(settings, "chip", "950"), warnings.catch_warnings(action="error"):
    assert [call() for _, call, _ in NEED_A_950] == [expected for *_, expected in NEED_A_950]
    assert reduced(torch.float64) == 8

graph, x = torch.npu.NPUGraph(), own()
with torch.npu.graph(graph):
    dist.all_reduce(x, async_op=True).wait()
    dist.all_gather_into_tensor(gathered := blank(4), x + rank)
assert x.tolist() == own().tolist()
for expected in ([12, 14, 13, 15], [24, 28, 25, 29]):
    graph.replay()
    assert gathered.tolist() == expected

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
