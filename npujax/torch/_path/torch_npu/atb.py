"""The operators of ATB that are not at the top of `torch_npu`."""

import torch

from npujax.torch import _missing

npu_paged_cache_load = torch.ops.atb.npu_paged_cache_load

__getattr__ = _missing.module_getattr(__name__)
