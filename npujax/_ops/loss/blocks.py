"""The loops of `linear_cross_entropy` over blocks of classes.

Each block goes through `linear`'s pass and then `cross_entropy`'s, and so uses their kernels. The
loops run over the classes because each block then finishes its own rows of the weight's gradient.
A loop over tokens would have to sum the whole of that in float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal

from npujax._core import checks
from npujax._core.sharding import gradient_of, vary_alike, vary_as, varying_axes
from npujax._core.soft_cap import capped, through_cap
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.loss import passes
from npujax._ops.loss.formula import Sums
from npujax._ops.loss.parts import ClassRun, measured_from
from npujax._ops.matmul.formula import Operands, Product
from npujax._ops.matmul.passes import multiply

# A block has a sixteenth of the classes, within these bounds. A narrower one multiplies slowly.
_LEAST_BLOCK, _MOST_BLOCK = 512, 4096


class Head(NamedTuple):
    """What is static in the logits."""

    precision: lax.PrecisionLike
    soft_cap: float | None


def _over_blocks(step: Callable[[ClassRun, Any], Any], state: Any, classes: Any) -> Any:
    """Passes `state` through `step(block, state)` for each block. The last may be narrower."""
    if not checks.is_static(classes):
        return step(ClassRun(0, classes), state)
    size = min(max(classes // 16 // _LEAST_BLOCK, 1) * _LEAST_BLOCK, _MOST_BLOCK)
    whole_blocks, rest = divmod(classes, size)
    if whole_blocks:
        firsts = size * jnp.arange(whole_blocks, dtype=jnp.int32)
        state, _ = lax.scan(
            lambda state, first: (step(ClassRun(first, size), state), ()), state, firsts
        )
    return step(ClassRun(classes - rest, rest), state) if rest else state


def _rows_of(weight: jax.Array, block: ClassRun) -> jax.Array:
    # Otherwise XLA widens the whole of a 16-bit weight before the loop, and keeps that copy.
    weight, first = lax.optimization_barrier((weight, jnp.asarray(block.first)))
    return lax.dynamic_slice_in_dim(weight, first, block.size)


def _loss_operands(
    head: Head, x: jax.Array, rows: jax.Array, labels: jax.Array, block: ClassRun
) -> tuple[jax.Array, ...]:
    """A block's logits, its labels and its classes' weights."""
    dtype = checks.compute_dtype(x)
    how = Product(((x.ndim - 1,), (1,)), head.precision, (), dtype)
    (logits,) = multiply((Operands(x, rows), how))
    ones = jnp.ones(block.size, dtype)
    return vary_alike((capped(logits, head.soft_cap), block.own_numbers(labels), ones))


def _sums(head: Head, x: jax.Array, weight: jax.Array, labels: jax.Array) -> Sums:
    def step(block: ClassRun, before: Sums) -> Sums:
        own = passes.forward(*_loss_operands(head, x, _rows_of(weight, block), labels, block))
        largest = lax.stop_gradient(jnp.maximum(before.largest, own.largest))
        own = measured_from(largest, own, block.holds(labels), block.size)
        before = measured_from(largest, before, ClassRun(0, block.first).holds(labels), block.first)
        return Sums(largest, *map(jnp.add, before[1:], own[1:]))

    zeros = vary_as(jnp.zeros(labels.shape, checks.compute_dtype(x)), x, weight, labels)
    lowest = jnp.where(labels < 0, zeros, jnp.finfo(zeros.dtype).min)
    return _over_blocks(step, Sums(lowest, zeros, zeros, zeros), weight.shape[0])


def _sums_and_save(head: Head, x: Any, weight: Any, labels: Any) -> tuple[Sums, Any]:
    inputs = custom_vjp_primal_tree_values((x, weight, labels))
    # Only the structure of this is read. A frozen weight costs no product in the backward pass.
    wanted = [() if primal.perturbed else None for primal in (x, weight)]
    sums = _sums(head, *inputs)
    return sums, (inputs, sums.largest, wanted)


def _pullback(head: Head, saved: Any, grads: Sums) -> tuple[Any, Any, None]:
    (x, weight, labels), largest, wanted = saved
    wants_dx, wants_dweight = (flag is not None for flag in wanted)
    grads = Sums._make(
        zero_from_primal(largest) if isinstance(grad, SymbolicZero) else grad for grad in grads
    )
    wide, token_axes = largest.dtype, tuple(range(x.ndim - 1))
    # Inside `shard_map` a sum over devices may follow, and must come before the rounding.
    rows_dtype = weight.dtype if varying_axes(weight) == varying_axes(largest) else wide
    for_x = Product(((x.ndim - 1,), (0,)), head.precision, (), wide)
    for_rows = Product((token_axes, token_axes), head.precision, (), rows_dtype)

    def step(block: ClassRun, gradients: Any) -> Any:
        dx, dweight = gradients
        rows = _rows_of(weight, block)
        logits, own_labels, ones = _loss_operands(head, x, rows, labels, block)
        dlogits = passes.backward(logits, own_labels, ones, largest, grads)
        dlogits = through_cap(dlogits, logits, head.soft_cap).astype(x.dtype)
        if wants_dx:
            dx += multiply((Operands(dlogits, rows), for_x))[0]
        if wants_dweight:
            (drows,) = multiply((Operands(dlogits, x), for_rows))
            first = vary_as(jnp.asarray(block.first, jnp.int32), weight)
            dweight = passes.with_rows(dweight, gradient_of(rows, drows), first)
        return dx, dweight

    dx = vary_as(jnp.zeros(x.shape, wide), largest) if wants_dx else None
    dweight = jnp.zeros_like(weight) if wants_dweight else None
    dx, dweight = _over_blocks(step, (dx, dweight), weight.shape[0])
    return None if dx is None else gradient_of(x, dx), dweight, None


sums_by_blocks = with_gradient_rule(
    _sums, _sums_and_save, _pullback, static_count=1, symbolic_zeros=True
)
