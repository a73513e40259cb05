"""Makes a test for each dtype and format."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch


def _marking(attribute: str, values: tuple[Any, ...]) -> Callable[[Any], Any]:
    if not values:
        raise RuntimeError(f"no {attribute} were given")

    def mark(test: Any) -> Any:
        setattr(test, attribute, values)
        return test

    return mark


def Dtypes(*dtypes: torch.dtype) -> Callable[[Any], Any]:
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise RuntimeError(f"Dtypes takes PyTorch's dtypes, but got {dtypes}")
    return _marking("dtypes", dtypes)


def Formats(*formats: int) -> Callable[[Any], Any]:
    return _marking("formats", formats)


def instantiate_tests(cls: type) -> type:
    """Replaces each marked method by one for each case, such as `test_add_float32_2`.

    Dtypes and formats go to the parameters whose names hold those words, and "npu" to `device`.
    """
    for name, test in list(vars(cls).items()):
        marks = {k: getattr(test, f"{k}s") for k in ("dtype", "format") if hasattr(test, f"{k}s")}
        if not marks:
            continue
        parameters = inspect.signature(test).parameters
        receivers = [next(p for p in parameters if kind in p) for kind in marks]
        for case in itertools.product(*marks.values()):
            arguments = dict(zip(receivers, case, strict=True))
            if "device" in parameters:
                arguments["device"] = "npu"
            suffix = "_".join(str(value).removeprefix("torch.") for value in case)
            setattr(cls, f"{name}_{suffix}", _with_arguments(test, arguments))
        delattr(cls, name)
    return cls


def _with_arguments(test: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    def case(self: Any) -> Any:
        return test(self, **arguments)

    vars(case).update(vars(test))  # Such as unittest's marks for a skip.
    return case
