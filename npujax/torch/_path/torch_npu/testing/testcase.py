import os
import random
import unittest
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch

from .common_utils import set_npu_device

try:
    from expecttest import TestCase as _Base
except ModuleNotFoundError:  # Only the `assertExpectedInline` methods need it.
    from unittest import TestCase as _Base  # type: ignore[assignment]


def run_tests() -> None:
    unittest.main()


class TestCase(_Base):
    precision = 1e-5  # Of `assertEqual`.
    exact_dtype = False
    maxDiff = None
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fails if more than a share `prec` of the elements miss `prec`, absolutely and relatively.

        Where either side has 16 bits, `prec16` takes its place. Every element of bfloat16 must
        be within it, and every boolean equal.
        """
        for a, b in self._pairs(x, y):
            a, b = _tensor(a), _tensor(b)
            a = a.to(b.dtype) if auto_trans_dtype else a
            dtypes = {a.dtype, b.dtype}
            inexact = {dtype.is_floating_point or dtype.is_complex for dtype in dtypes}
            if len(dtypes) > 1 and inexact != {True}:
                self.fail(message or f"dtypes differ: {a.dtype} and {b.dtype}")
            error, size = self._errors(a, b, message)
            share = limit = prec16 if dtypes & {torch.float16, torch.bfloat16} else prec
            if dtypes == {torch.bool}:
                share = limit = 0
            elif torch.bfloat16 in dtypes and len(dtypes) > 1:  # One side has been rounded.
                share, limit = 0, max(limit, torch.finfo(torch.bfloat16).eps)
            misses = min(int((error > bound).sum()) for bound in (limit, limit * size))
            if dtypes == {torch.bfloat16}:
                share, misses = 0, int((~torch.isclose(a, b, limit, limit)).sum())
            if misses > share * a.numel():
                self.fail(
                    message
                    or f"{misses} of {a.numel()} elements differ by more than {limit:g};"
                    f" the largest difference is {error.max():g}"
                )

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str | None = None,
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
        **options: Any,
    ) -> None:
        """Tensors, arrays and numbers must agree to `prec` in every element, on any device."""
        if isinstance(prec, str):  # As unittest's callers pass their message.
            prec, message = None, prec
        message = options.get("msg", message)
        for a, b in self._pairs(x, y):
            if not all(isinstance(v, _NUMERIC) for v in (a, b)):
                super().assertEqual(a, b, message)
                continue
            are_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
            rounds_y = are_tensors and not a.is_cpu and a.is_floating_point()
            a, b = _tensor(a), _tensor(b)
            if are_tensors and (self.exact_dtype if exact_dtype is None else exact_dtype):
                super().assertEqual(a.dtype, b.dtype, message)
            if rounds_y and b.is_floating_point():  # A card compares in the dtype of `x`.
                b = b.to(a.dtype)
            if 0 in (a.ndim, b.ndim) and a.numel() == b.numel():
                a, b = a.reshape(()), b.reshape(())
            error, _ = self._errors(a, b, message)
            if (error > (self.precision if prec is None else prec)).any():
                self.fail(message or f"{a} and {b} differ by up to {error.max():g}")

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool = False,
    ) -> None:
        self.assertEqual(x, y, 10.0**-places if places else delta, msg)

    def assertTensorsSlowEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        self.assertEqual(x, y, prec, message, exact_dtype=True)

    def assertNotEqual(self, x: Any, y: Any, *args: Any, **options: Any) -> None:  # type: ignore[override]
        try:
            self.assertEqual(x, y, *args, **options)
        except self.failureException:
            return
        self.fail(f"{x} and {y} are equal")

    def assertObjectIn(self, obj: Any, iterable: Iterable[Any]) -> None:
        self.assertTrue(any(item is obj for item in iterable), f"{obj!r} itself is not among them")

    def assertNotWarn(self, call_fn: Callable[[], Any], msg: str = "") -> None:
        with warnings.catch_warnings(record=True, action="always") as caught:
            call_fn()
        self.assertFalse(caught, msg)

    def assertWarns(self, call_fn: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Given a function it calls it, as Ascend's does. Given a category it is unittest's."""
        if isinstance(call_fn, type | tuple):
            return super().assertWarns(call_fn, *args, **kwargs)
        with super().assertWarns(Warning, msg=args[0] if args else kwargs.get("msg")):
            call_fn()

    @contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Fails on any warning but this one."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", regex, category)
            yield
        self.assertFalse([str(warning.message) for warning in caught], "unexpected warnings")

    def _pairs(self, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(set(x), set(y), "keys differ")
            x, y = list(x.values()), [y[key] for key in x]
        lists = sum(isinstance(v, Collection) and not isinstance(v, _WHOLE) for v in (x, y))
        arrays = sum(getattr(v, "ndim", 0) > 0 for v in (x, y))
        if not lists or lists + arrays < 2:
            yield x, y
            return
        if len(x) != len(y):
            self.fail(f"lengths differ: {len(x)} and {len(y)}")
        for a, b in zip(x, y, strict=True):
            yield from self._pairs(a, b)

    def _errors(
        self, a: torch.Tensor, b: torch.Tensor, message: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each element's absolute difference, and the larger of its two finite magnitudes."""
        if a.shape != b.shape:
            self.fail(message or f"shapes differ: {tuple(a.shape)} and {tuple(b.shape)}")
        if not torch.equal(a.isnan(), b.isnan()):
            self.fail(message or "NaN is in different places")
        wide = torch.promote_types(torch.promote_types(a.dtype, b.dtype), torch.float64)
        a_wide, b_wide = a.to(wide), b.to(wide)
        error = torch.where((a == b) | a.isnan(), 0, (a_wide - b_wide).abs())
        if not (a.is_floating_point() or b.is_floating_point() or wide.is_complex):
            error = error.maximum(a != b)  # Large integers may meet in float64.
        return error, torch.maximum(a_wide.abs(), b_wide.abs()).nan_to_num(0, 0)


_NUMERIC = torch.Tensor, np.ndarray, np.generic, Number
_WHOLE = *_NUMERIC, str, bytes, Set, Mapping  # Not compared item by item.


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    array = np.array(value)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)
