"""Tracing. Fake tensors, dispatch modes and decompositions have no public names.

The package does not import this file, which takes a second to load.
"""

import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _python_dispatch

_C: Any = torch._C
_refs = importlib.import_module("torch._refs")

FakeTensor = fake_tensor.FakeTensor
DispatchMode: Any = _python_dispatch.TorchDispatchMode
NEEDS_A_VALUE = GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException
NEEDS_A_SHAPE = fake_tensor.DynamicOutputShapeException
HAS_NO_SHAPE_RULE = fake_tensor.UnsupportedOperatorException
without_function_modes = _C.DisableTorchFunction
is_under_torch_func = _C._are_functorch_transforms_active
assert_all = torch._is_all_true  # PyTorch calls it only to raise an error if it is false.
claim = torch._check  # It takes a condition on traced numbers to be true.
tensor_of_traced_numbers = _refs.tensor  # `torch.tensor` would ask for their values.


def is_fake(item: Any) -> bool:
    return isinstance(item, FakeTensor)


def new_fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(shape_env=ShapeEnv())


def new_number(mode: Any, dtype: torch.dtype) -> Any:
    """A symbol that PyTorch takes wherever it needs no value."""
    if dtype == torch.bool:
        return mode.shape_env.create_unbacked_symint() != 0
    if dtype.is_floating_point:
        return mode.shape_env.create_unbacked_symfloat()
    return mode.shape_env.create_unbacked_symint()


def formula_of(number: Any) -> Any:
    """SymPy's, as it was written. `expr` would hold what `torch._check` has claimed of it."""
    return number.node._expr


def claims(mode: Any) -> list[Any]:
    """The formulas that `torch._check` has been told are true."""
    return [
        claim.expr for some in mode.shape_env.deferred_runtime_asserts.values() for claim in some
    ]


@contextmanager
def on_real_tensors() -> Iterator[None]:
    with _C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


def saved_tensor_hooks() -> Any:
    """The innermost pair, if there is one. Each checkpoint has its own."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def without_the_callers_modes() -> Iterator[None]:
    """Nor the hooks on saved tensors, by which a checkpoint around the caller would keep fakes."""
    autograd = _C._autograd
    hooks = []
    while pair := saved_tensor_hooks():
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with _python_dispatch._disable_current_modes():
            yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


@contextmanager
def without_onednn() -> Iterator[None]:
    """The CPU's LSTM would be one operator of that library's. Its public switch can be frozen."""
    was_enabled = _C._get_mkldnn_enabled()
    _C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        _C._set_mkldnn_enabled(was_enabled)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are in its own memory, which a subclass such as `DTensor`'s are not."""
    return not _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    return decomposition_table.get(op)


@cache
def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    """What computes an operator that is only a name for others, and may give views of them."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    return op.decompose if op._can_decompose() else None


@contextmanager
def with_autograd() -> Iterator[None]:
    """A dispatch mode runs below autograd, which this puts back."""
    keys = _C.DispatchKey
    with (
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def following_views() -> Any:
    """Autograd then repeats the operators that made a view, where it would use strides."""
    return torch.autograd._force_original_view_tracking(True)


@cache
def seen_into(f: Any) -> Callable[..., Any]:
    """A Python function of PyTorch's, whose own calls a function mode sees.

    As it is, it hands itself to the mode whole, and the mode is off until it returns.
    """
    names = f.__globals__ | {"has_torch_function": lambda arguments: False}
    copy = types.FunctionType(f.__code__, names, f.__name__, f.__defaults__, f.__closure__)
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy


def run_backward(edges: Sequence[Any], gradients: Sequence[Tensor]) -> None:
    """`torch.autograd.backward`, during which function modes stay on."""
    torch.autograd.graph._engine_run_backward(
        tuple(edges),
        tuple(gradients),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def copy_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def version_of(tensor: Tensor) -> int:
    """It counts the writes."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def become(fake: Any, real: Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that a view refers to."""
    fake.__class__ = Tensor
    vars(fake).clear()
    _C._swap_tensor_impl(fake, real)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own table. Assigning an attribute would run the module's code, and global hooks."""
    return module._parameters


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set
