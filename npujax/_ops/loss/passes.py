"""The passes, each with its call of cpu.cc."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.kv_cache.passes import write_kernel
from npujax._ops.loss import formula
from npujax._ops.loss.formula import Sums


def _forward_kernel(run: Run, logits: jax.Array, labels: jax.Array, weight: jax.Array) -> Sums:
    inputs = {"logits": logits, "labels": labels, "weight": weight}
    results = dict.fromkeys(Sums._fields, ShapeDtypeStruct(labels.shape, weight.dtype))
    return Sums(*run("cross_entropy_forward", inputs=inputs, results=results))


def _backward_kernel(
    run: Run,
    logits: jax.Array,
    labels: jax.Array,
    weight: jax.Array,
    largest: jax.Array,
    grads: Sums,
) -> jax.Array:
    inputs = {"logits": logits, "labels": labels, "weight": weight, "largest": largest}
    inputs |= {"dtotal": grads.total, "dof_label": grads.of_label, "dweighted": grads.weighted}
    (dlogits,) = run("cross_entropy_backward", inputs=inputs, results={"dlogits": logits})
    return dlogits


def _rows_kernel(run: Run, array: jax.Array, rows: jax.Array, first: jax.Array) -> jax.Array:
    """In 16 bits, XLA's own code would pass over the whole array for each block."""
    return write_kernel(run, array, rows, first + jnp.arange(len(rows), dtype=jnp.int32))


_DTYPES = (*KERNEL_FLOATS, jnp.int32)

forward = Pass(
    formula.cross_entropy_forward,
    [cpu_kernel(_forward_kernel, _DTYPES)],
    name="cross_entropy",
    tokenwise=True,
    parameters=("weight",),
)
backward = Pass(
    formula.cross_entropy_backward,
    [cpu_kernel(_backward_kernel, _DTYPES)],
    name="cross_entropy, backward",
    tokenwise=True,
    parameters=("weight",),
)
with_rows = Pass(
    formula.with_rows, [cpu_kernel(_rows_kernel, _DTYPES)], name="linear_cross_entropy, writing"
)
