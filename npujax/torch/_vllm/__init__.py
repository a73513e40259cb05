"""All that knows of vLLM. It is imported when vllm-ascend is, and not otherwise."""

import os
from typing import Any

from npujax.torch import _imports, _private, _settings, _triton
from npujax.torch._bridge import buckets
from npujax.torch._device import usage
from npujax.torch._report import events
from npujax.torch._vllm import kernels

# vLLM 0.23 was made for PyTorch 2.11. It cannot save or load what a later one has compiled.
_ENVIRONMENT = {"VLLM_USE_AOT_COMPILE": "0", "VLLM_DISABLE_COMPILE_CACHE": "1"}
# Each device's memory by default: this share of the host's, but at most so many bytes.
_SHARE, _MOST_BYTES = 1 / 8, 4 * 2**30


def start(utils: Any) -> None:
    """`utils` is the module `vllm_ascend.utils`, which has just been imported."""
    if not _triton.is_standing_in():
        raise RuntimeError(
            f"on the stand-in, vllm-ascend needs Triton {_triton.RELEASE} from PyPI. If that is"
            " installed, set TRITON_INTERPRET=1: it has a GPU, or was imported before the stand-in"
        )
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # On one rank, its `maybe_pad_and_reduce` returns its input.
    _private.dynamo.allow_operators_that_return_their_input()
    _limit_memory()
    buckets.pad_for_a_server()
    kernels.register()
    # Its compiled library needs CANN. Left to find that out, it may do so under Dynamo, and fail.
    vars(utils)["_CUSTOM_OP_ENABLED"] = False
    if not _triton.is_asked_for():
        for name, change in _INSTEAD_OF_TRITON.items():
            _imports.after_import(name, change)


def _limit_memory() -> None:
    """vLLM fills nine tenths of a device with its cache, and by default that would be the host."""
    settings = _settings.current
    if settings.memory is None:
        settings.memory = min(int(_SHARE * usage.total()), _MOST_BYTES)
        settings.pass_to_children()
        events.settled()


def _rope_by_atb(module: Any) -> None:
    module.HAS_TRITON = False


def _no_fused_norm_and_rope(module: Any) -> None:
    module.QKNormRopeFusionPass.is_applicable_for_range = lambda self, compile_range: False


# Two of its Triton kernels run in every layer, where interpreting them would take nearly all the
# time. vllm-ascend has Ascend's operators for both, and these choose those.
_INSTEAD_OF_TRITON = {
    "vllm_ascend.ops.rotary_embedding": _rope_by_atb,
    "vllm_ascend.compilation.passes.qknorm_rope_fusion_pass": _no_fused_norm_and_rope,
}
