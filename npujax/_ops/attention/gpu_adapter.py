"""What makes a GPU library's attention give our results: it knows no sink, and no padding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax._ops.attention import formula
from npujax._ops.attention.blocks import without_unseen_keys
from npujax._ops.attention.known import Known, Window
from npujax._ops.attention.operands import Gradients, Inputs, Results
from npujax._ops.attention.spans import KeySpans


class Problem(NamedTuple):
    """What a library is given. Nothing in it is NaN for being padding."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    spans: KeySpans
    sees_a_key: jax.Array | None  # `[B or 1, Sq, N or 1]`, or None if every query does.
    window: Window
    scale: float
    soft_cap: float | None


class Library(NamedTuple):
    forward: Callable[[Problem], Results]
    # From the results and `dout`, the gradients of the problem's query, key and value.
    backward: Callable[[Problem, Results, jax.Array], tuple[jax.Array, ...]]
    # Why the library's kernels cannot serve a call, or None if they can.
    declines: Callable[[Inputs, KeySpans, Known], str | None]


def declines(
    library: Library,
    inputs: Inputs,
    spans: KeySpans,
    results: Results | None = None,
    dout: jax.Array | None = None,
    dlse: jax.Array | None = None,
    *,
    known: Known,
    **options: bool,
) -> str | None:
    """For either pass."""
    if reason := library.declines(inputs, spans, known):
        return reason
    if inputs.scale.dtype != jnp.float32:
        return "does not compute in float64"
    if spans.stream is not None:
        return "has another dropout than npujax's"
    if inputs.bias is not None:
        return "would lose a row whose bias is all huge, and so is given no bias"
    if dlse is not None:
        return "has no gradient for lse"
    return None


def forward(
    library: Library, inputs: Inputs, spans: KeySpans, *, known: Known, keeps_lost: bool
) -> Results:
    problem = _problem(inputs, spans, known)
    lowest = jnp.finfo(inputs.scale.dtype).min
    of_keys = _where_seeing(problem, library.forward(problem), Results._make([0, lowest, 0, None]))
    results = formula.spoiled_results(formula.with_sink(of_keys, inputs.sink), spans.bad_queries)
    # A library does not say what it lost, and no form that follows it on a GPU reads that.
    return results._replace(lost=jnp.zeros_like(results.out) if keeps_lost else None)


def backward(
    library: Library,
    inputs: Inputs,
    spans: KeySpans,
    results: Results,
    dout: jax.Array,
    dlse: None,
    *,
    known: Known,
    wants_dlogits: bool,
) -> Gradients:
    """A sink needs nothing here, since the library takes its weights from the `results`."""
    problem, dtype = _problem(inputs, spans, known), inputs.scale.dtype
    results = _where_seeing(problem, results._replace(lost=None), Results._make([0, 0, 1, None]))
    query, dout = _where_seeing(problem, (inputs.query, dout), (0, 0))
    dquery, dkey, dvalue = library.backward(problem, results, dout)
    dquery = _where_seeing(problem, dquery, 0)
    dscale = jnp.sum(query.astype(dtype) * dquery.astype(dtype), -1) / problem.scale
    if known.scale is None:
        dquery = _scaled(dquery, inputs.scale)
    mean_dweight = jnp.sum(dout.astype(dtype) * results.out.astype(dtype), -1)
    gradients = Gradients(dquery, dkey, dvalue, None, dscale, mean_dweight)
    return formula.spoiled_gradients(gradients, spans)


def _problem(inputs: Inputs, spans: KeySpans, known: Known) -> Problem:
    query, key, value = inputs.query, inputs.key, inputs.value
    window, queries, keys = known.window, query.shape[1], key.shape[1]
    last_key_is_seen = window.right is None or queries + window.right >= keys
    if not (window.is_exact and last_key_is_seen):
        key, value = (without_unseen_keys(array, spans) for array in (key, value))
    if known.scale is None:
        query = _scaled(query, inputs.scale)
    sees_a_key = _sees_a_key(spans, window, queries, keys)
    scale = known.scale or 1.0
    problem = Problem(query, key, value, spans, sees_a_key, window, scale, known.soft_cap)
    return problem._replace(query=_where_seeing(problem, query, 0))


def _scaled(array: jax.Array, scale: jax.Array) -> jax.Array:
    return (scale * array.astype(scale.dtype)).astype(array.dtype)


def _sees_a_key(spans: KeySpans, window: Window, queries: int, keys: int) -> jax.Array | None:
    begin, end = (jnp.atleast_2d(bound)[:, :, None] for bound in (spans.begin, spans.end))
    if spans.mask is not None:
        key_numbers = jnp.arange(keys, dtype=jnp.int32)[None, None, :]
        in_span = (begin <= key_numbers) & (key_numbers < end)
        return (spans.mask & in_span[:, None]).any(-1).swapaxes(1, 2)
    # If the first query and the last see a key, so do all between them.
    first_sees = window.right is None or window.right >= 0
    last_sees = window.left is None or (window.left >= 0 and queries - 1 - window.left < keys)
    if window.is_exact and first_sees and last_sees:
        return None
    return begin < end


def _where_seeing(problem: Problem, arrays: Any, otherwise: Any) -> Any:
    """Arrays of `[B, Sq, N, ...]`, with a number in the place of each query that sees no key."""
    sees_a_key = problem.sees_a_key
    if sees_a_key is None:
        return arrays

    def select(array: jax.Array, number: float) -> jax.Array:
        return jnp.where(jnp.expand_dims(sees_a_key, range(3, array.ndim)), array, number)

    return jax.tree.map(select, arrays, otherwise)
