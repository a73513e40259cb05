"""Ascend's memory layouts. A format never changes values, so here it is only a label."""

from enum import IntEnum
from typing import Any

from torch import Tensor

from npujax.torch._report import events


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54

    def __str__(self) -> str:
        return self.name


def get_npu_format(self: Tensor) -> Format:
    """What it was cast to, or else the plain format for its rank."""
    if self.device.type != "npu":
        raise RuntimeError(f"only an npu tensor has a format, but got one on {self.device}")
    plain = {4: Format.NCHW, 5: Format.NCDHW}.get(self.ndim, Format.ND)
    return getattr(self.untyped_storage(), "npu_format", plain)


def npu_format_cast(
    self: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """A copy, unless it has that format already. A tensor stands for its own format.

    The two dtypes choose the tiles of a card's layout, and so change no value either.
    """
    events.called("npu_format_cast", [self.dtype])
    wanted = _format(acl_format)
    return self if get_npu_format(self) == wanted else _relabel(self.clone(), wanted)


def npu_format_cast_(
    self: Tensor, acl_format: int | Tensor, customize_dtype: Any = None, input_dtype: Any = None
) -> Tensor:
    """Given a tensor, it keeps its own format and takes that tensor's values."""
    events.called("npu_format_cast_", [self.dtype])
    return _relabel(self, acl_format)


def _relabel(self: Tensor, acl_format: int | Tensor) -> Tensor:
    own = get_npu_format(self)
    if isinstance(acl_format, Tensor):
        return self.copy_(acl_format)
    wanted = own if acl_format == Format.UNDEFINED else Format(acl_format)
    self.untyped_storage().npu_format = wanted  # type: ignore[attr-defined]
    return self


def _format(acl_format: int | Tensor) -> Format:
    return get_npu_format(acl_format) if isinstance(acl_format, Tensor) else Format(acl_format)
