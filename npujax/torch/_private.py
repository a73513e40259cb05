"""Every use of PyTorch's private API, each with the reason that nothing public serves.

PyTorch expects a device to be written in C++. What that would supply is supplied from here. To
support a new release of PyTorch, check this file.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload as OpOverload
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _device, _pytree, backend_registration

_C: Any = torch._C
_parameter: Any = torch.nn.parameter

# Registering the device. PyTorch calls its support for a device in Python experimental.

DeviceGuard: Any = _C._acc.DeviceGuard
DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
custom_device_name = _C._get_privateuse1_backend_name
# A lazy module's parameters refuse every other.
LAZY_PARAMETERS_METHODS: list[Any] = _parameter.UninitializedTensorMixin._allowed_methods


def register_device(npu: Any, guard: Any) -> None:
    # PyTorch asks the module for these. Without the first, `torch.utils.checkpoint` would not
    # replay the devices' random numbers.
    npu._initialized, npu._is_in_bad_fork = True, lambda: False
    backend_registration._setup_privateuseone_for_python_backend("npu", npu, device_guard=guard)
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")
    LAZY_PARAMETERS_METHODS.append(vars(Tensor)["npu"])


# Operators. The public API registers a kernel, but cannot list operators or read their schemas.

parse_schema = _C.parse_schema
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_CPU_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_NPU_AUTOCAST = _C.DispatchKeySet(_C._dispatch_key_parse("AutocastPrivateUse1"))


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


def explain_missing_operators(namespace: Any, explain: Callable[[str], str]) -> None:
    """`namespace` is one of `torch.ops`, whose own error gives nothing but the name."""

    class Explaining(torch._ops._OpNamespace):
        def __getattr__(self, op_name: str) -> Any:
            try:
                return super().__getattr__(op_name)
            except AttributeError:
                raise AttributeError(explain(op_name)) from None

    namespace.__class__ = Explaining


# Memory. The device has no allocator, so its tensors and storages are put together by hand.

StorageBase: Any = _C.StorageBase
storage_at = _C._construct_storage_from_data_pointer
has_storage = _C._has_storage
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CUSTOM_DEVICE = 12


def relabel(blank: Tensor, index: int) -> Tensor:
    """An empty CPU tensor as an `npu` one. DLPack alone makes a tensor without an allocator."""
    capsule = _C._to_dlpack(blank)
    # In a capsule the device's type and index follow the data pointer.
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = [_DLPACK_CUSTOM_DEVICE, index]
    return _C._from_dlpack(capsule)


def identity_of(storage: UntypedStorage) -> int:
    return storage._cdata


def point_at(storage: Any, host: UntypedStorage) -> None:
    """Makes a storage that does not own its bytes, and so all its tensors, view those of `host`."""
    if hasattr(storage, "_swap_data_ptr_"):
        # A swap needs equal sizes, or one side empty.
        storage._swap_data_ptr_(storage_at(0, storage.device, 0))
        storage._swap_data_ptr_(storage_at(host.data_ptr(), storage.device, host.nbytes()))
        return
    # PyTorch 2.10 has no swap. A probe shows where its `StorageImpl` keeps the two numbers.
    address, size = 0x5EED_0000, 0x0C0F_FEE0
    probe = storage_at(address, storage.device, size)
    known, words = ((ctypes.c_int64 * 8).from_address(s._cdata) for s in (probe, storage))
    words[list(known).index(address)] = host.data_ptr()
    words[list(known).index(size)] = host.nbytes()


def copy_lazy_flags(tensor: Tensor, like: Tensor) -> None:
    """`conj()` and `neg()` make a view that is marked, and not computed."""
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Such a tensor has no memory."""
    return tensor._is_zerotensor()


# The current device. C++ takes it to be 0, so a mode spells it out, and must outlast `with` blocks.


def put_mode_at_the_bottom(mode_type: type, is_on: bool) -> None:
    """Out of the way of open `with` blocks, but above a default device, which must stay lowest."""
    stack = [torch.overrides._pop_mode() for _ in range(_C._len_torch_function_stack())]
    stack = [mode for mode in reversed(stack) if not isinstance(mode, mode_type)]
    if is_on:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.insert(int(default in stack), mode_type())
    for mode in stack:
        torch.overrides._push_mode(mode)


# Autograd. The engine has no thread for `npu:1`, and `torch.library` cannot serve `torch.func`.

SingleLevelFunction: Any = _SingleLevelFunction
allowing_single_level_functions = torch._functorch.utils.enable_single_level_autograd_function
below_autograd = _C._AutoDispatchBelowAutograd


def wrap_engine(wrap: Callable[[Any], Any]) -> None:
    variable = torch.autograd.Variable
    variable._execution_engine = wrap(variable._execution_engine)


# `torch.compile`. Its default back end has no hook for a device without a code generator.


def bypass_inductor(is_bypassed: Callable[[Any], bool]) -> None:
    """A graph for which that holds is traced, with its backward pass, and runs eagerly."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    with_inductor = wrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        if is_bypassed(graph):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return with_inductor(self, graph, inputs, **options)

    wrapper.__call__ = compile_graph


def hide_from_dynamo(f: Any) -> None:
    """At a graph break Dynamo would compile a Python kernel, and JAX beneath it, as user code.

    `torch.compiler.disable` would do, but takes seconds to import and time at every call.
    """
    frames = _C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    function = f.func if isinstance(f, partial) else f
    frames.set_code_exec_strategy(function.__code__, with_callees)


class Library(torch.library.Library):
    """One whose kernels are hidden from Dynamo."""

    def impl(self, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        hide_from_dynamo(fn)
        super().impl(op_name, fn, *args, **kwargs)

    def fallback(self, fn: Any, *args: Any, **kwargs: Any) -> None:
        hide_from_dynamo(fn)
        super().fallback(fn, *args, **kwargs)


def example_size(size: Any) -> int:
    """What a symbolic size is in the call being traced. `int(size)` would tie the graph to it."""
    return size if isinstance(size, int) else size.node.hint


# Collectives. Their kernels get boxed objects, and a Python back end could not join a mixed group.


def backend_of(boxed_group: Any, device: torch.device) -> Any:
    return torch.distributed.ProcessGroup.unbox(boxed_group)._get_backend(device)


def boxed_group_for_the_cpu(store: Any, backend: Any) -> Any:
    group: Any = torch.distributed.ProcessGroup(store, backend.rank(), backend.size())
    gloo = group.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group.boxed()


def finished_work(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


# `transfer_to_npu` replaces functions that PyTorch knows by their identity.

DeviceContext = _device.DeviceContext


def factory_names() -> list[str]:
    """Call it before replacing any: a default device goes on to use the set that this caches."""
    return [f.__name__ for f in _device._device_constructors()]


def script_as(replacement: Any, original: Any) -> None:
    """Makes `torch.jit.script` take a function for the built-in one that it replaces."""
    if name := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, name)
