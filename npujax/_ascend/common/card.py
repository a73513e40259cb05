"""How a family describes Ascend's operators to the stand-in, and what a card refuses of them.

The rules are given PyTorch's tensors, but need no import of PyTorch.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from npujax._ascend.common import dtype_numbers
from npujax._ascend.common.padding import Padding


@dataclass(frozen=True, eq=False)
class Operator:
    """One of Ascend's operators, as a family's `stand_in.py` lists it in `OPERATORS`.

    Each of the rules, from `limits` on, is called with the operator's arguments by name.

    Attributes:
        function: Its function in `compat`. PyTorch's schema takes the name, the arguments, their
            types and their defaults from that signature.
        results: Each result's type in the schema, and a name: "Tensor y, Tensor? rstd". An operator
            that writes in place first returns what it wrote, which this leaves out.
        types: The schema's type for each argument whose annotation does not give Ascend's.
        overloads: For each further overload's name, the `types` that differ in it.
        out_names: The names of the tensors in `out`, if it has that argument.
        has_out_overload: Whether `.out(..., workspace=None, out=[...])` copies its results there.
        returns_none: Whether it returns nothing, though its function returns what it wrote.
        namespace: The one of `torch.ops` that has it.
        on_cpu: The names of the tensors that a card takes on the CPU.
        is_pytorchs: Whether PyTorch itself defines it, and so has its schema and its autograd.
        differentiable: How many results, from the first, carry a gradient. None means all.
        saved_results: The names of the results that `gradients` takes.
        limits: Raises for what npujax computes but a card cannot. Its docstring says what is
            accepted, and goes into the manual's table.
        gradients: From `grad`, which is the first result's gradient, and the saved results, a dict
            of the arguments' gradients. It is for an operator whose results spare it the forward
            pass. Otherwise JAX differentiates the function.
        unsaved: The names of the arguments that no gradient reads.
        draws: Whether the device must supply `seed` and `offset`.
        padding: How the call may be padded, or None if it may not. It reads shapes alone, and they
            have not been checked.
        from_formats: Given each tensor's format by name, further arguments for `computes`.
        computes: Runs in place of `function`, if `padding` or `from_formats` adds an argument that
            the latter lacks. If the operator both writes and has `results`, it gives just those.
        check: Given NumPy arrays, raises what the operator would. It runs before a call is padded,
            and is for an operator that padding could make room in.
        warnings: The messages of what a card refuses, and the stand-in runs.
        needs_950: What this call uses that only an Ascend 950 has. Other chips warn of it.
        backward_warnings: `warnings` for a backward pass through the operator.
        differences: The messages of what a card runs, with another result.
    """

    function: Callable[..., Any]
    results: str = ""
    _: KW_ONLY
    types: Mapping[str, str] = field(default_factory=dict)
    overloads: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    out_names: tuple[str, ...] = ()
    has_out_overload: bool = False
    returns_none: bool = False
    namespace: str = "npu"
    on_cpu: tuple[str, ...] = ()
    is_pytorchs: bool = False
    differentiable: int | None = None
    saved_results: tuple[str, ...] = ()
    limits: Callable[..., None] | None = None
    gradients: Callable[..., dict[str, Any]] | None = None
    unsaved: Callable[..., list[str]] | None = None
    draws: Callable[..., bool] | None = None
    padding: Callable[..., Padding | None] | None = None
    from_formats: Callable[..., dict[str, Any]] | None = None
    computes: Callable[..., Any] | None = None
    check: Callable[..., None] | None = None
    warnings: Callable[..., Iterator[str]] | None = None
    needs_950: Callable[..., Iterator[str]] | None = None
    backward_warnings: Callable[..., Iterator[str]] | None = None
    differences: Callable[..., Iterator[str]] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def result_names(self) -> list[str]:
        return [result.split()[-1] for result in self.results.split(",") if result]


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
