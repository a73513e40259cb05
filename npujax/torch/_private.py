"""Every use of PyTorch's private API, each with the reason that nothing public serves.

PyTorch expects a device to be written in C++. What that would supply is supplied from here. To
support a new release of PyTorch, check this file.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload as OpOverload
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _device, _pytree, backend_registration

from npujax.torch import _signals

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
choose_attention = torch.ops.aten._fused_sdp_choice
fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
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


def arguments_by_name(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any]:
    """A Python kernel is not given the arguments that have their defaults."""
    defaults = {a.name: a.default_value for a in schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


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


# Memory. The device has no allocator, so its tensors and storages are put together by hand.

StorageBase: Any = _C.StorageBase
storage_at = _C._construct_storage_from_data_pointer
has_storage = _C._has_storage
storage_use_count = _C._storage_Use_Count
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


def legacy_storage_type(name: str) -> type:
    """Such as `torch.npu.FloatStorage`. PyTorch reads its device from its module's name."""
    dtype = getattr(torch, name)._dtype
    members = {"__module__": "torch.npu", "dtype": dtype, "_dtype": dtype}
    return type(name, (torch.storage._LegacyStorage,), members)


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


def hide_from_dynamo(function: Any) -> None:
    """At a graph break Dynamo would compile a Python kernel, and JAX beneath it, as user code.

    `torch.compiler.disable` would do, but takes seconds to import and time at every call.
    """
    frames = _C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, with_callees)


hide_from_dynamo(_signals.uninterrupted)


class Library(torch.library.Library):
    """One whose kernels are hidden from Dynamo, and from signals."""

    def impl(self, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().impl(op_name, _shielded(fn), *args, **kwargs)

    def fallback(self, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().fallback(_shielded(fn), *args, **kwargs)


def _shielded(kernel: Any) -> Any:
    is_a_marker = kernel is torch.library.fallthrough_kernel
    return kernel if is_a_marker else partial(_signals.uninterrupted, kernel)


def example_size(size: Any) -> int:
    """What a symbolic size is in the call being traced. `int(size)` would tie the graph to it."""
    return size if isinstance(size, int) else size.node.hint


# Collectives. Their kernels get boxed objects, and a Python back end could not join a mixed group.


def backend_of(boxed_group: Any, device: torch.device) -> Any:
    return torch.distributed.ProcessGroup.unbox(boxed_group)._get_backend(device)


def work_from(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)


def let_python_finish_works(job_of: Callable[[Any], Any]) -> None:
    """A work that is made from a future has no timeout, no source, and hides the future's error."""
    work_type: Any = torch.distributed.Work
    wait, source_rank = work_type.wait, work_type._source_rank

    def wait_for_job(work: Any, *args: Any, **kwargs: Any) -> bool:
        if (job := job_of(work)) is None:
            return wait(work, *args, **kwargs)
        job.wait(*args, **kwargs)
        return wait(work)

    def source_of_job(work: Any) -> int:
        return source_rank(work) if (job := job_of(work)) is None else job.source

    work_type.wait = wait_for_job
    work_type._source_rank = work_type.source_rank = source_of_job


def watch_backends(watch: Callable[[Any, Any], None]) -> None:
    """It is shown each group and its back end. What makes a back end is not told the group."""
    group_type: Any = torch.distributed.ProcessGroup
    register = group_type._register_backend

    def register_and_show(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        register(group, device, backend_type, backend)
        watch(group, backend)

    group_type._register_backend = register_and_show


def watch_premul_factors(watch: Callable[[Any], None]) -> None:
    """It is shown the factor of each `PREMUL_SUM`, which the boxed `ReduceOp` does not give."""
    dist: Any = torch.distributed

    def showing(method: Callable[..., Any]) -> Callable[..., Any]:
        def show_and_call(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                op = getattr(argument, "reduceOp", argument)
                if type(op) is dist.ReduceOp and op == dist.ReduceOp.PREMUL_SUM:
                    watch(op.__getstate__()[1])
            return method(*args, **kwargs)

        return show_and_call

    for name in vars(dist.ProcessGroup).copy():
        if "reduce" in name and not name.startswith("__"):
            setattr(dist.ProcessGroup, name, showing(getattr(dist.ProcessGroup, name)))


# The fused collectives use the forms that return a new tensor, which `torch.compile` can trace.

_functional = torch.ops._c10d_functional


def all_reduce(tensor: Tensor, group: Any) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(tensor, "sum", group.group_name))


def reduce_scatter(tensor: Tensor, group: Any) -> Tensor:
    pending = _functional.reduce_scatter_tensor(tensor, "sum", group.size(), group.group_name)
    return _functional.wait_tensor(pending)


def all_gather(tensor: Tensor, group: Any) -> Tensor:
    pending = _functional.all_gather_into_tensor(tensor, group.size(), group.group_name)
    return _functional.wait_tensor(pending)


def all_to_all(tensor: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    pending = _functional.all_to_all_single(tensor, received, sent, group.group_name)
    return _functional.wait_tensor(pending)


def has_values(tensor: Tensor) -> bool:
    """One that is being traced has a shape alone."""
    return not torch._subclasses.fake_tensor.is_fake(tensor)


# `DataParallel` calls these, which only a build for CUDA has.


def supply_copies_between_devices(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        setattr(_C, f"_{name}", function)


# The profiler keeps Python's stacks only with an option of this.

ProfilerConfig = _C._profiler._ExperimentalConfig


# `transfer_to_npu` replaces functions that PyTorch knows by their identity.

DeviceContext = _device.DeviceContext


def replace_available_device_type(replacement: Callable[[], str | None]) -> None:
    """PyTorch's takes the first type that is available, and CUDA now says that it is."""
    name = "_get_available_device_type"
    for module_name, module in sys.modules.copy().items():  # Several have imported it by name.
        if module_name.startswith("torch.") and name in getattr(module, "__dict__", ()):
            setattr(module, name, replacement)


def show_tensor_methods_to_dynamo() -> None:
    """If it has been imported already, it has a list of them from then."""
    if variables := sys.modules.get("torch._dynamo.variables.tensor"):
        variables.all_tensor_attrs.update(vars(Tensor))


def factory_names() -> list[str]:
    """Call it before replacing any: a default device goes on to use the set that this caches."""
    return [f.__name__ for f in _device._device_constructors()]


def script_as(replacement: Any, original: Any) -> None:
    """Makes `torch.jit.script` take a function for the built-in one that it replaces."""
    if name := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, name)
