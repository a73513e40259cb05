"""Attention by cuDNN, through `jax.nn.dot_product_attention`.

That function rounds the `lse` that it returns, and takes no saved results for its backward pass.
But its pullback is a tree of arrays, which holds the float32 `lse` and the result. The forward pass
reads the `lse` from there, and the backward pass puts both back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._core.alignment import padded_to_multiple
from npujax._dispatch import gpu
from npujax._ops.attention.gpu_adapter import Library, Problem
from npujax._ops.attention.gpu_batches import mapped_alike
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import KeySpans

attend = partial(jax.nn.dot_product_attention, implementation="cudnn")

_FAULTY_RELEASES = 91000, 91001
# With a mask, the keys that fill its last tile count as logits of 0, whose weights can overflow.
_KEYS_IN_A_TILE = 128


def _declines(inputs: Inputs, spans: KeySpans, known: Known) -> str | None:
    window = known.window
    if spans.begin.ndim == 2:
        return "is not given each row's lengths"
    if not window.is_exact:
        return "does not take packed sequences"
    if known.soft_cap is not None:
        return "has no soft cap"
    if reason := beyond_its_kernels(inputs, spans):
        return reason
    queries, keys = inputs.query.shape[1], inputs.key.shape[1]
    is_causal = window.right == 0
    if not is_causal and (window.left, window.right) != (None, None):
        return "has only windows that end on the top-left diagonal"
    if window.left is not None and (window.left < 0 or queries != keys or spans.mask is not None):
        return "has a sliding window only for as many keys as queries, and without a mask"
    if spans.mask is not None and spans.mask.shape[2:] != (queries, keys):
        return "would expand this mask to every query and key"
    return None


def beyond_its_kernels(inputs: Inputs, spans: KeySpans) -> str | None:
    """The limits of the card's kernels, which the same function does not have in XLA's form."""
    capability = gpu.compute_capability() or 0
    # On Blackwell, XLA would fail to compile the backward pass of a wider head.
    widest = 256 if gpu.HOPPER <= capability < gpu.BLACKWELL else 128
    _, queries, _, width = inputs.query.shape
    _, keys, _, value_width = inputs.value.shape
    if capability < gpu.AMPERE:
        return "needs an Ampere card or a later one"
    if gpu.cudnn_version() in _FAULTY_RELEASES:
        return "has known faults in its releases 9.10.0 and 9.10.1"
    if inputs.query.dtype not in (jnp.bfloat16, jnp.float16):
        return "takes only 16-bit inputs"
    if width % 8 != 0 or width > widest or value_width != width:
        return f"takes only one width for keys and values, a multiple of 8 up to {widest}"
    if spans.mask is not None and queries % 2 != 0:
        return "takes a mask only with an even number of queries"
    if min(queries, keys) == 1:
        return "is not given a single query or key"
    return None


def _arguments(problem: Problem) -> tuple[list[jax.Array], jax.Array | None]:
    """The query, key and value, and the mask."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.spans.mask
    if mask is None:
        return [query, key, value], None
    if problem.sees_a_key is not None:
        # A row with no key would have an `lse` too large to compute with.
        mask |= ~problem.sees_a_key.swapaxes(1, 2)[..., None]
    key, value = (padded_to_multiple(array, 1, _KEYS_IN_A_TILE) for array in (key, value))
    return [query, key, value], padded_to_multiple(mask, 3, _KEYS_IN_A_TILE)


def _with_pullback(
    problem: Problem, arrays: list[jax.Array], mask: jax.Array | None
) -> tuple[jax.Array, Callable[..., Any]]:
    window = problem.window
    f = partial(
        attend,
        mask=mask,
        scale=problem.scale,
        is_causal=window.right == 0,
        local_window_size=None if window.left is None else (window.left, 0),
    )
    try:
        return jax.vjp(f, *arrays)
    except RuntimeError as error:
        if "cuDNN is not detected" not in str(error):
            raise
        raise gpu.DeclinedError(gpu.raised(error)) from error


def _saved_lse(pull: Callable[..., Any], out: jax.Array) -> jax.Array:
    """It is `[B, N, Sq]`. If JAX ever keeps it otherwise, cuDNN declines."""
    batch, queries, heads, _ = out.shape
    saved = jax.tree.leaves(pull)
    found = [a for a in saved if a.shape == (batch, heads, queries) and a.dtype == jnp.float32]
    if len(found) != 1 or not any(array is out for array in saved):
        raise gpu.DeclinedError("has a pullback that does not hold the result and one float32 lse")
    return found[0]


def _forward(problem: Problem) -> Results:
    out, pull = _with_pullback(problem, *mapped_alike(*_arguments(problem)))
    lse = _saved_lse(pull, out).swapaxes(1, 2)
    return Results(out, largest=lse, total=jnp.ones_like(lse))


def _backward(problem: Problem, results: Results, dout: jax.Array) -> tuple[jax.Array, ...]:
    arrays, mask = _arguments(problem)
    (*arrays, results, dout), mask = mapped_alike([*arrays, results, dout], mask)
    unused_out, pull = _with_pullback(problem, arrays, mask)
    unused_lse = _saved_lse(pull, unused_out)
    lse = (results.largest + jnp.log(results.total)).swapaxes(1, 2)

    def ours(saved: jax.Array) -> jax.Array:
        if saved is unused_out:
            return results.out
        return lse if saved is unused_lse else saved

    dquery, dkey, dvalue = jax.tree.map(ours, pull)(dout)
    keys = problem.key.shape[1]
    return dquery, dkey[:, :keys], dvalue[:, :keys]


CUDNN = Library(_forward, _backward, _declines)
