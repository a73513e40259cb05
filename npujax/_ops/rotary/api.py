"""`rotary_mul`, and `rotary_embedding`, which looks its angles up by position."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike, vary_as
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.kv_cache.slots import read_slots
from npujax._ops.rotary import formula, passes


@takes_wrapped_arrays
def rotary_mul(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> jax.Array:
    """`x * cos + turn(x) * sin`, where `turn` makes `(-b, a)` of each pair `(a, b)`.

    Args:
        x: `[..., D]`, with `D` even.
        cos: Of `x`'s rank, with the whole `D` and each other axis `x`'s or 1, in any float dtype.
            Its halves need not be equal.
        sin: In that shape too.
        interleaved: A pair is two neighbours. Otherwise it is a value of the first half and its
            match in the second.

    Returns:
        An array like `x`.

    Raises:
        ValueError: The shapes do not fit one another, or `D` is odd.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(rotary_mul(jnp.array([1.0, 2.0, 3.0, 4.0]), jnp.zeros(4), jnp.ones(4)))
        [-3. -4.  1.  2.]
    """
    check_inputs(x=x, cos=cos, sin=sin)
    return jitted_rotary_mul(x, cos, sin, checks.flag("interleaved", interleaved))


def check_inputs(**arrays: Any) -> None:
    """`x`, `cos` and `sin`, under the caller's names."""
    checks.floats(**arrays)
    (x_name, x), (cos_name, cos), (sin_name, sin) = arrays.items()
    if x.ndim == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"{x_name} must have a last axis of even length, got {x.shape}")
    checks.alike(**{cos_name: cos, sin_name: sin})
    if cos.ndim != x.ndim or cos.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"{cos_name} must have the rank and the last axis of {x_name}, {x.shape},"
            f" got {cos.shape}"
        )
    checks.broadcasts(cos_name, cos, x.shape, f"that of {x_name}")


def _forward(interleaved: bool, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    return passes.rotary(x, cos, sin, interleaved=interleaved, transposed=False)


def _forward_and_save(interleaved: bool, x: Any, cos: Any, sin: Any) -> tuple[jax.Array, Any]:
    # The tables are seldom trained, and only their gradients need `x`.
    saved_x = x.value if cos.perturbed or sin.perturbed else None
    return _forward(interleaved, x.value, cos.value, sin.value), (saved_x, cos.value, sin.value)


def _backward(interleaved: bool, saved: Any, grad: Any) -> tuple:
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    x, cos, sin = saved
    dx = passes.rotary(grad, cos, sin, interleaved=interleaved, transposed=True)
    if x is None:
        return dx, None, None
    return dx, *formula.table_gradients(grad, x, cos, sin, interleaved)


_rotary = with_gradient_rule(
    _forward,
    _forward_and_save,
    _backward,
    static_count=1,
    symbolic_zeros=True,
    is_linear_in_first=True,
)


@partial(jax.jit, static_argnums=3)
def jitted_rotary_mul(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    return _rotary(interleaved, vary_as(x, cos, sin), cos, sin)


@takes_wrapped_arrays
def rotary_embedding(
    x: Array,
    positions: Indices,
    table: Array,
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    alternate_sections: bool = False,
) -> jax.Array:
    """Turns the first `R` values of each head by its token's angles, and leaves the rest.

    Args:
        x: `[T, N, D]`.
        positions: `[T]` rows of the table, or `[len(sections), T]`. A traced one that the table
            lacks makes the values that it turns NaN.
        table: `[L, R]`, with `R` even and at most `D`. A row is `R / 2` cosines, and then as many
            sines.
        interleaved: As in `rotary_mul`.
        sections: For tokens with several positions each, such as time, height and width. The
            angles are cut into runs of these sizes, and run `c` uses `positions[c]`. It is static.
        alternate_sections: With three sections, angle `f` instead uses `positions[f % 3]` while
            `f < 3 * sections[1]`, and `positions[0]` after that.

    Returns:
        An array like `x`.

    Raises:
        IndexError: A concrete position is not a row of the table.
        ValueError: The shapes or the sections do not fit one another.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(rotary_embedding(jnp.array([[[1.0, 2.0, 3.0]]]), [0], jnp.array([[0.0, 1.0]])))
        [[[-2.  1.  3.]]]
    """
    checks.floats(x=x)
    checks.rank("x", x, "T", "N", "D")
    check_table("table", table, x.shape[2], "x")
    alternates = checks.flag("alternate_sections", alternate_sections)
    if sections is None and alternates:
        raise ValueError("alternate_sections needs sections")
    sources = None if sections is None else sources_of("sections", sections, table, alternates)
    count = None if sections is None else len(sections)
    positions = checked_positions(positions, count, "x", x, "table", table)
    return jitted_embedding(x, positions, table, checks.flag("interleaved", interleaved), sources)


def check_table(name: str, table: Any, head_size: int, of: str) -> None:
    checks.floats(**{name: table})
    checks.rank(name, table, "L", "R")
    if table.shape[1] % 2 != 0 or table.shape[1] > head_size:
        raise ValueError(
            f"{name} must have an even width of at most {head_size}, the head size of {of}, got"
            f" {table.shape}"
        )


def sources_of(name: str, sections: Any, table: Array, alternates: bool) -> tuple[int, ...]:
    """For each angle, which of a token's positions it uses."""
    sizes, angles = checks.whole_numbers(name, sections), table.shape[1] // 2
    if min(sizes, default=-1) < 0 or sum(sizes) != angles:
        raise ValueError(f"{name} must be sizes that total the {angles} angles, got {sections}")
    if not alternates:
        return tuple(np.repeat(np.arange(len(sizes)), sizes).tolist())
    if len(sizes) != 3:
        raise ValueError(f"{name} must have three sizes if they are to alternate, got {sections}")
    return tuple(angle % 3 if angle < 3 * sizes[1] else 0 for angle in range(angles))


def checked_positions(
    positions: Any, sections: int | None, x_name: str, x: Array, table_name: str, table: Array
) -> Array:
    positions = checks.as_int32(checks.integers("positions", positions))
    expected = x.shape[:1] if sections is None else (sections, x.shape[0])
    why = "[T]" if sections is None else "[sections, T]"
    checks.shape("positions", positions, expected, why, **{x_name: x})
    rows = table.shape[0]
    if not checks.is_traced(positions) and checks.is_static(rows):
        known = np.asarray(positions)
        for position in known[(known < 0) | (known >= rows)]:
            raise IndexError(f"positions holds {position}, but {table_name} has {rows} rows")
    return positions


def _embedding(
    x: jax.Array,
    positions: jax.Array,
    table: jax.Array,
    interleaved: bool,
    sources: tuple[int, ...] | None,
) -> jax.Array:
    rows = read_slots(table[:, None, None, :], positions, np.nan)
    if sources is not None:
        is_source = np.tile(sources, 2)[None, :] == np.arange(len(positions))[:, None]
        rows = jnp.where(is_source[:, None, None, :], rows, 0).sum(0)
    cos, sin = (
        jnp.repeat(half, 2, -1) if interleaved else jnp.tile(half, 2)
        for half in jnp.split(rows.astype(checks.compute_dtype(rows)), 2, -1)
    )
    turned, passed = jnp.split(x, [table.shape[1]], -1)
    return jnp.concatenate([jitted_rotary_mul(turned, cos, sin, interleaved), passed], -1)


@partial(jax.jit, static_argnums=(3, 4))
def jitted_embedding(
    x: jax.Array,
    positions: jax.Array,
    table: jax.Array,
    interleaved: bool,
    sources: tuple[int, ...] | None,
) -> jax.Array:
    run = partial(_embedding, interleaved=interleaved, sources=sources)
    spec = PartitionSpec(*spec_of(x))
    return automatically_sharded(run, spec, *vary_alike((x, positions, table)))
