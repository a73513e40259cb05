"""How a family describes Ascend's operators to the stand-in, and what a card refuses of them.

The rules are given PyTorch's tensors, but need no import of PyTorch.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from npujax._core.padding import Padding


class Operator(NamedTuple):
    """`schema` is PyTorch's, and names a function of `compat`. Without a result, it writes `out`.

    `limits` takes the arguments by name, and raises for what npujax computes but a card cannot.

    Attributes:
        differentiable: How many results, from the first, carry a gradient. None means all.
        gradients: From `grad`, the first result's gradient, a dict of the arguments' gradients. It
            takes the arguments and the results that `schema` names, and is for an operator whose
            results spare it the forward pass. Otherwise JAX differentiates the function.
        unsaved: From the arguments by name, the names of those that no gradient reads.
        draws: From the arguments by name, whether the device must supply `seed` and `offset`.
        padding: From the arguments by name, how the call may be padded, or None if it may not.
            It reads shapes alone, and they have not been checked.
        check: From the arguments by name, as NumPy arrays, raises what the operator would. It runs
            before a call is padded, and is for an operator that padding could make room in.
        gradient_limits: Further `limits`, for a call whose result needs a gradient.
        warnings: From the arguments by name, the messages of what a card refuses but the stand-in
            has always run, and so must go on running.
        backward_warnings: The same for a backward pass through the operator.
    """

    schema: str
    limits: Callable[..., None] | None = None
    differentiable: int | None = None
    gradients: Callable[..., dict[str, Any]] | None = None
    unsaved: Callable[..., list[str]] | None = None
    draws: Callable[..., bool] | None = None
    padding: Callable[..., Padding | None] | None = None
    check: Callable[..., None] | None = None
    gradient_limits: Callable[..., None] | None = None
    warnings: Callable[..., Iterator[str]] | None = None
    backward_warnings: Callable[..., Iterator[str]] | None = None


class DrawnSeed(int):
    """A seed from the device's generator. It is a seed even if it is 0, which otherwise is none."""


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


def floats(**tensors: Any) -> None:
    dtypes("float16", "bfloat16", "float32", **tensors)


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
