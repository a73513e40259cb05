"""How a family describes Ascend's operators to the stand-in, and what a card refuses of them.

The rules are given PyTorch's tensors, but need no import of PyTorch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Operator(NamedTuple):
    """`schema` is PyTorch's, and names a function of `compat`. Without a result, it writes `out`.

    `limits` takes the arguments by name, and raises for what npujax computes but a card cannot.
    """

    schema: str
    limits: Callable[..., None] | None = None


def require(holds: bool, rule: str, got: Any) -> None:
    if not holds:
        raise RuntimeError(f"{rule}, but got {got}")


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtypes(*allowed: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            rule = f"{name} dtype must be {' or '.join(map(str.upper, allowed))}"
            require(dtype_name(tensor) in allowed, rule, tensor.dtype)


def ranks(*allowed: int, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        rule = f"{name} dim must be {' or '.join(map(str, allowed))}"
        require(tensor.ndim in allowed, rule, tensor.ndim)


def shape(name: str, tensor: Any, *expected: int) -> None:
    if tensor is not None:
        rule = f"{name} shape must be {list(expected)}"
        require(tensor.shape == expected, rule, tuple(tensor.shape))


def not_empty(x: Any) -> None:
    require(0 not in x.shape, "x must not be empty", tuple(x.shape))


def stream_count(n: int) -> None:
    require(n in (4, 6, 8), "n must be 4, 6 or 8", n)
