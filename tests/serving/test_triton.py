"""Triton's kernels on `npu` tensors. PyTorch on the CPU gives the expected values."""

import os

import pytest
import torch
import torch_npu
import triton
import triton.language as tl

BF16 = torch.bfloat16


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def apply(x_pointer, y_pointer, count, F: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_pointer + places, mask=places < count, other=0.0)
    tl.store(y_pointer + places, F(x), mask=places < count)


def applied(f, x, dtype=None, block=8):
    y = torch.zeros(len(x), dtype=dtype or x.dtype, device="npu")
    apply[lambda given: [triton.cdiv(len(x), given["BLOCK"])]](x.npu(), y, len(x), f, BLOCK=block)
    return y.cpu()


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "ours, expected",
    [
        (lambda x: x * x, torch.square),
        (lambda x: x + x * 1.5, lambda x: x + x * 1.5),
        (lambda x: -tl.abs(x), lambda x: -x.abs()),
        (lambda x: tl.where(x < -0.5, x, 2.0), lambda x: x.where(x < -0.5, 2)),
        (lambda x: tl.maximum(x, -x), torch.abs),
        (lambda x: (x * 9).to(tl.int32), lambda x: (x * 9).trunc()),
    ],
)
def test_arithmetic_is_rounded_as_pytorchs(ours, expected, dtype):
    x = torch.cat([torch.tensor([2, 3], dtype=dtype), random(19, dtype=dtype)])
    assert torch.equal(applied(ours, x), expected(x))


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_rounds_to_nearest_with_ties_to_even(dtype):
    unit = torch.finfo(dtype).eps
    x = torch.cat([1 + unit * torch.tensor([0.5, 0.75, 1.5]), 9 * random(50)])
    narrow = applied(lambda x: x, x, dtype)
    assert torch.equal(narrow.float(), x.to(dtype).float())
    assert torch.equal(applied(lambda x: x, narrow, torch.float32), narrow.float())


def test_a_cast_towards_zero_and_one_that_saturates():
    x = torch.tensor([1.0078, -1.0078, 3.0])
    cut = applied(lambda x: x.to(tl.bfloat16, fp_downcast_rounding="rtz"), x)
    assert cut.tolist() == [1, -1, 3]
    assert applied(lambda x: x, 1e3 * x, torch.float8_e4m3fn).tolist() == [448, -448, 448]


def test_a_long_sum_of_bfloat16_does_not_stall():
    ones = torch.ones(1024, dtype=BF16)
    assert applied(lambda x: x * tl.sum(x), ones, block=1024)[0] == 1024
    assert applied(tl.cumsum, ones, block=1024)[-1] == 1024


def test_a_product_of_bfloat16():
    x = random(16, 16, dtype=BF16)

    def squared(flat):
        return tl.dot(flat.reshape(16, 16), flat.reshape(16, 16)).reshape(256)

    got = applied(squared, x.flatten(), torch.float32, block=256)
    torch.testing.assert_close(got.view(16, 16), x.float() @ x.float())


def test_ascends_slices_in_a_block_that_is_no_power_of_two():
    def moved(x):
        evens = tl.extract_slice(x, offsets=(0,), sizes=(3,), strides=(2,))
        return tl.insert_slice(x, evens * tl.get_element(x, (1,)), (3,), (3,), (1,))

    assert applied(moved, torch.arange(1.0, 7), block=6).tolist() == [1, 2, 3, 2, 6, 10]
    with pytest.raises(Exception, match="from 4 to 6 does not fit an axis of 6"):
        applied(lambda x: tl.extract_slice(x, (4,), (3,), (1,)), torch.ones(6), block=6)


@triton.autotune([triton.Config({"BLOCK": 2}), triton.Config({"BLOCK": 4})], key=["count"])
@triton.jit
def add_one(pointer, count, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(pointer + places, tl.load(pointer + places, places < count) + 1, places < count)


def test_a_tuned_kernel_runs_once_and_writes_through_a_view():
    x = torch.zeros(8).npu()
    add_one[(1,)](x[2:], 3)
    assert x.tolist() == [0, 0, 1, 1, 1, 0, 0, 0]


def test_a_graph_runs_a_kernel_at_each_replay_and_not_before():
    x, graph, grids = torch.zeros(3).npu(), torch.npu.NPUGraph(), []
    with torch.npu.graph(graph):
        add_one[lambda given: grids.append(given) or (1,)](x, 3)
        doubled = 2 * x
    assert x.tolist() == [0, 0, 0]
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [4, 4, 4] and len(grids) == 1


def test_under_torch_compile():
    def f(x):
        y = 2 * x
        add_one[(1,)](y, 3)
        return y + x

    assert torch.compile(f)(torch.ones(3).npu()).tolist() == [4, 4, 4]


def test_the_driver_is_the_chips_and_the_environment_is_left_alone():
    properties = triton.runtime.driver.active.utils.get_device_properties(0)
    chip = torch_npu.npu.get_device_properties(0)
    assert properties == {"num_aicore": chip.cube_core_num, "num_vectorcore": chip.vector_core_num}
    assert "TRITON_INTERPRET" not in os.environ
