"""Joins attention's two passes, for checked `[B, S, N, D]` arrays. Callers put it under `jit`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal
from jax.sharding import PartitionSpec

from npujax._core.sharding import automatically_sharded, gradient_of, spec_of, vary_alike
from npujax._ops.attention import formula, passes
from npujax._ops.attention.formula import Inputs, Results
from npujax._ops.attention.reach import Pattern, Reach, reach_of, with_every_key


def attend(inputs: Inputs, pattern: Pattern, precision: lax.PrecisionLike) -> Results:
    def results(inputs: Inputs, pattern: Pattern) -> Results:
        reach = reach_of(pattern, inputs.query, inputs.key)
        return _attend(precision, *vary_alike((_for_passes(inputs), reach)))

    per_query = PartitionSpec(*spec_of(inputs.query)[:3])
    specs = Results._make([per_query] * 3)
    return automatically_sharded(results, specs, inputs, pattern)


def gradients(
    inputs: Inputs,
    pattern: Pattern,
    results: Results,
    dout: jax.Array,
    precision: lax.PrecisionLike,
) -> Inputs:
    """The gradient of each input from the `results` that are given, with no forward pass."""

    def pulled_back(inputs: Inputs, pattern: Pattern, results: Results, dout: jax.Array) -> Inputs:
        reach = reach_of(pattern, inputs.query, inputs.key)
        prepared, pull = jax.vjp(lambda a: vary_alike((_for_passes(a), reach, dout))[0], inputs)
        arguments = vary_alike((prepared, reach, results, dout, jnp.zeros_like(results.total)))
        (gradients,) = pull(_gradients(precision, *arguments, wants_bias=inputs.bias is not None))
        return gradients

    specs = jax.tree.map(lambda array: PartitionSpec(*spec_of(array)), inputs)
    return automatically_sharded(pulled_back, specs, inputs, pattern, results, dout)


def log_sum_exp(results: Results) -> jax.Array:
    is_empty = results.total == 0
    lse = results.largest + jnp.log(jnp.where(is_empty, 1, results.total))
    return jnp.where(is_empty, -jnp.inf, lse)


def _for_passes(inputs: Inputs) -> Inputs:
    bias, sink, keys = inputs.bias, inputs.sink, inputs.key.shape[1]
    if bias is not None:
        if bias.shape[-1:] != (keys,):  # Its gradient is a sum over the keys.
            bias = bias.astype(inputs.scale.dtype)
        bias = with_every_key(bias, keys)
    return inputs._replace(
        bias=bias, sink=None if sink is None else sink.astype(inputs.scale.dtype)
    )


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(precision: lax.PrecisionLike, inputs: Inputs, reach: Reach) -> Results:
    return passes.forward(inputs, reach, precision=precision)


def _attend_and_save(precision: lax.PrecisionLike, inputs: Any, reach: Any) -> tuple[Results, Any]:
    # A constant bias is common, and its gradient would take `Sq * Sk` values for each head.
    is_bias_trained = inputs.bias is not None and inputs.bias.perturbed
    inputs, reach = custom_vjp_primal_tree_values((inputs, reach))
    results = passes.forward(inputs, reach, precision=precision)
    return results, (inputs, reach, results, inputs.bias if is_bias_trained else None)


def _pullback(precision: lax.PrecisionLike, saved: Any, grads: Results) -> tuple[Inputs, None]:
    inputs, reach, results, trained_bias = saved
    dout, _, dtotal = (
        zero_from_primal(result) if isinstance(grad, SymbolicZero) else grad
        for result, grad in zip(results, grads, strict=True)
    )
    dlse, wants_bias = dtotal * results.total, trained_bias is not None
    return _gradients(precision, inputs, reach, results, dout, dlse, wants_bias=wants_bias), None


_attend.defvjp(_attend_and_save, _pullback, symbolic_zeros=True)


def _gradients(
    precision: lax.PrecisionLike,
    inputs: Inputs,
    reach: Reach,
    results: Results,
    dout: jax.Array,
    dlse: jax.Array,
    *,
    wants_bias: bool,
) -> Inputs:
    terms = passes.backward(
        inputs, reach, results, dout, dlse, precision=precision, wants_dlogits=wants_bias
    )
    dbias = dsink = None
    if inputs.bias is not None and wants_bias:
        dbias = gradient_of(inputs.bias, terms.dlogits)
    if inputs.sink is not None:
        share = jnp.exp(inputs.sink[None, None, :] - results.largest) * formula.inverse(
            results.total
        )
        dsink = gradient_of(inputs.sink, -share * terms.mean_dweight)
    dscale = gradient_of(inputs.scale, terms.dscale)
    return Inputs(terms.dquery, terms.dkey, terms.dvalue, dbias, dsink, dscale)
