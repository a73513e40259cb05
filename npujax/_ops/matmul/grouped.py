"""`grouped_matmul`: each group of rows times its own matrix."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.products import resolve_precision
from npujax._core.segments import Segments, segments
from npujax._core.sharding import append_axis_spec, automatically_sharded, spec_of, vary_alike
from npujax._core.spoiling import spoiled
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._dispatch.parameters import with_shared_parameters
from npujax._ops.matmul import by_quantized_weight, formula, passes
from npujax._ops.quantization.weight import QuantizedWeight

_Rows = tuple[jax.Array, jax.Array]  # `lhs` and the groups' sizes.
_Weights = tuple[jax.Array | QuantizedWeight, jax.Array | None]  # `rhs` and the bias.
_Inputs = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]


class _How(NamedTuple):
    precision: lax.PrecisionLike
    transposed: bool = False

    def output_spec(self, rhs: jax.Array | QuantizedWeight) -> Any:
        if isinstance(rhs, QuantizedWeight):
            return spec_of(rhs.values)[1]
        return spec_of(rhs)[1 if self.transposed else 2]


@takes_wrapped_arrays
def grouped_matmul(
    lhs: Array,
    rhs: Array | QuantizedWeight,
    group_sizes: Indices,
    bias: Array | None = None,
    *,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`rows @ rhs[g] + bias[g]`, where group `g` is the next `group_sizes[g]` rows of `lhs`.

    Args:
        lhs: `[M, K]`.
        rhs: `[G, K, N]`, in the same dtype. That is `lax.ragged_dot`'s layout, and **not**
            `linear`'s. It may also be what `quantize_weight` made of one in any dtype, with
            `input_axis=-2`, and then has no gradient.
        group_sizes: `[G]` counts, which may be 0. If traced ones are negative or total more than
            `M`, the rows are NaN from the group that does not fit onward.
        bias: `[G, N]`, in any float dtype.
        precision: As in `linear`.

    Returns:
        `[M, N]`, in the dtype of `lhs`. Rows past the groups' total are zero.

    Raises:
        ValueError: The shapes do not fit, or concrete sizes are negative or total more than `M`.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> rows = jnp.array([[1.0], [2.0], [3.0]])
        >>> weights = jnp.array([[[10.0]], [[20.0]], [[30.0]]])
        >>> print(grouped_matmul(rows, weights, [2, 0, 1]).ravel())
        [10. 20. 90.]
    """
    checks.floats(lhs=lhs)
    if isinstance(rhs, QuantizedWeight):
        by_quantized_weight.check_weight("rhs", rhs, "grouped_matmul", input_axis=-2)
    else:
        checks.floats(rhs=rhs)
        checks.same_dtype("rhs", rhs, "lhs", lhs)
    checks.rank("lhs", lhs, "M", "K")
    checks.rank("rhs", rhs, "G", "K", "N")
    groups, _, columns = rhs.shape
    checks.shape("rhs", rhs, (groups, lhs.shape[1], columns), "[G, K, N]", lhs=lhs)
    sizes = checks.lengths("group_sizes", group_sizes, lhs.shape[0], "lhs")
    checks.shape("group_sizes", sizes, (groups,), "[G]", rhs=rhs)
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, (groups, columns), "[G, N]", rhs=rhs)
    return _jitted_grouped_matmul(lhs, rhs, sizes, bias, _How(resolve_precision(precision)))


def by_transposes(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """`grouped_matmul` of checked arrays, for matrices that lie as `[G, N, K]`, as PyTorch's do."""
    how = _How(resolve_precision(None), transposed=True)
    return _jitted_grouped_matmul(lhs, rhs, sizes, None, how)


@jax.jit
def outer(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
    """`lhs[group].T @ rhs[group]` for each group of rows, from checked arrays."""
    product = partial(passes.grouped_outer, precision=resolve_precision(None))
    return automatically_sharded(product, PartitionSpec(), *vary_alike((lhs, rhs, sizes)))


@partial(jax.jit, static_argnums=4)
def _jitted_grouped_matmul(
    lhs: jax.Array,
    rhs: jax.Array | QuantizedWeight,
    sizes: jax.Array,
    bias: jax.Array | None,
    how: _How,
) -> jax.Array:
    if bias is not None:
        bias = bias.astype(checks.compute_dtype(lhs, bias))
    return _with_shared_weights(how, (lhs, sizes), (rhs, bias))


def _with_shared_weights(how: _How, rows: _Rows, weights: _Weights) -> jax.Array:
    of_one, of_a_batch = partial(_of_one, how), partial(_of_a_batch, how)
    return with_shared_parameters(of_one, rows, weights, of_a_batch)


def _of_one(how: _How, rows: _Rows, weights: _Weights) -> jax.Array:
    (lhs, sizes), (rhs, bias) = rows, weights
    spec = PartitionSpec(*append_axis_spec(spec_of(lhs)[:1], how.output_spec(rhs)))
    inputs = vary_alike((lhs, rhs, sizes, bias))
    if isinstance(rhs, QuantizedWeight):
        product = partial(by_quantized_weight.multiply, how.precision)
        return automatically_sharded(product, spec, *inputs)
    return automatically_sharded(partial(_grouped, how), spec, inputs)


def _of_a_batch(how: _How, rows: _Rows, weights: _Weights) -> jax.Array:
    """For `[B, M, K]` rows and `[B, G]` sizes: one product, of all the rows sorted by group."""

    def sorted_product(rows: _Rows, weights: _Weights) -> jax.Array:
        lhs, sizes = rows
        batch, row_count, _ = lhs.shape
        row_numbers = jnp.arange(row_count, dtype=jnp.int32)
        groups = jax.vmap(lambda sizes: segments(sizes, row_count))(sizes)
        group_of_row = jax.vmap(Segments.of, (0, None))(groups, row_numbers)
        order = jnp.argsort(group_of_row.ravel())
        all_rows = _reordered(lax.collapse(lhs, 0, 2), order)
        all_sizes = groups.lengths.sum(0, dtype=jnp.int32)
        out = _with_shared_weights(how, (all_rows, all_sizes), weights)
        by_example = _reordered(out, jnp.argsort(order)).reshape(batch, row_count, out.shape[1])
        return spoiled(by_example, jax.vmap(lambda own: own.bad_rows(row_count))(groups))

    (lhs, _), (rhs, _) = rows, weights
    spec = PartitionSpec(*append_axis_spec(spec_of(lhs)[:2], how.output_spec(rhs)))
    return automatically_sharded(sorted_product, spec, rows, weights)


def _reordered(matrix: jax.Array, order: jax.Array) -> jax.Array:
    return matrix.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _forward(how: _How, inputs: _Inputs) -> jax.Array:
    return passes.grouped_rows(*inputs, transposed=how.transposed, precision=how.precision)


def _forward_and_save(how: _How, inputs: _Inputs) -> tuple[jax.Array, _Inputs]:
    return _forward(how, inputs), inputs


def _backward(how: _How, inputs: _Inputs, grad: jax.Array) -> tuple:
    lhs, rhs, sizes, bias = inputs
    precision, transposed = how
    dlhs = passes.grouped_rows(
        grad, rhs, sizes, None, transposed=not transposed, precision=precision
    )
    # Each product copies an operand on a GPU. One after the other, the copies share their memory.
    dlhs, lhs = lax.optimization_barrier((dlhs, lhs))
    factors = (grad, lhs) if transposed else (lhs, grad)
    drhs = passes.grouped_outer(*factors, sizes, precision=precision)
    dbias = None if bias is None else formula.group_sums(grad.astype(bias.dtype), sizes)
    return ((dlhs, drhs, None, dbias),)


_grouped = with_gradient_rule(_forward, _forward_and_save, _backward, static_count=1)
