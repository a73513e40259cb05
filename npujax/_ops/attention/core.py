"""Joins attention's two passes, for checked `[B, S, N, D]` arrays. Callers put it under `jit`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal
from jax.sharding import PartitionSpec

from npujax._core.sharding import automatically_sharded, gradient_of, spec_of, vary_alike, vary_as
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.attention import formula, passes
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import KeySpans, Pattern, key_spans, with_four_axes


def attend(inputs: Inputs, pattern: Pattern, known: Known) -> Results:
    return _attend(known, *vary_alike((_for_passes(inputs), pattern)))


def gradients(
    inputs: Inputs,
    pattern: Pattern,
    results: Results,
    dout: jax.Array,
    known: Known,
) -> Inputs:
    """The gradient of each input from the `results` that are given, with no forward pass."""

    def prepare(inputs: Inputs) -> Inputs:
        prepared, *_ = vary_alike((_for_passes(inputs), pattern, results, dout))
        return prepared

    prepared, pull = jax.vjp(prepare, inputs)
    arguments = vary_alike((prepared, pattern, results, dout, None))
    (gradients,) = pull(_gradients(known, *arguments, wants_bias=inputs.bias is not None))
    return gradients


def with_true_largest(inputs: Inputs, pattern: Pattern, results: Results, known: Known) -> Results:
    """The same results, with the largest logit itself in `largest`. Unread, it costs nothing."""

    def largest(inputs: Inputs, pattern: Pattern, given: jax.Array) -> jax.Array:
        return passes.largest(inputs, _key_spans(inputs, pattern), given, known=known)

    constants = lax.stop_gradient((_for_passes(inputs), pattern, results.largest))
    per_query = PartitionSpec(*spec_of(inputs.query)[:3])
    true_largest = automatically_sharded(largest, per_query, *vary_alike(constants))
    return _measured_from(true_largest, results)


def _measured_from(largest: jax.Array, results: Results) -> Results:
    total = results.total * jnp.exp(lax.stop_gradient(results.largest - largest))
    return Results(results.out, largest, total)


def log_sum_exp(results: Results) -> jax.Array:
    is_empty = results.total == 0
    lse = results.largest + jnp.log(jnp.where(is_empty, 1, results.total))
    return jnp.where(is_empty, -jnp.inf, lse)


def _for_passes(inputs: Inputs) -> Inputs:
    bias = None if inputs.bias is None else with_four_axes(inputs.bias)
    sink = None if inputs.sink is None else inputs.sink.astype(inputs.scale.dtype)
    return inputs._replace(bias=bias, sink=sink)


def _forward(
    known: Known, inputs: Inputs, pattern: Pattern, largest: jax.Array | None = None
) -> Results:
    results = _results(known, inputs, pattern, keeps_lost=False)
    return results if largest is None else _measured_from(largest, results)


def _results(known: Known, inputs: Inputs, pattern: Pattern, *, keeps_lost: bool) -> Results:
    def of_passes(inputs: Inputs, pattern: Pattern) -> Results:
        spans = _key_spans(inputs, pattern)
        return passes.forward(inputs, spans, known=known, keeps_lost=keeps_lost)

    per_query = PartitionSpec(*spec_of(inputs.query)[:3])
    specs = Results._make([per_query] * 3 + [per_query if keeps_lost else None])
    return automatically_sharded(of_passes, specs, inputs, pattern)


def _key_spans(inputs: Inputs, pattern: Pattern) -> KeySpans:
    spans = key_spans(pattern, inputs.query, inputs.key)
    return jax.tree.map(lambda array: vary_as(array, inputs.query), spans)


def _forward_and_save(known: Known, inputs: Any, pattern: Any) -> tuple[Results, Any]:
    # A constant bias is common, and its gradient would take `Sq * Sk` values for each head.
    is_bias_trained = inputs.bias is not None and inputs.bias.perturbed
    inputs, pattern = custom_vjp_primal_tree_values((inputs, pattern))
    results = _results(known, inputs, pattern, keeps_lost=inputs.query.dtype.itemsize == 2)
    saved = inputs, pattern, results, inputs.bias if is_bias_trained else None
    return results._replace(lost=None), saved


def _pullback(known: Known, saved: Any, grads: Results) -> tuple[Inputs, None]:
    inputs, pattern, results, trained_bias = saved
    dout = zero_from_primal(results.out) if isinstance(grads.out, SymbolicZero) else grads.out
    dlse = None if isinstance(grads.total, SymbolicZero) else grads.total * results.total
    wants_bias = trained_bias is not None
    return _gradients(known, inputs, pattern, results, dout, dlse, wants_bias=wants_bias), None


def _with_the_same_largest(results: Results, inputs: Inputs, pattern: Pattern) -> tuple:
    """A library's `total` may not be the formula's, and its tangent must be in the same units."""
    return inputs, pattern, results.largest


_attend = with_gradient_rule(
    _forward,
    _forward_and_save,
    _pullback,
    static_count=1,
    symbolic_zeros=True,
    differentiated_at=_with_the_same_largest,
)


def _gradients(
    known: Known,
    inputs: Inputs,
    pattern: Pattern,
    results: Results,
    dout: jax.Array,
    dlse: jax.Array | None,
    *,
    wants_bias: bool,
) -> Inputs:
    def summed(
        inputs: Inputs, pattern: Pattern, results: Results, dout: jax.Array, dlse: jax.Array | None
    ) -> Inputs:
        arguments = inputs, _key_spans(inputs, pattern), results, dout, dlse
        terms = passes.backward(*arguments, known=known, wants_dlogits=wants_bias)
        dbias = dsink = None
        if inputs.bias is not None and wants_bias:
            dbias = gradient_of(inputs.bias, terms.dlogits)
        if inputs.sink is not None:
            sinks_weight = jnp.exp(inputs.sink[None, None, :] - results.largest)
            sinks_share = sinks_weight * formula.inverse(results.total)
            dsink = gradient_of(inputs.sink, -sinks_share * terms.mean_dweight)
        dscale = gradient_of(inputs.scale, terms.dscale)
        return Inputs(terms.dquery, terms.dkey, terms.dvalue, dbias, dsink, dscale)

    wanted = inputs if wants_bias else inputs._replace(bias=None)
    specs = jax.tree.map(lambda array: PartitionSpec(*spec_of(array)), wanted)
    return automatically_sharded(summed, specs, inputs, pattern, results, dout, dlse)
