"""The modes of `npu_quant_matmul` in which `x2` has 4 bits."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common.ascend_checks import out_of_scope, require_dtype
from npujax._ascend.matmul import epilogue
from npujax._ascend.matmul.epilogue import Epilogue
from npujax._ascend.quantization import nibbles
from npujax._core import checks
from npujax._ops.matmul.quantized import quantized_matmul
from npujax._ops.quantization.blocks import scale_shape

# A card multiplies the two halves of each int8 by themselves, and takes this from the low one.
_LOW_HALF_SHIFT = 8


def both_unpacked(x1: Any, x2: Any, scale: Any, group_sizes: tuple[int, ...]) -> tuple[Any, Any]:
    require_dtype("x1", x1, "int32", "int8")
    if any(group_sizes) or scale.ndim > 1:
        raise NotImplementedError(
            "with 4 bits in both x1 and x2, a scale by groups or group_sizes is not implemented"
        )
    x1 = nibbles.unpacked(x1)
    return x1, nibbles.as_weight("x2", x2, x1.shape[-1])


def int8_by_four_bits(
    x1: Any, x2: Any, given: Epilogue, group_sizes: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    out_of_scope(**{"bias with int8 by 4 bits": given.bias})
    checks.rank("x1", x1, "M", "K")
    checks.rank("x2", x2, "K", "N")
    if len(group_sizes) != 3 or any(group_sizes[:2]) or group_sizes[2] < 1:
        raise ValueError(f"for int8 by 4 bits group_sizes must be [0, 0, g], got {group_sizes}")
    shape, block = nibbles.weight_shape("x2", x2, x1.shape[1]), (group_sizes[2], 1)
    require_dtype("scale", given.scale, "int64", "uint64")
    checks.shape("scale", given.scale, scale_shape(shape, block), "[K / g, N]")
    if given.offset is not None:
        checks.floats(offset=given.offset)
        checks.shape("offset", given.offset, shape[1:], "[N]")
    if given.token_scale is not None:
        checks.floats(pertoken_scale=given.token_scale)
        checks.shape("pertoken_scale", given.token_scale, (len(x1), 1), "[M, 1]")
    with jax.enable_x64():
        scale, _ = epilogue.unpacked(given.scale)
    return _product(x1, x2, given._replace(scale=scale), block, dtype)


@partial(jax.jit, static_argnums=(3, 4))
def _product(x1: Any, x2: Any, given: Epilogue, block: tuple[int, int], dtype: np.dtype) -> Any:
    x = x1.astype(jnp.float32) - _LOW_HALF_SHIFT
    weight = nibbles.as_weight("x2", x2, x1.shape[1])
    sums = quantized_matmul(
        x, weight, None, given.scale, given.offset, dtype=x.dtype, rhs_block=block
    )
    return epilogue.finished(sums, Epilogue(token_scale=given.token_scale), dtype)
