"""For `torchrun` with two processes: the five fused collectives, and the groups that they name."""

import os
import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch.testing import assert_close
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from npujax.torch import CardWarning
from npujax.torch._settings import current as settings

rank = int(os.environ["LOCAL_RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
warnings.simplefilter("ignore", CardWarning)


def backend_of(group):
    return group._get_backend(torch.device("npu"))


hcom = backend_of(dist.group.WORLD).get_hccl_comm_name(rank)
dist.all_gather_object(names := [None, None], backend_of(dist.group.WORLD).get_hccl_comm_name(7))
assert names == [hcom, hcom] and hcom
with pytest.raises(RuntimeError, match="Invalid rank -1"):
    backend_of(dist.group.WORLD).get_hccl_comm_name(-1)

options = ProcessGroupHCCL.Options()
assert hasattr(ProcessGroupHCCL.Options, "hccl_config") and options.hccl_config == {}
options.hccl_config.update(group_name="experts", hccl_buffer_size=200)
assert ProcessGroupHCCL.Options().hccl_config == {}
experts = dist.new_group([0, 1], pg_options=options)
assert backend_of(experts).get_hccl_comm_name(rank, init_comm=False) == ""
dist.barrier(experts)
assert backend_of(experts).get_hccl_comm_name(rank, init_comm=False) == "experts"
alone = [dist.new_group([r]) for r in range(2)][rank]
hcom_alone = backend_of(alone).get_hccl_comm_name(rank)


def column(*values, dtype=torch.half):
    return torch.tensor(values, dtype=dtype, device="npu").view(-1, 1)


def flat(*tensors):
    return [None if tensor is None else tensor.flatten().tolist() for tensor in tensors]


reduce_scatter, all_gather = torch_npu.npu_mm_reduce_scatter_base, torch_npu.npu_all_gather_base_mm
all_reduce = torch_npu.npu_mm_all_reduce_base
to_experts, from_experts = torch_npu.npu_alltoallv_gmm, torch_npu.npu_gmm_alltoallv
sent, received = [[1, 1, 0, 1], [1, 0, 1, 0]][rank], [[1, 1, 1, 0], [0, 1, 1, 0]][rank]

for dtype in (torch.bfloat16, torch.half):
    make = partial(column, dtype=dtype)
    x, x2, bias = make(*[(1, 2), (3, 4)][rank]), make(10**rank), make(1)[0]
    assert flat(reduce_scatter(x, x2, hcom, 2, comm_mode="aiv")) == [[[31], [42]][rank]]
    assert flat(reduce_scatter(x, x2, hcom, 2, bias=bias)) == [[[33], [44]][rank]]
    product = [value * 10**rank for value in (1, 2, 3, 4)]
    assert flat(*all_gather(x, x2, hcom, 2)) == [product, [1, 2, 3, 4]]
    y, nothing = all_gather(x, x2, hcom, 2, bias=bias, gather_output=False)
    assert flat(y - 1) == [product] and nothing.shape == (0,) and y.dtype == dtype
    assert flat(all_reduce(x, x2, hcom), all_reduce(x, x2, hcom, bias=bias)) == [[31, 42], [33, 44]]
    assert all_reduce(x[None], x2, hcom, x3=make(1, 2)[None]).tolist() == [[[33], [46]]]
    assert flat(all_reduce(x, x2, hcom_alone)) == flat(x @ x2)

    tokens = make(*[(1, 2, 3), (4, 5)][rank])
    weights = make(*[(1, 10), (100, 1000)][rank]).view(2, 1, 1)
    y, shared, p = to_experts(tokens, weights, "experts", 2, sent, received, permute_out_flag=True)
    assert flat(p, shared) == [[[1, 4, 2], [5, 3]][rank], None]
    assert flat(y) == flat(make(*[(1, 4, 20), (500, 3000)][rank]))
    assert to_experts(tokens, weights, hcom, 2, sent, received, mm_x=x)[1:] == (None, None)
    back = from_experts(p, weights, hcom, 2, received, sent)
    assert flat(*back) == flat(make(*[(1, 20, 3000), (4, 500)][rank]), None)

# Ordinary sizes, against float64. Each rank draws the tensors of both.
torch.manual_seed(0)
xs, x2s = torch.randn(2, 6, 256).half(), torch.randn(2, 5, 256).half() / 16
exact = xs.double() @ x2s.double().mT
wide, wide2 = xs[rank].npu(), x2s[rank].npu().T


def check(got, expected):
    assert got.device.index == rank
    assert_close(got.cpu().double(), expected, rtol=2e-3, atol=2e-3)


def tensor_parallel(x, x2):
    return reduce_scatter(x, x2, hcom, 2), all_gather(x, x2, hcom, 2)[0], all_reduce(x, x2, hcom)


for run in (tensor_parallel, torch.compile(tensor_parallel, fullgraph=True)):
    with warnings.catch_warnings(action="error", category=CardWarning):
        scattered, gathered, total = run(wide, wide2)
    check(scattered, exact.sum(0).chunk(2)[rank])
    check(gathered, xs.flatten(0, 1).double() @ x2s[rank].double().T)
    check(total, exact.sum(0))

# A token comes back multiplied by both weights of its expert, of which each rank has three.
up, down = torch.randn(6, 4, 256).half() / 16, torch.randn(6, 4, 7).half() / 2
for choices in ([[0, 0, 2, 3, 5, 5], [1, 2, 2, 2, 4, 5]], [[0, 0, 1, 1, 2, 2], [0] * 6]):
    counts = torch.stack([torch.tensor(ids).bincount(minlength=6) for ids in choices])
    own = slice(3 * rank, 3 * rank + 3)
    there, here = counts[rank].tolist(), counts[:, own].flatten().tolist()
    shared_expert = {"mm_x": wide, "mm_weight": wide2.T, "trans_mm_weight": True}
    hidden, shared, _ = to_experts(
        wide, up[own].npu(), hcom, 2, there, here, trans_gmm_weight=True, **shared_expert
    )
    y, same = from_experts(
        hidden, down[own].npu(), hcom, 2, here, there, mm_x=wide, mm_weight=wide2
    )
    chosen = up[choices[rank]].double(), down[choices[rank]].double()
    check(y, torch.einsum("th,tnh,tnm->tm", xs[rank].double(), *chosen))
    check(shared, exact[rank])
    check(same, exact[rank])

dispatch = partial(to_experts, tokens, weights, hcom, 2)
many_experts = weights.new_ones(129, 1, 1), hcom, 2, [0] * 258, [0] * 258
for message, call in [
    ("256 <= k < 65535, but got a k of 1", partial(all_gather, x, x2, hcom, 2)),
    ("2, 4, 8, 16 or 32 ranks, but got 1", partial(reduce_scatter, wide, wide2, hcom_alone, 1)),
    ("bias of zeros.*differs", partial(reduce_scatter, x, x2, hcom, 2, bias=bias)),
    ("no float32", partial(all_reduce, x.float(), x2.float(), hcom)),
    ("the chip 910_93, but this is the 910B3", partial(dispatch, sent, received)),
    ("8 to 128 ranks, but got 2", partial(from_experts, p, weights, hcom, 2, received, sent)),
    ("at most 256 experts", partial(to_experts, tokens[:0], *many_experts)),
]:
    with pytest.warns(CardWarning, match=message):
        call()
with patch.object(settings, "chip", "910_93"), pytest.warns(CardWarning) as caught:
    dispatch(sent, received)
assert ["8 to 128 ranks" in str(warning.message) for warning in caught] == [True]

for message, call in [
    ("hcom must name a process group", partial(all_reduce, x, x2, "nameless")),
    ("world size must be that of the group", partial(all_gather, x, x2, hcom, 4)),
    ("2 ranks must divide the rows", partial(reduce_scatter, x[:1], x2, hcom, 2)),
    ("x2 must have 256 rows", partial(all_reduce, wide, x2, hcom)),
    ("x2 dtype must be FLOAT16", partial(all_reduce, x, x2.bfloat16(), hcom)),
    ("x3 shape", partial(all_reduce, x, x2, hcom, x3=x2)),
    ("send_counts must hold 2 . 2 counts", partial(dispatch, sent[:2], received)),
    ("send_counts must add up", partial(dispatch, [9, 0, 0, 0], received)),
    ("the ranks of a collective disagree", partial(dispatch, sent, [2, 2, 2, 2])),
    (
        "derivative of npu_mm_all_reduce_base",
        all_reduce(x.requires_grad_(), x2, hcom).sum().backward,
    ),
]:
    with pytest.raises(RuntimeError, match=message):
        call()
for name, call in [
    ("reduce_op", partial(reduce_scatter, x, x2, hcom, 2, reduce_op="max")),
    ("gather_index", partial(all_gather, x, x2, hcom, 2, gather_index=1)),
    ("output_dtype", partial(all_gather, x, x2, hcom, 2, output_dtype=torch.half)),
    ("antiquant_scale", partial(all_reduce, x, x2, hcom, antiquant_scale=x2)),
    ("comm_turn", partial(all_reduce, x, x2, hcom, comm_turn=1)),
    ("send_counts_tensor", partial(dispatch, sent, received, send_counts_tensor=x2)),
    ("8-bit", partial(all_reduce, x.char(), x2.char(), hcom)),
]:
    with pytest.raises(NotImplementedError, match=name):
        call()
dist.barrier()
dist.destroy_process_group()
