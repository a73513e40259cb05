"""Operators. The public API registers a kernel, but cannot list them or read their schemas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree

_C: Any = torch._C

parse_schema = _C.parse_schema
choose_attention = torch.ops.aten._fused_sdp_choice
fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten = _pytree.tree_flatten
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_CPU_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_NPU_AUTOCAST = _C.DispatchKeySet(_C._dispatch_key_parse("AutocastPrivateUse1"))
# A schema is slow to read, and cannot always be hashed. Each is kept, so that its `id` stays taken.
_known_defaults: dict[int, tuple[torch.FunctionSchema, dict[str, Any]]] = {}


def operators_with(*keys: str, namespace: str = "aten") -> Iterator[OpOverload]:
    """The operators that have a kernel for any of these dispatch keys."""
    names = {name for key in keys for name in _C._dispatch_get_registrations_for_dispatch_key(key)}
    for name in sorted(names):
        own_namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if own_namespace == namespace:
            yield getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def arguments_by_name(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any]:
    """A Python kernel is not given the arguments that have their defaults."""
    return _defaults(schema) | given_by_name(schema, args, kwargs)


def given_by_name(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any]:
    """The same, without the defaults."""
    return dict(zip(_defaults(schema), args, strict=False)) | kwargs


def _defaults(schema: torch.FunctionSchema) -> dict[str, Any]:
    if id(schema) not in _known_defaults:
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        _known_defaults[id(schema)] = schema, defaults
    return _known_defaults[id(schema)][1]


def name_of(op: OpOverload) -> str:
    return op._opname


def call_cpu_kernel(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Whatever device the tensors are on."""
    return op.redispatch(_CPU, *args, **kwargs)


def without_npu_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_NPU_AUTOCAST)


@contextmanager
def inside_a_kernel() -> Iterator[None]:
    """Hides a kernel's work on the host from the user's modes, CPU autocast and `jit.trace`."""
    trace = _C._get_tracing_state()
    if trace:
        _C._set_tracing_state(None)
    try:
        with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
            yield
    finally:
        if trace:
            _C._set_tracing_state(trace)


def explain_missing_operators(namespace: Any, error_for: Callable[[str], Exception]) -> None:
    """`namespace` is one of `torch.ops`, whose own error gives nothing but the name."""

    class Explaining(torch._ops._OpNamespace):
        def __getattr__(self, op_name: str) -> Any:
            try:
                return super().__getattr__(op_name)
            except AttributeError:
                raise error_for(op_name) from None

    namespace.__class__ = Explaining
