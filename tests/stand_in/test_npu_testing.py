"""`torch_npu.testing`: its assertions must be able to fail."""

import random
import unittest
import warnings

import expecttest
import numpy as np
import pytest
import torch
from torch_npu import testing
from torch_npu.testing import common_utils, decorator

CASE = testing.TestCase()
ONES = np.ones(10, np.float32)
NAN, INF = float("nan"), float("inf")


def with_outliers(count):
    return np.repeat([2.0, 1.0], [count, 30_000 - count])


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (ONES, torch.ones(10, requires_grad=True).npu(), {}),
        (1e6 * ONES, 1.00005e6 * ONES, {}),
        (0 * ONES, 5e-5 * ONES, {}),
        (ONES, 1.005 * ONES, {"prec": 1e-2}),
        (ONES.astype(np.float16), 1.0005 * ONES, {}),
        (torch.ones(3).bfloat16(), torch.full((3,), 1.003), {}),
        (with_outliers(0), with_outliers(2), {}),
        ([ONES, (ONES, 3)], (ONES, [ONES, 3]), {}),
        (np.array([NAN, INF]), np.array([NAN, INF]), {}),
        (np.array([10**6]), np.array([10**6 + 1]), {}),
        (np.array([3]), np.array([4]), {"prec": 1}),
        (np.array([True]), torch.tensor([True]), {}),
        (np.float32(1), torch.tensor(1.0), {}),
        (np.ones((0, 2)), torch.ones(0, 2), {}),
        (torch.ones(2), torch.ones(2).int(), {"auto_trans_dtype": True}),
    ],
)
def test_rtol_equal_accepts(x, y, options):
    assert CASE.assertRtolEqual(x, y, **options) is None


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (ONES, 1.0005 * ONES, "10 of 10 elements"),
        (ONES.astype(np.float16), 1.002 * ONES, "more than 0.001"),
        (torch.ones(3).bfloat16(), torch.full((3,), 1.02).bfloat16(), "3 of 3"),
        (with_outliers(0), with_outliers(4), "4 of 30000"),
        (ONES, ONES[None], "shapes differ"),
        ([ONES], [ONES, ONES], "lengths differ"),
        ([ONES, ONES], [ONES, -ONES], "10 of 10"),
        (np.array([NAN, 1]), np.array([1, NAN]), "NaN"),
        (np.array([INF]), np.array([1.0]), "1 of 1"),
        (np.array([1000]), np.array([1001]), "1 of 1"),
        (np.arange(30_000) > 0, np.ones(30_000, bool), "1 of 30000"),
        (*(torch.tensor(with_outliers(n)).bfloat16() for n in (0, 1)), "1 of 30000"),
        (torch.ones(3).bfloat16(), torch.full((3,), 1.008).bfloat16(), "3 of 3"),
        (*[torch.full((3,), NAN).bfloat16()] * 2, "3 of 3"),
        (ONES, ONES.astype(np.int32), "dtypes differ"),
    ],
)
def test_rtol_equal_refuses(x, y, message):
    for pair in [(x, y), (y, x)]:
        with pytest.raises(AssertionError, match=message):
            CASE.assertRtolEqual(*pair)


def test_equal():
    x = torch.ones(2, 3).npu()
    for a, b in [(x.shape, (2, 3)), (x.dtype, torch.float32), (x, x.cpu() + 1e-6), (x.sum(), 6)]:
        CASE.assertEqual(a, b)
    for a, b in [(x.shape, (3, 2)), (x.dtype, torch.half), (x, x + 1e-4), ({1: x}, {1: -x})]:
        CASE.assertNotEqual(a, b)
        with pytest.raises(AssertionError):
            CASE.assertEqual(a, b)
    CASE.assertEqual(x, x + 1e-4, prec=1e-3)
    with pytest.raises(AssertionError, match="are equal"):
        CASE.assertNotEqual(x, x)


@pytest.mark.parametrize("seed", [None, 5])
def test_set_up_seeds(seed, monkeypatch):
    monkeypatch.setenv("SEED", str(seed)) if seed else monkeypatch.delenv("SEED", raising=False)
    CASE.setUp()
    assert torch.initial_seed() == torch.npu.initial_seed() == (seed or 666)
    assert random.random() == random.Random(seed or 666).random()


@pytest.mark.parametrize("shape", [5, (2, 3), [4], []])
@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_create_common_tensor(shape, dtype):
    np.random.seed(0)
    cpu, npu = testing.create_common_tensor([dtype, 29, shape], -9, 9)
    expected = np.random.RandomState(0).uniform(-9, 9, shape).astype(dtype)
    np.testing.assert_array_equal(npu.cpu().numpy(), expected, strict=True)
    npu.zero_()
    np.testing.assert_array_equal(cpu.numpy(), expected, strict=True)
    assert npu.is_npu


def test_only_a_third_device_skips():
    def skips(decorator):
        return getattr(decorator(lambda self: None), "__unittest_skip__", False)

    assert not skips(testing.SupportedDevices(["Ascend910B"]))
    assert [skips(testing.skipIfUnsupportMultiNPU(count)) for count in (2, 3)] == [False, True]
    assert not skips(common_utils.SkipIfNotGteCANNVersion("9.0.0"))


@pytest.mark.parametrize(
    ("dtype", "made"),
    [(torch.half, torch.half), (torch.bool, torch.bool), (torch.int64, torch.int32)],
)
def test_create_dtype_tensor(dtype, made, monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    cpu, npu = common_utils.create_dtype_tensor((9, 9), dtype, 29, -1, 1, no_zero=True)
    assert (npu.dtype, str(npu.device)) == (made, "npu:1") and torch.equal(cpu, npu.cpu())
    assert cpu.all() and cpu.float().abs().max() <= 1


def test_a_test_for_each_dtype_and_format():
    seen = []

    @decorator.instantiate_tests
    class Cases(testing.TestCase):
        @decorator.Dtypes(torch.half, torch.int32)
        @decorator.Formats(2)
        def test_add(self, device, dtype, npu_format):
            seen.append((self._testMethodName, self.npu_device, device, dtype, npu_format))

    assert (
        unittest.defaultTestLoader.loadTestsFromTestCase(Cases)
        .run(unittest.TestResult())
        .wasSuccessful()
    )
    assert seen == [
        ("test_add_float16_2", "npu:0", "npu", torch.half, 2),
        ("test_add_int32_2", "npu:0", "npu", torch.int32, 2),
    ]


def warn():
    warnings.warn("careful", stacklevel=1)


def maybe_warns(pattern):
    with CASE.maybeWarnsRegex(UserWarning, pattern):
        warn()


@pytest.mark.parametrize(
    ("assertion", "holds", "fails"),
    [
        (CASE.assertAlmostEqual, (ONES, ONES + 1e-3, 2), (ONES, ONES + 1e-3, 4)),
        (CASE.assertTensorsSlowEqual, [torch.ones(1)] * 2, (torch.ones(1), torch.ones(1).int())),
        (CASE.assertEqual, (range(2), torch.arange(2)), ({1: 2}.values(), [3])),
        (CASE.assertObjectIn, (ONES, [0, ONES]), ([], [[]])),
        (CASE.assertWarns, [warn], [lambda: None]),
        (CASE.assertNotWarn, [int], [warn]),
        (maybe_warns, ["care"], ["other"]),
    ],
)
def test_the_other_assertions(assertion, holds, fails):
    assert isinstance(CASE, expecttest.TestCase)
    assertion(*holds)
    with pytest.raises(AssertionError):
        assertion(*fails)
