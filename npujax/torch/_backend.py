"""Registers the `npu` device and its kernels with PyTorch."""

from types import ModuleType

from torch.library import Library
from torch.utils import backend_registration

from npujax.torch import _aten, _autocast, _operators, _patches, _rnn

# A library's kernels last as long as it does.
_libraries: list[Library] = []


def register(npu: ModuleType) -> None:
    """`npu` becomes `torch.npu`."""
    backend_registration._setup_privateuseone_for_python_backend(
        "npu", npu, device_guard=_patches.DeviceGuard()
    )
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")
    aten, anything, own = Library("aten", "IMPL"), Library("_", "IMPL"), Library("npu", "DEF")
    _libraries.extend([aten, anything, own])
    _aten.register(aten, anything)
    _rnn.register(aten)
    _autocast.register(aten, anything)
    _operators.register(own, aten)
    _patches.apply(aten, npu)
