"""The quantized modes of `npu_grouped_matmul`. Each list has been stacked into one array."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import dtype_numbers
from npujax._ascend.common.ascend_checks import out_of_scope, require_dtype
from npujax._ascend.matmul import epilogue
from npujax._ascend.matmul import quantized as products
from npujax._ascend.matmul.epilogue import Epilogue
from npujax._ascend.quantization import mx, nibbles
from npujax._core import checks
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._ops.matmul.grouped import outer
from npujax._ops.matmul.quantized_groups import by_groups


class Arrays(NamedTuple):
    """Under the operator's names. All but the first two may be None."""

    x: Any
    weight: Any
    bias: Any
    scale: Any
    per_token_scale: Any
    antiquant_scale: Any
    antiquant_offset: Any


class Dtypes(NamedTuple):
    output_dtype: Any
    x_dtype: Any
    weight_dtype: Any
    scale_dtype: Any
    per_token_scale_dtype: Any


def product(arrays: Arrays, dtypes: Dtypes, sizes: Any, group_type: int) -> jax.Array:
    x, weight = arrays.x, arrays.weight
    if group_type == -1 or (group_type == 2 and weight.dtype in (np.int8, np.int32)):
        raise NotImplementedError(f"group_type={group_type} with {weight.dtype} is not implemented")
    if sizes is None:
        raise ValueError("group_list is required with a quantized weight")
    checks.arrays(x=x)
    checks.rank("x", x, "M", "K")
    if group_type == 2:
        checks.rank("weight", weight, "K", "N")
        out_of_scope(**{"bias with group_type=2": arrays.bias})
    else:
        checks.rank("weight", weight, "G", "K", "N")
        checks.shape("group_list", sizes, (len(weight),), "one entry for each matrix of weight")
    if weight.dtype != np.int32:
        checks.shape("weight", weight, (*weight.shape[:-2], x.shape[1], weight.shape[-1]), "", x=x)
    elif x.dtype not in checks.FLOATS:
        raise NotImplementedError(f"an x of {x.dtype} with 4 bits in weight is not implemented")
    sizes = checks.lengths("group_list", sizes, x.shape[1 if group_type == 2 else 0], "x")
    if x.dtype in checks.FLOATS:
        return _of_a_weight(arrays, dtypes, sizes)
    return _of_both(arrays, dtypes, sizes, group_type)


def _refuse_others(arrays: Arrays, *names: str) -> None:
    for name in names:
        if getattr(arrays, name) is not None:
            raise ValueError(f"{name} must be None where x has dtype {arrays.x.dtype}")


def _of_a_weight(arrays: Arrays, dtypes: Dtypes, sizes: Any) -> jax.Array:
    """Only the weight is quantized."""
    _refuse_others(arrays, "scale", "per_token_scale")
    if dtypes.weight_dtype is not None:
        dtype_numbers.checked("weight_dtype", dtypes.weight_dtype, arrays.weight.dtype.name)
    if arrays.weight.dtype not in (np.int8, np.int32):
        raise NotImplementedError(
            f"a weight of {arrays.weight.dtype} with floats in x is not implemented"
        )
    if dtypes.output_dtype is not None:
        dtype_numbers.checked("output_dtype", dtypes.output_dtype, checks.dtype_of(arrays.x).name)
    groups, inner, columns = nibbles.weight_shape("weight", arrays.weight, arrays.x.shape[1])
    scale, block_size = arrays.antiquant_scale, None
    checks.floats(antiquant_scale=scale)
    expected: tuple[int, ...] = groups, columns
    if scale.ndim == 3:
        block_size = max(inner // max(scale.shape[1], 1), 1)
        expected = groups, -(-inner // block_size), columns
    checks.shape("antiquant_scale", scale, expected, "[G, N] or [G, K / g, N]")
    if arrays.antiquant_offset is not None:
        checks.alike(antiquant_scale=scale, antiquant_offset=arrays.antiquant_offset)
    if arrays.bias is not None:
        checks.floats(bias=arrays.bias)
        checks.shape("bias", arrays.bias, (groups, columns), "[G, N]")
    return _weight_product(arrays, sizes, block_size)


@partial(jax.jit, static_argnums=2)
def _weight_product(arrays: Arrays, sizes: jax.Array, block_size: int | None) -> jax.Array:
    def of_one_group(x: jax.Array, of_group: Any) -> jax.Array:
        return products.weight_product(x, *of_group, block_size)

    of_groups = arrays.weight, arrays.antiquant_scale, arrays.antiquant_offset, arrays.bias
    return by_groups(of_one_group, arrays.x, of_groups, sizes, lambda a: a.dtype.kind == "i")


def _of_both(arrays: Arrays, dtypes: Dtypes, sizes: Any, group_type: int) -> jax.Array:
    """Both operands are quantized."""
    x, weight, bias = arrays.x, arrays.weight, arrays.bias
    products.check_operands(x=(x, dtypes.x_dtype), weight=(weight, dtypes.weight_dtype))
    _refuse_others(arrays, "antiquant_scale", "antiquant_offset")
    dtype = products.result_dtype(dtypes.output_dtype, x)
    if bias is not None:
        products.check_bias(bias, dtype)
        checks.shape("bias", bias, (len(sizes), weight.shape[-1]), "[G, N]", weight=weight)
    stated = {name: getattr(dtypes, name) for name in ("scale_dtype", "per_token_scale_dtype")}
    if products.is_mx(**stated):
        _check_mx(arrays, len(sizes), group_type)
        return _mx_product(arrays, sizes, group_type, dtype)

    after = Epilogue(bias=bias) if dtype == np.int32 else _scales(arrays, len(sizes), dtype)
    token_scale = after.token_scale
    # Float8 may have a scale for each group of `x`. Where that could be one for each row too, the
    # rank of `scale` decides.
    is_by_row = group_type == 0
    if x.dtype != np.int8 and np.shape(token_scale) == sizes.shape:
        is_by_row &= len(x) == len(sizes) and np.ndim(after.scale) == 2
    if token_scale is not None:
        expected = x.shape[:1] if is_by_row else sizes.shape
        checks.shape("per_token_scale", token_scale, expected, "[M], or for float8 [G]", x=x)
    return scaled_product(x, weight, after, sizes, group_type, is_by_row, dtype)


def _scales(arrays: Arrays, groups: int, dtype: np.dtype) -> Epilogue:
    token_scale = arrays.per_token_scale
    if token_scale is not None:
        checks.floats(per_token_scale=token_scale)
    scale, offset = epilogue.scale_and_offset(
        "scale",
        arrays.scale,
        None,
        has_token_scale=token_scale is not None,
        operand=arrays.x.dtype,
        result=dtype,
    )
    if scale.ndim == 3 or np.ndim(token_scale) == 2:
        raise NotImplementedError("a float32 scale or per_token_scale by blocks is not implemented")
    if scale.shape not in ((groups,), (groups, 1)):
        checks.shape("scale", scale, (groups, arrays.weight.shape[-1]), "[G, N] or [G]")
    return Epilogue(scale, token_scale, arrays.bias, offset)


def _check_mx(arrays: Arrays, groups: int, group_type: int) -> None:
    require_dtype("x", arrays.x, *products.FLOAT8)
    (rows, inner), columns = arrays.x.shape, arrays.weight.shape[-1]
    if group_type == 0:
        pairs, lead, why = mx.pairs_in(inner), [groups], "with a pair for each 64 of K"
    else:
        pairs, lead, why = mx.grouped_pairs(inner, groups), [], "with K // 64 + G pairs"
    products.check_mx_scale("scale", arrays.scale, (*lead, pairs, columns, 2), why)
    products.check_mx_scale("per_token_scale", arrays.per_token_scale, (rows, pairs, 2), why)


@partial(jax.jit, static_argnums=(2, 3))
def _mx_product(arrays: Arrays, sizes: jax.Array, group_type: int, dtype: np.dtype) -> jax.Array:
    def of_one_group(of_rows: Any, of_group: Any) -> jax.Array:
        (x, x_scale), (weight, scale, bias) = of_rows, of_group
        return products.mx_product(x, weight, x_scale, scale, Epilogue(bias=bias), dtype)

    if group_type == 0:
        of_rows = arrays.x, arrays.per_token_scale
        return by_groups(of_one_group, of_rows, (arrays.weight, arrays.scale, arrays.bias), sizes)
    block = mx.grouped_places(sizes, arrays.x.shape[1]) // mx.BLOCK
    x_scale = mx.from_pairs(arrays.per_token_scale, 1).at[:, block].get(mode="clip")
    weight_scale = mx.from_pairs(arrays.scale, 0).at[block].get(mode="clip")
    x = arrays.x.astype(jnp.float32) * x_scale
    weight = arrays.weight.astype(jnp.float32) * weight_scale
    return scaled_product(x, weight, Epilogue(), sizes, group_type, False, dtype)


@partial(jax.jit, static_argnums=(4, 5, 6))
def scaled_product(
    x: jax.Array,
    weight: jax.Array,
    after: Epilogue,
    sizes: jax.Array,
    group_type: int,
    is_by_row: bool,
    dtype: np.dtype,
) -> jax.Array:
    """The arrays of `after` are by group, but with `is_by_row` its `token_scale` is by row."""
    as_matrices = jax.tree.map(lambda array: array if array.ndim == 2 else array[:, None], after)
    if group_type == 2:
        sums = outer(x.T.astype(jnp.float32), weight.astype(jnp.float32), sizes)
        out = epilogue.finished(sums, jax.tree.map(lambda a: a[:, None], as_matrices), dtype)
        return spoiled(out, segments(sizes, len(weight)).is_bad)

    def of_one_group(of_rows: Any, of_group: Any) -> jax.Array:
        (x, row_scale), (weight, after) = of_rows, of_group
        after = after._replace(token_scale=row_scale) if is_by_row else after
        return products.product(x, weight, None, None, after, None, dtype)

    row_scale = as_matrices.token_scale if is_by_row else None
    by_group = as_matrices._replace(token_scale=None) if is_by_row else as_matrices
    return by_groups(of_one_group, (x, row_scale), (weight, by_group), sizes)
