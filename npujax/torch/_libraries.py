"""The libraries for which the stand-in has support of its own."""

from collections.abc import Callable

from npujax.torch import _imports, _triton


def watch() -> None:
    _imports.around_import("triton", _triton.around_import)
    _imports.around_import("vllm_ascend.utils", _around_vllm_ascend)


def _around_vllm_ascend(run_import: Callable[[], None]) -> None:
    run_import()
    from npujax.torch import _vllm

    _vllm.start()
