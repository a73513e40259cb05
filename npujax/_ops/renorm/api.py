"""`embedding_renorm`: limits the norm of the named rows of a table."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import vary_as, with_spec
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.renorm.formula import row_numbers
from npujax._ops.renorm.passes import renorm


@takes_wrapped_arrays
def embedding_renorm(
    weight: Array, indices: Indices, max_norm: Number, norm_type: float = 2.0
) -> jax.Array:
    """Scales each named row whose norm exceeds `max_norm` down to it.

        row' = row * max_norm / (norm + 1e-7)

    A row is scaled once however often it is named. The gradient passes through unchanged.

    Args:
        weight: `[rows, dim]`. The result for a row that holds an infinity is unspecified.
        indices: Integers in any shape. Negative ones count from the end, and a traced one out of
            range is ignored.
        max_norm: The limit.
        norm_type: Any number, `inf` or `-inf`, and static. 0 counts the nonzeros.

    Returns:
        The table. Every other row, and a row that holds NaN, comes back bit for bit.

    Raises:
        IndexError: A concrete index is out of range.
        ValueError: `weight` is not 2-D.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> table = jnp.array([[3.0, 4.0], [6.0, 8.0]])
        >>> print(embedding_renorm(table, [0, -2], max_norm=2.5))
        [[1.5 2. ]
         [6.  8. ]]
    """
    check_table("weight", weight)
    return _jitted_embedding_renorm(
        weight,
        checks.indices(indices, weight.shape[0]),
        checks.narrow(checks.number("max_norm", max_norm), checks.compute_dtype(weight)),
        checks.static_number("norm_type", norm_type),
    )


def check_table(name: str, weight: Array) -> None:
    checks.floats(**{name: weight})
    checks.rank(name, weight, "rows", "dim")


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def _renorm(
    weight: jax.Array, indices: jax.Array, max_norm: jax.Array, norm_type: float
) -> jax.Array:
    weight = vary_as(weight, indices, max_norm)
    if weight.size == 0 or indices.size == 0:
        return weight
    # Every device needs all the indices. It gets only the named rows, never the table.
    ids = row_numbers(with_spec(indices, ()).ravel(), weight.shape[0])
    return renorm(weight, ids, max_norm, norm_type=norm_type)


@_renorm.defjvp
def _pass_through(norm_type: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    weight, indices, max_norm = primals
    weight_tangent = vary_as(tangents[0], indices, max_norm)
    return _renorm(weight, indices, max_norm, norm_type), weight_tangent


_jitted_embedding_renorm = jax.jit(_renorm, static_argnums=3)
