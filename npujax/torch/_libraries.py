"""The libraries for which the stand-in has support of its own."""

from types import ModuleType

from npujax.torch import _imports, _triton


def watch() -> None:
    _imports.around_import("triton", _triton.around_import)
    _imports.after_import("vllm_ascend.utils", _start_vllm)


def _start_vllm(utils: ModuleType) -> None:
    from npujax.torch import _vllm

    _vllm.start(utils)
