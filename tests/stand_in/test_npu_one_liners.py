"""The old one-line operators. Expected values are worked by hand, or are the CPU's."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

from npujax._ascend.common import dtype_numbers
from npujax.torch import CardWarning, install
from npujax.torch._bridge import one_liners
from tests.stand_in.tensors import HALF, npu

pytestmark = pytest.mark.filterwarnings("error::npujax.torch.CardWarning")

IMAGE, VOLUME = [(1, 4, 5, 5), (6, 2, 2, 2), (6,)], [(1, 4, 3, 3, 3), (6, 2, 2, 2, 2), (6,)]
IN_2D, IN_3D = ([2, 1], [1, 0], [1, 2], 2), ([1, 2, 1], [0, 1, 0], [1, 1, 1], 2)


def extreme(find):
    return lambda x: (find(x, 1, True).values, find(x, 1, True).indices.int())


# An operator, its tensors' shapes, its other arguments, and the same on the CPU.
WITH_BACKWARD = [
    ("npu_silu", [(2, 3)], (), lambda x: x * x.sigmoid()),
    ("npu_mish", [(2, 3)], (), lambda x: x * x.exp().log1p().tanh()),
    ("_npu_dtype_cast", [(2, 3)], (torch.float32,), torch.clone),
    ("npu_dtype_cast", [(2, 3)], (HALF,), torch.Tensor.half),
    ("npu_dtype_cast", [(2, 3)], (15,), torch.Tensor.bfloat16),
    ("npu_max", [(2, 3)], (1, True), extreme(torch.max)),
    ("npu_min", [(2, 3)], (1, True), extreme(torch.min)),
    ("npu_bmmV2", [(2, 3, 4), (4, 5)], ([],), torch.matmul),
    ("npu_bmmV2", [(2, 3, 4), (2, 4, 5)], ([3, 5],), lambda a, b: (a @ b).sum(0)),
    ("npu_convolution", IMAGE, IN_2D, lambda *tensors: F.conv2d(*tensors, *IN_2D)),
    ("npu_convolution", VOLUME, IN_3D, lambda *tensors: F.conv3d(*tensors, *IN_3D)),
]
WITH_OUT = [
    ("npu_slice", [(3, 4)], ([1, 0], [2, 3]), lambda x: x[1:3, :3]),
    ("npu_transpose", [(2, 3, 4)], ([2, 0, 1], False), lambda x: x.permute(2, 0, 1)),
    ("npu_reshape", [(2, 3)], ([6],), torch.flatten),
    ("npu_broadcast", [(1, 3)], ([2, 2, 3],), lambda x: x.repeat(2, 2, 1)),
    ("npu_sort_v2", [(3, 4)], (0, True), lambda x: -(-x).sort(0).values),
    ("npu_indexing", [(5, 4)], ([0, 1], [5, 3], [2, 1]), lambda x: x[::2, 1:3]),
    ("npu_conv2d", IMAGE, IN_2D, lambda *tensors: F.conv2d(*tensors, *IN_2D)),
    ("npu_conv3d", VOLUME, IN_3D, lambda *tensors: F.conv3d(*tensors, *IN_3D)),
]
WITHOUT_BACKWARD = [
    *WITH_OUT,
    ("npu_pad", [(2, 3, 4)], ([1, 2, 3],), lambda x: F.pad(x, [0, 0, 3, 0, 1, 2])),
    ("npu_layer_norm_eval", [(2, 3)], ([3],), lambda x: F.layer_norm(x, [3])),
]


def each(rows):
    names = "name", "shapes", "options", "formula"
    return pytest.mark.parametrize(names, rows, ids=[row[0] for row in rows])


def first(result):
    return result[0] if isinstance(result, tuple) else result


def both_sides(shapes):
    on_npu = [npu(*shape).to("npu:1").requires_grad_() for shape in shapes]
    return on_npu, [tensor.detach().cpu().requires_grad_() for tensor in on_npu]


def test_every_operator_has_a_test():
    own_tests = {"npu_silu_", "one_", "npu_one_hot", "npu_softmax_cross_entropy_with_logits"}
    in_tables = {row[0] for row in WITH_BACKWARD + WITHOUT_BACKWARD}
    assert in_tables | own_tests == {operator.name for operator in one_liners.OPERATORS}


@each(WITH_BACKWARD + WITHOUT_BACKWARD)
def test_the_result_is_a_new_contiguous_tensor_whatever_autocast_says(
    name, shapes, options, formula
):
    on_npu, on_cpu = both_sides(shapes)
    with torch.autocast("npu"):
        result = getattr(torch_npu, name)(*on_npu, *options)
    assert_close(result, formula(*on_cpu), check_device=False)
    assert first(result).is_contiguous() and first(result).device == on_npu[0].device
    first(result).detach().zero_()
    assert_close(on_npu, on_cpu, check_device=False)
    with pytest.raises(NotImplementedError, match=f"{name} needs npu tensors"):
        getattr(torch_npu, name)(*on_cpu, *options)


@each(WITH_BACKWARD)
def test_gradients(name, shapes, options, formula):
    on_npu, on_cpu = both_sides(shapes)

    def loss(*tensors):
        return first(getattr(torch_npu, name)(*tensors, *options)).float().sin().sum()

    expected = torch.autograd.grad(first(formula(*on_cpu)).float().sin().sum(), on_cpu)
    assert_close(torch.autograd.grad(loss(*on_npu), on_npu), expected, check_device=False)
    assert_close(torch.func.grad(loss)(*on_npu), expected[0], check_device=False)


@each(WITHOUT_BACKWARD)
def test_a_backward_pass_that_a_card_lacks(name, shapes, options, formula):
    result = getattr(torch_npu, name)(*both_sides(shapes)[0], *options)
    with pytest.raises(RuntimeError, match=f"derivative of {name} is not implemented"):
        result.sum().backward()


@each(WITH_OUT)
def test_out(name, shapes, options, formula):
    tensors, out = [npu(*shape) for shape in shapes], npu(0)
    assert getattr(torch_npu, name)(*tensors, *options, out=out) is out
    assert_close(out.cpu(), formula(*(tensor.cpu() for tensor in tensors)))
    with pytest.raises(RuntimeError, match="out must have dtype"):
        getattr(torch_npu, name)(*tensors, *options, out=out.half())


@pytest.mark.parametrize("name", dtype_numbers.NAMES.values())
def test_each_dtypes_number_is_pytorchs(name):
    warnings.simplefilter("ignore", CardWarning)
    assert torch_npu.npu_dtype_cast(npu(1), getattr(torch, name)).dtype == getattr(torch, name)


def test_writes_in_place_go_through_a_view():
    x = torch.full((2, 2), 2.0).npu()
    column = x[:, 0]
    assert torch_npu.npu_silu_(column) is column and torch_npu.one_(x[1]).tolist() == [1, 1]
    assert_close(x.cpu(), torch.tensor([[1.761594, 2], [1, 1]]))


def test_layer_norm_reshapes_its_parameters():
    x, weight, bias = npu(2, 3, 4), npu(12), npu(1, 12, seed=1)
    got = torch_npu.npu_layer_norm_eval(x, [3, 4], weight, bias, 0.5)
    assert_close(got.flatten(1), F.layer_norm(x.flatten(1), [12], weight, bias[0], 0.5))


def test_cross_entropys_gradient_takes_the_labels_to_sum_to_one():
    x = torch.tensor([[1.0, 3.0]]).log().npu().requires_grad_()
    labels = torch.tensor([[2.0, 0.0]]).npu().requires_grad_()
    loss = torch_npu.npu_softmax_cross_entropy_with_logits(x, labels)
    (3 * loss).sum().backward()
    assert loss.tolist() == pytest.approx([2.772589]) and labels.grad is None
    assert x.grad[0].tolist() == pytest.approx([-5.25, 2.25])


@pytest.mark.usefixtures("restored_settings")
@pytest.mark.parametrize(("chip", "dtype"), [("910B3", torch.float32), ("950", torch.int32)])
def test_one_hot(chip, dtype):
    install(chip=chip)
    got = torch_npu.npu_one_hot(
        torch.tensor([1, 7, -1]).int().npu(), depth=2, on_value=5, off_value=3
    )
    assert (got.tolist(), got.dtype) == ([[3, 5], [3, 3], [3, 3]], dtype)


@pytest.mark.parametrize(
    ("message", "call", "expected"),
    [
        ("size of -1.*fails", lambda x: torch_npu.npu_slice(x, [1], [-1]), [1, 2]),
        ("size of -1.*fails", lambda x: torch_npu.npu_reshape(x, [1, -1]), [[0, 1, 2]]),
        ("size of -1.*fails", lambda x: torch_npu.npu_broadcast(x, [1, -1]), [[0, 1, 2]]),
        ("bounds.*fails", lambda x: torch_npu.npu_indexing(x, [1], [9], [1]), [1, 2]),
        ("no int8.*fails", lambda x: torch_npu.npu_bmmV2(x.char(), x.char(), []), 5),
        ("unwritten.*differs", lambda x: torch_npu.npu_reshape(x, [3], True), [0, 1, 2]),
        ("no float64.*differs", lambda x: torch_npu.npu_dtype_cast(x, torch.float64), [0, 1, 2]),
    ],
)
def test_a_cards_limit_is_a_warning(message, call, expected):
    with pytest.warns(CardWarning, match=message):
        assert call(torch.arange(3.0).npu()).tolist() == expected


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (
            NotImplementedError,
            "dtype=290",
            lambda x: torch_npu.npu_dtype_cast(x, torch_npu.hifloat8),
        ),
        (NotImplementedError, "dtype=200", lambda x: torch_npu.npu_dtype_cast(x, 200)),
        (NotImplementedError, "input_dtype", lambda x: torch_npu.npu_dtype_cast(x, HALF, HALF)),
        (NotImplementedError, "num_classes", lambda x: torch_npu.npu_one_hot(x, 0)),
        (NotImplementedError, "end_mask", lambda x: torch_npu.npu_indexing(x, [0], [1], [1], 0, 1)),
        (RuntimeError, "strides", lambda x: torch_npu.npu_indexing(x, [2], [0], [-1])),
        (RuntimeError, "offsets must have 1", lambda x: torch_npu.npu_slice(x, [0, 0], [1])),
        (RuntimeError, "at most 2 entries", lambda x: torch_npu.npu_pad(x, [1, 1, 1])),
        (RuntimeError, "4 or 5", lambda x: torch_npu.npu_convolution(x, x, None, [], [], [], 1)),
    ],
)
def test_what_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call(npu(3))


def test_compiled():
    def f(x):
        top, indices = torch_npu.npu_max(torch_npu.npu_silu(x), 1)
        return top * torch_npu.npu_one_hot(indices, depth=3)[:, 0] + top

    x = npu(4, 3).requires_grad_()
    got, expected = torch.compile(f, fullgraph=True)(x), f(x)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
