"""Checks from which a card's limits are written. They take PyTorch's tensors, with no import."""

from collections.abc import Iterable, Iterator
from typing import Any

from npujax._ascend.common import dtype_numbers


class DrawnSeed(int):
    """A seed from the device's generator. It is a seed even if it is 0, which otherwise is none."""


def require(holds: bool, rule: str, got: Any) -> None:
    if not holds:
        raise RuntimeError(f"{rule}, but got {got}")


def checks_passed(tensor: Any) -> set[Any]:
    """A rule that reads many values notes here that they passed. It lasts until a write."""
    return vars(tensor.untyped_storage()).setdefault("checks_passed", set())


def forget_checks(written: Iterable[Any]) -> None:
    for tensor in written:
        vars(tensor.untyped_storage()).pop("checks_passed", None)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtypes(*allowed: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            rule = f"{name} dtype must be {' or '.join(map(str.upper, allowed))}"
            require(dtype_name(tensor) in allowed, rule, tensor.dtype)


def floats(**tensors: Any) -> None:
    dtypes("float16", "bfloat16", "float32", **tensors)


def halves(**tensors: Any) -> None:
    """All are float16, or all are bfloat16."""
    given = [tensor for tensor in tensors.values() if tensor is not None]
    dtypes("float16", "bfloat16", **tensors)
    dtypes(*map(dtype_name, given[:1]), **tensors)


def float64_warnings(operator: str, *tensors: Any) -> Iterator[str]:
    if any(tensor is not None and dtype_name(tensor) == "float64" for tensor in tensors):
        yield f"a card has no float64 in {operator}"


def ranks(*allowed: int, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        rule = f"{name} dim must be {' or '.join(map(str, allowed))}"
        require(tensor.ndim in allowed, rule, tensor.ndim)


def shape(name: str, tensor: Any, *expected: int) -> None:
    if tensor is not None:
        rule = f"{name} shape must be {list(expected)}"
        require(tensor.shape == expected, rule, tuple(tensor.shape))


def not_empty(x: Any, name: str = "x") -> None:
    require(0 not in x.shape, f"{name} must not be empty", tuple(x.shape))


def stream_count(n: int) -> None:
    require(n in (4, 6, 8), "n must be 4, 6 or 8", n)


def float8_needs_950(**arguments: Any) -> Iterator[str]:
    """Whether float8 is an operand's dtype, or the one that is asked for."""
    asked = arguments.get("dst_type", arguments.get("dtype"))
    values = [
        v for value in arguments.values() for v in (value if isinstance(value, list) else [value])
    ]
    names = [dtype_name(value) for value in values if hasattr(value, "dtype")]
    if any(name.startswith("float8") for name in (*names, dtype_numbers.name_of(asked))):
        yield "float8"
