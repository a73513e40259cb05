"""Calls for `python -m npujax --check`."""

from npujax._core.samples import Sample, Size
from npujax._ops.rotary import api


def samples(size: Size) -> list[Sample]:
    width = size.width // 8 * 2
    cos, sin = (size.normal(size.tokens, 1, width) for _ in range(2))
    return [Sample("rotary_mul", api.rotary_mul, [size.normal(size.tokens, 4, width), cos, sin])]
