"""`install(memory=...)`: each device's budget."""

import gc

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.nn.attention import SDPBackend, sdpa_kernel

from npujax.torch import install

pytestmark = pytest.mark.usefixtures("restored_settings")

MIB = 2**20


def leave_free(count):
    """On the second device, beside whatever other tests have left there."""
    gc.collect()
    install(memory=torch.npu.memory_allocated(1) + count)


def bytes_on(device, count):
    return torch.ones(count, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("size", ["1.5G", "1536M", "1.5 GiB", "1536mb", 1536 * MIB, 1536.0 * MIB])
def test_the_figures_follow_it(size):
    install(memory=size)
    gc.collect()
    free, total = torch.npu.mem_get_info(1)
    assert total == torch.npu.get_device_properties(1).total_memory == 1536 * MIB
    assert free == total - torch.npu.memory_allocated(1)
    kept = bytes_on("npu:0", 2 * MIB), bytes_on("npu:1", MIB)
    assert torch.accelerator.get_memory_info(1) == (free - kept[1].nbytes, total)


def test_it_may_be_filled_exactly_and_a_refusal_leaves_nothing_behind():
    leave_free(MIB)
    torch.npu.reset_peak_memory_stats(1)
    torch.npu.reset_accumulated_memory_stats(1)
    x = bytes_on("npu:1", MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory.*1.00 MiB \(NPU 1;"):
        x.clone()
    assert torch.npu.max_memory_allocated(1) == torch.npu.memory_allocated(1)
    assert torch.npu.mem_get_info(1)[0] == 0 and torch.npu.memory_stats(1)["num_ooms"] == 1
    cycle = [x]
    cycle.append(cycle)
    del x, cycle
    assert bytes_on("npu:1", MIB)[-1].cpu() == 1


def backward(x):
    x.requires_grad_()[0].backward()


@pytest.mark.parametrize(
    "grow",
    [
        torch.neg,
        torch_npu.npu_gelu,
        torch_npu.npu_silu,
        backward,
        lambda x: x.cpu().to(x.device),
        lambda x: x.new(len(x)),
        lambda x: x.resize_(2 * len(x)),
        lambda x: x.untyped_storage().resize_(2**50),
        lambda x: torch.neg(x, out=x.new_empty(0)),
        lambda x: torch.UntypedStorage(MIB, device=x.device),
        lambda x: torch.npu.caching_allocator_alloc(MIB, 1),
        lambda x: torch.zeros(2**50, device=x.device),  # The host could not allocate these.
        lambda x: x.new_empty(2**25, 2**25),
        lambda x: x.resize_(2**50),
        lambda x: x[:, None].expand(2**12, -1, 1) * x,
        lambda x: torch.mul(x.expand(2**30, -1), 2, out=x.new_empty(0)),
        lambda x: torch.arange(2**48, device=x.device),
        lambda x: x.repeat(2**30),
        lambda x: x.expand(2**30, -1).contiguous(),
        lambda x: torch.repeat_interleave(x[:1].long() * 2**48),
        lambda x: torch.bincount(x[:1].long() * 2**48),
        lambda x: torch.UntypedStorage(2**50, device=x.device),
        lambda x: torch_npu.npu_linear(x[:1].expand(2**24, 1), x[:1].expand(2**24, 1)),
    ],
)
def test_each_way_to_go_over(grow):
    leave_free(3 * MIB // 2)
    x = torch.ones(MIB // 4, device="npu:1")
    with pytest.raises(torch.OutOfMemoryError):
        grow(x)
    assert x.untyped_storage().nbytes() == MIB and x.sum().item() == MIB // 4


def test_a_result_fits_though_it_would_not_if_it_were_padded():
    x = torch.ones(1027, 64, device="npu:1")
    for rows in (1025, 1026, 1027):
        leave_free(x[:rows].nbytes)
        assert torch_npu.npu_gelu(x[:rows]).shape == (rows, 64)


def test_views_and_writes_in_place_take_nothing():
    leave_free(MIB)
    x = torch.full([MIB], True, device="npu:1")
    x.view(2, -1).T.logical_not_().expand(3, -1, -1)
    x.untyped_storage().resize_(0).resize_(MIB)
    assert torch.npu.mem_get_info(1)[0] == 0


def test_a_fraction_of_it():
    install(memory="1G")
    torch.npu.set_per_process_memory_fraction(0.125, 1)
    assert [torch.npu.get_per_process_memory_fraction(i) for i in (0, 1)] == [1, 0.125]
    assert torch.empty(200 * MIB, dtype=torch.uint8, device="npu:0").is_npu
    with pytest.raises(torch.OutOfMemoryError, match=r"128\.00 MiB allowed"):
        bytes_on("npu:1", 200 * MIB)
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.npu.set_per_process_memory_fraction(1.5)


def test_a_raw_block_counts_until_it_is_deleted():
    leave_free(MIB)
    address = torch.npu.caching_allocator_alloc(100, 1)
    assert torch.npu.mem_get_info(1)[0] == MIB - 100
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.mem_get_info(1)[0] == MIB
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 0.5}, {"attn_mask": torch.arange(512)[None] < 300}],
)
def test_pytorchs_attention_stores_no_weight_for_each_pair(options):
    """Those would take 4 MiB here, and a card has none."""

    def run(device):
        torch.manual_seed(0)
        tensors = [torch.randn(1, heads, 512, 8).to(device).requires_grad_() for heads in (4, 2, 2)]
        moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
        out = F.scaled_dot_product_attention(*tensors, enable_gqa=True, **moved)
        return out, torch.autograd.grad(out.square().sum(), tensors)

    leave_free(MIB)
    got = run("npu:1")
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(got, run("cpu"), check_device=False)
        with pytest.raises(torch.OutOfMemoryError):
            run("npu:1")
