"""npujax's stand-in for `torch_npu`. `npujax.torch.install()` puts it on the import path."""

import importlib
import sys
from typing import Any

import torch

from npujax.torch import _libraries, _missing
from npujax.torch._bridge import missing, operators
from npujax.torch._device import backend

from . import npu, utils
from .formats import Format, get_npu_format, npu_format_cast, npu_format_cast_

# As in the package's metadata, which `_path/releases` has for each release of PyTorch.
__version__ = ".".join(torch.__version__.split(".")[:2]) + ".0+npujax"

unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]
# Ascend's numbers for the dtypes that its operators take as an `int`.
int4, hifloat8, float4_e2m1fn_x2 = 285, 290, 296
float8_e5m2, float8_e4m3fn, float8_e8m0fnu = 291, 292, 293

_libraries.watch()
backend.register(npu)
operators.register()
if torch.distributed.is_available():
    from npujax.torch._hccl import collectives

    collectives.register()
torch.version.cann = utils.collect_env.get_cann_version()  # type: ignore[attr-defined]
for _name, _namespace in operators.NAMESPACES.items():
    globals()[_name] = getattr(getattr(torch.ops, _namespace), _name)
sys.modules.update(
    {
        name.replace("torch_npu", "torch"): module
        for name, module in sys.modules.copy().items()
        if name.startswith("torch_npu.npu.")
    }
)
sys.meta_path.append(_missing.ModuleFinder)

_SUBMODULES = "_C", "atb", "contrib", "op_plugin", "optim", "profiler", "testing"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in missing.upstream_names():
        return missing.lacking_operator(operators.NAMES, name)
    if name.startswith(("npu_", "_npu_")):
        raise missing.no_operator(operators.NAMES, name)
    raise _missing.no_attribute(__name__, name)
