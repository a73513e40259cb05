"""`merge_attention`, in plain JAX."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.passes import Pass


@takes_wrapped_arrays
def merge_attention(outs: Array, lses: Array) -> tuple[jax.Array, jax.Array]:
    """Attention over all the keys, from attention over each part of them.

        lse = log(sum of exp(lses[i]))
        out = sum of exp(lses[i] - lse) * outs[i]

    Args:
        outs: `[parts, ..., D]`: each part's result.
        lses: `[parts, ...]`: each part's `lse`, from `return_residual=True`. An infinity of either
            sign marks a part with no keys, whose `outs` is not read.

    Returns:
        `(out, lse)`, without the first axis. `out` has the dtype of `outs`, and `lse` at least
        float32. Where no part has a key they are 0 and `-inf`.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> out, lse = merge_attention(jnp.array([[1.0], [5.0]]), jnp.log(jnp.array([1.0, 3.0])))
        >>> print(f"{out[0]:.5f} {lse:.5f}")
        4.00000 1.38629
    """
    checks.floats(outs=outs, lses=lses)
    checks.rank("outs", outs, "...", "parts", "D")
    checks.shape("lses", lses, outs.shape[:-1], "[parts, ...]", outs=outs)
    return _jitted_merge(outs, lses)


def merge(outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = checks.compute_dtype(outs, lses)
    is_empty = jnp.isinf(lses)
    logits = jnp.where(is_empty, -jnp.inf, lses.astype(wide))
    largest = lax.stop_gradient(logits.max(0, initial=jnp.finfo(wide).min))
    weights = jnp.exp(logits - largest[None])
    has_no_keys = is_empty.all(0)
    total = jnp.where(has_no_keys, 1, weights.sum(0))
    values = jnp.where(is_empty[..., None], 0, outs.astype(wide))
    out = (weights[..., None] * values).sum(0) / total[..., None]
    return out.astype(outs.dtype), jnp.where(has_no_keys, -jnp.inf, largest + jnp.log(total))


_merge = Pass(merge, name="merge_attention")


@jax.jit
def _jitted_merge(outs: jax.Array, lses: jax.Array) -> Any:
    spec = spec_of(outs)[1:]
    specs = PartitionSpec(*spec), PartitionSpec(*spec[:-1])
    return automatically_sharded(_merge, specs, *vary_alike((outs, lses)))
