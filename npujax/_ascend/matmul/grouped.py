"""`grouped_matmul` as Ascend has it, with lists of arrays and three ways to group."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import as_counts, none_if_empty, out_of_scope
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.matmul import grouped_quantized as quantized
from npujax._core import checks
from npujax._core.spoiling import spoiled
from npujax._ops.matmul.grouped import grouped_matmul, outer


@ascend_operator
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: None = None,
    activation_quant_scale: None = None,
    activation_quant_offset: None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Any = None,
    output_dtype: Any = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[jax.Array]:
    """A list of matrix products.

    With `group_type` 0, and for float8 with 2, the operands may be quantized. The arithmetic is
    that of `npu_quant_matmul` or, if `x` holds floats, of `npu_weight_quant_batchmatmul`.

    In JAX: `npujax.grouped_matmul`, or `npujax.quantized_matmul`.

    Args:
        x: A list of arrays.
        weight: A list of `[K, N]` arrays, or of one `[G, K, N]`.
        bias: A list of `[N]` arrays, or of one `[G, N]`. An empty list means None.
        scale: That of a quantized `weight` beside a quantized `x`, listed as `bias` is. For float8
            it may be one `[G]`.
        antiquant_scale: That of an int8 or 4-bit `weight` beside floats in `x`, listed as `bias`
            is. For groups of `g` rows it is `[G, K / g, N]`.
        antiquant_offset: What is added to such a `weight` first.
        per_token_scale: That of `x`, as a list of one `[M]`, or for float8 of one **`[G]`**. Where
            `M` is `G`, it is `[G]` only if `scale` is too.
        group_list: An array of the groups' cumulative ends.
        split_item: 0 or 1 for a result for each group, which is type -1's. 2 or 3 for one result.
        group_type: Required: what the groups split. -1 splits nothing, so each array of `x` has its
            own weight. 0 splits the rows, and 2 the summed axis, which gives the weights' gradient.
        group_list_type: 1 if `group_list` holds counts.
        tuning_config: It has no effect.
        output_dtype: For a quantized `x`. None then means **int8**, and int32 is not scaled.
        x_dtype: None, or the dtype that a quantized `x` has.
        weight_dtype: The same for `weight`.
        scale_dtype: 293 if `scale` is uint8 `[G, ceil(K / 64), N, 2]`, from `npu_dynamic_mx_quant`.
            With type 2 it is `[K // 64 + G, N, 2]`, from `npu_grouped_dynamic_mx_quant`.
        per_token_scale_dtype: 293 if that is such a one too, as `[M, pairs, 2]`.

    Returns:
        A list of arrays, in `x`'s dtype if that holds floats.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: An integer `x` with 4 bits in `weight`, 4-bit floats, `hifloat8`,
            `offset`, float32 scales by blocks, activations (a nonzero `act_type`,
            `activation_input`, `activation_quant_scale`, `activation_quant_offset`), an
            `output_dtype` other than a float `x`'s, `group_list_type=2`, a Python list as
            `group_list`, several `x` with one `weight`, `bias` with type 2, and other pairs of
            `group_type` and `split_item`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.ones((3, 1)), jnp.array([[[10.0]], [[20.0]]])
        >>> options = {"group_list": jnp.array([2, 3]), "split_item": 2, "group_type": 0}
        >>> print(npu_grouped_matmul([x], [weight], **options)[0].ravel())
        [10. 10. 20.]
    """
    out_of_scope(
        offset=offset,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
    )
    if _mode("act_type", act_type, 5) != 0:
        raise NotImplementedError(f"act_type={act_type} is not implemented, only 0")
    if isinstance(group_list, list | tuple):
        raise NotImplementedError("a Python list as group_list is not implemented; pass an array")
    group_type = _group_type(group_type, split_item)
    lists = quantized.Arrays(
        x, weight, bias, scale, per_token_scale, antiquant_scale, antiquant_offset
    )
    dtypes = quantized.Dtypes(
        output_dtype, x_dtype, weight_dtype, scale_dtype, per_token_scale_dtype
    )
    if _is_quantized(weight):
        sizes = _group_sizes(read(group_list)[0], group_list_type)
        return [quantized.product(_stacked(lists, group_type), dtypes, sizes, group_type)]

    x, weight = _arrays("x", x), _arrays("weight", weight)
    unused = lists._asdict() | dtypes._asdict()
    for name in ("x", "weight", "bias", "output_dtype"):
        del unused[name]
    out_of_scope(**{f"{name} with floats in weight": v for name, v in unused.items()})
    bias = none_if_empty(bias)
    biases = None if bias is None else _arrays("bias", bias)
    *_, group_list = read(*x, *weight, *biases or [], group_list)
    for name, arrays in (("x", x), ("weight", weight)):
        for array in arrays:
            checks.same_dtype(name, array, "x[0]", x[0])
    if output_dtype is not None and not _is_dtype_of(output_dtype, x[0]):
        raise NotImplementedError(
            f"an output_dtype other than x's is not implemented: {output_dtype}"
        )
    sizes = _group_sizes(group_list, group_list_type)

    if group_type == -1:
        out_of_scope(**{"group_list with group_type=-1": group_list})
        return _separately(x, weight, biases)
    if group_type == 2:
        out_of_scope(**{"bias with group_type=2": bias})
        return [_by_summed_axis(x, weight, sizes)]
    if len(x) == 1 and sizes is not None:
        return [_by_rows(x[0], weight, biases, sizes)]
    return [_joined(x, weight, biases, sizes)]


def _mode(name: str, value: Any, most: int) -> int:
    return 0 if value is None else checks.whole(name, value, 0, most)


def _group_type(group_type: Any, split_item: Any) -> int:
    if group_type is None:
        raise ValueError("Requires manual passing group_type, which is -1, 0 or 2")
    group_type = checks.whole("group_type", group_type)
    if group_type not in (-1, 0, 2):
        raise ValueError(f"The group type must be -1, 0 or 2, but group_type is {group_type}")
    has_one_result = _mode("split_item", split_item, 3) >= 2
    if has_one_result == (group_type == -1):
        raise NotImplementedError(
            f"split_item={split_item} with group_type={group_type} is not implemented: -1 takes"
            " 0 or 1, and the others 2 or 3"
        )
    return group_type


def _is_quantized(weight: Any) -> bool:
    first = _listed("weight", weight)[0]
    checks.arrays(weight=first)
    return first.dtype.itemsize == 1 or first.dtype == np.int32


def _stacked(lists: quantized.Arrays, group_type: int) -> quantized.Arrays:
    """One array for each list. Where the lists have an array for each group, these are stacked."""
    is_by_group = group_type == 0 and _listed("weight", lists.weight)[0].ndim == 2

    def joined(name: str, values: Any) -> Any:
        if none_if_empty(values) is None and name != "x":
            return None
        arrays = _listed(name, values)
        for array in arrays:
            checks.arrays(**{name: array})
            checks.shape(name, array, arrays[0].shape, f"that of {name}[0]")
            checks.same_dtype(name, array, f"{name}[0]", arrays[0])
        if is_by_group and name not in ("x", "per_token_scale"):
            with jax.enable_x64(arrays[0].dtype.kind in "iu"):  # A scale may be int64.
                return jnp.stack(arrays)
        if len(arrays) > 1:
            raise NotImplementedError(f"several arrays in a quantized {name} is not implemented")
        return arrays[0]

    return quantized.Arrays(*map(joined, lists._fields, lists))


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} must be a list of arrays, got {type(values).__name__}")
    if not values:
        raise ValueError(f"{name} must not be an empty list")
    return read(*values)


def _arrays(name: str, values: Any) -> list[Any]:
    arrays = _listed(name, values)
    for array in arrays:
        dtype = array.dtype if isinstance(array, jax.Array | np.ndarray) else np.dtype(float)
        if jnp.issubdtype(dtype, np.integer) or dtype.itemsize == 1:
            raise NotImplementedError(f"{name} of {dtype} with floats in weight is not implemented")
        checks.floats(**{name: array})
    return arrays


def _is_dtype_of(dtype: Any, array: Any) -> bool:
    try:
        return jax.dtypes.canonicalize_dtype(dtype) == checks.dtype_of(array)
    except (TypeError, ValueError):
        return False


def _group_sizes(group_list: Any, group_list_type: Any) -> Any:
    list_type = _mode("group_list_type", group_list_type, 2)
    if list_type == 2:
        raise NotImplementedError("group_list_type=2 is not implemented, only 0 and 1")
    if group_list is None:
        return None
    return as_counts("group_list", group_list, are_ends=list_type == 0)


def _one_for_each(count: int, of: str, **lists: list[Any] | None) -> None:
    for name, arrays in lists.items():
        if arrays is not None and len(arrays) != count:
            raise ValueError(f"{name} must hold {count} arrays, as {of} does, got {len(arrays)}")


def _check_product(x: Any, weight: Any, bias: Any) -> None:
    checks.rank("x", x, "...", "K")
    checks.rank("weight", weight, "K", "N")
    checks.shape("weight", weight, (x.shape[-1], weight.shape[1]), "[K, N]", x=x)
    if bias is not None:
        checks.shape("bias", bias, weight.shape[1:], "[N]", weight=weight)


def _separately(xs: list[Any], weights: list[Any], biases: list[Any] | None) -> list[jax.Array]:
    _one_for_each(len(xs), "x", weight=weights, bias=biases)
    triples = list(itertools.zip_longest(xs, weights, biases or []))
    for triple in triples:
        _check_product(*triple)
    return [_one_group(*triple) for triple in triples]


@jax.jit
def _one_group(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    rows = math.prod(x.shape[:-1])
    biases = None if bias is None else bias[None]
    out = grouped_matmul(x.reshape(rows, x.shape[-1]), weight[None], jnp.full(1, rows), biases)
    return out.reshape(*x.shape[:-1], weight.shape[1])


def _joined(xs: list[Any], weights: list[Any], biases: list[Any] | None, sizes: Any) -> jax.Array:
    if len(xs) == 1 and (len(weights) > 1 or weights[0].ndim == 3):
        raise ValueError("group_list is required to split one x among several weights")
    if len(xs) > 1 and len(weights) == 1:
        raise NotImplementedError("several arrays in x with one in weight is not implemented")
    for x, weight in zip(xs, weights, strict=False):
        checks.rank("x", x, "M", "K")
        checks.rank("weight", weight, "K", "N")
        checks.shape("weight", weight, (len(weight), weights[0].shape[1]), "one N for all")
    rows = [len(x) for x in xs]
    is_traced = checks.is_traced(sizes)
    if is_traced:
        checks.shape("group_list", sizes, (len(xs),), "one entry for each array of x")
    elif sizes is not None and np.asarray(sizes).tolist() != rows:
        raise ValueError(f"group_list must agree with the rows of x, {rows}, got sizes {sizes}")
    products = _separately(xs, weights, biases)
    if is_traced:
        products = list(map(spoiled, products, sizes != np.array(rows, np.int32)))
    return jnp.concatenate(products)


def _by_rows(x: Any, weights: list[Any], biases: list[Any] | None, sizes: Any) -> jax.Array:
    checks.rank("x", x, "M", "K")
    sizes = checks.lengths("group_list", sizes, len(x), "x")
    _one_for_each(len(weights), "weight", bias=biases)
    if len(weights) == 1 and weights[0].ndim == 3:
        weight, bias = weights[0], biases[0] if biases else None
        checks.shape("weight", weight, (len(weight), x.shape[1], weight.shape[2]), "[G, K, N]", x=x)
    else:
        for one_weight, one_bias in itertools.zip_longest(weights, biases or []):
            _check_product(x, one_weight, one_bias)
            checks.shape("weight", one_weight, weights[0].shape, "that of weight[0]")
        weight, bias = jnp.stack(weights), jnp.stack(biases) if biases else None
    checks.shape("group_list", sizes, (len(weight),), "one entry for each matrix of weight")
    return grouped_matmul(x, weight, sizes, bias)


def _by_summed_axis(xs: list[Any], weights: list[Any], sizes: Any) -> jax.Array:
    if len(xs) > 1 or len(weights) > 1:
        raise NotImplementedError(
            "group_type=2 with several arrays in x or weight is not implemented"
        )
    if sizes is None:
        raise ValueError("group_list is required with group_type=2")
    (x,), (weight,) = xs, weights
    checks.rank("x", x, "M", "K")
    _check_product(x, weight, None)
    # Callers pass a transposed view, which this makes contiguous again without a copy.
    return outer(x.T, weight, checks.lengths("group_list", sizes, len(weight), "weight"))


def _limits(
    x: list[Any],
    weight: list[Any],
    bias: list[Any] | None,
    group_list: Any,
    group_type: int | None,
    group_list_type: int | None,
) -> None:
    """An `x` that is not quantized is float16, bfloat16 or float32. Then `bias` is float16 for a
    float16 `x`, and otherwise float32. `group_list` is int64 and has at most 1024 groups. A list
    holds at most 128 tensors. The manual's limits on the lists' ranks and dtypes are not enforced,
    and rows that the groups leave over give zeros.
    """
    for name, arrays in {"x": x, "weight": weight, "bias": bias or []}.items():
        card.require(len(arrays) <= 128, f"{name} must hold at most 128 tensors", len(arrays))
    if isinstance(group_list, list):
        return  # It is out of scope, as the operator will say.
    if not x:
        return  # The operator has its own error for this.
    if x[0].is_floating_point() and x[0].element_size() > 1:
        card.floats(x=x[0])
        bias_dtype = "float16" if card.dtype_name(x[0]) == "float16" else "float32"
        for one_bias in bias or []:
            card.dtypes(bias_dtype, bias=one_bias)
    if group_list is None:
        return
    card.dtypes("int64", group_list=group_list)
    if group_type not in (0, 2) or group_list_type == 2 or any(part.ndim != 2 for part in x):
        return
    card.ranks(1, group_list=group_list)
    entries = group_list.tolist()
    card.require(len(entries) <= 1024, "group_list must have at most 1024 groups", len(entries))
    covered = sum(entries) if group_list_type == 1 else max(entries, default=0)
    rows = x[0].shape[1] if group_type == 2 else sum(len(part) for part in x)
    card.require(covered <= rows, f"group_list must cover at most the {rows} rows", covered)


def _padding(x: list[Any], group_type: int | None, group_list: Any) -> Padding | None:
    if group_type == -1:
        layouts: list[Layout] = [(Varying(part.shape[:-1]),) for part in x]
        return Padding({"x": layouts}, {"y": layouts})
    if len(x) != 1 or x[0].ndim != 2 or group_list is None:
        return None
    if card.dtype_name(x[0]).startswith(
        "float8"
    ):  # The shapes of its scales have several meanings.
        return None
    if group_type == 2:
        summed = Varying(x[0].shape[1:])
        return Padding({"x": [(None, summed)], "weight": [(summed,)]}, {})
    rows = (Varying(x[0].shape[:1]),)  # Those past the groups' total cost nothing.
    return Padding({"x": [rows], "per_token_scale": [rows]}, {"y": [rows]})


_LACKING = "offset", "activation_input", "activation_quant_scale", "activation_quant_offset"
_SCHEMA = Schema(
    ["y"],
    result_types={"y": "Tensor[]"},
    types={
        **dict.fromkeys(_LACKING, "Tensor[]?"),
        "tuning_config": "int[]?",
        "output_dtype": "ScalarType?",
    },
    # Without this overload a list would fail to match the schema, and not be told why.
    overloads={"List": {"group_list": "int[]?"}},
)
_CARD = CardRules(_limits, needs_950=card.float8_needs_950)
OPERATORS = [Operator(npu_grouped_matmul, _SCHEMA, _CARD, Execution(_padding), NO_BACKWARD)]
