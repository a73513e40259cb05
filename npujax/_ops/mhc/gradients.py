"""Joins each forward pass to its backward pass.

Autodiff would keep a float32 copy of the streams, and round each of the three parts of `mhc_pre`'s
`dx`.
"""

import jax

from npujax._core.sharding import gradient_of
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.mhc import formula, passes
from npujax._ops.mhc.formula import Gates, PreResults, PreSaved

_PostInputs = tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]
_PreResiduals = tuple[jax.Array, Gates, PreSaved]


def _post_and_save(
    x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> tuple[jax.Array, _PostInputs]:
    return passes.post_forward(x, h_res, h_out, h_post), (x, h_res, h_out, h_post)


def _post_pullback(inputs: _PostInputs, grad: jax.Array) -> _PostInputs:
    return jax.tree.map(gradient_of, inputs, passes.post_backward(grad, *inputs))


post = with_gradient_rule(passes.post_forward, _post_and_save, _post_pullback)


def _pre(groups: int, x: jax.Array, gates: Gates, rough_mix: jax.Array | None) -> PreResults:
    """A `rough_mix` takes the place of the exact `h_mix`, and has the latter's gradients."""
    if rough_mix is None:
        return passes.pre_forward(x, gates, groups=groups)
    return formula.pre_from_mix(x, gates, rough_mix, groups=groups)


def pre_backward(
    x: jax.Array, gates: Gates, saved: PreSaved, grads: PreResults, dx_added: jax.Array | None
) -> tuple[jax.Array, Gates]:
    terms = passes.pre_backward(x, gates, saved, grads, dx_added)
    return jax.tree.map(gradient_of, (x, gates), terms)


def _pre_and_save(
    groups: int, x: jax.Array, gates: Gates, rough_mix: jax.Array | None
) -> tuple[PreResults, _PreResiduals]:
    results = _pre(groups, x, gates, rough_mix)
    saved = PreSaved(results.h_post, results.inv_rms, results.h_mix, results.h_pre)
    return results, (x, gates, saved)


def _pre_pullback(
    groups: int, residuals: _PreResiduals, grads: PreResults
) -> tuple[jax.Array, Gates, None]:
    x, gates, saved = residuals
    return *pre_backward(x, gates, saved, grads, dx_added=None), None


pre = with_gradient_rule(_pre, _pre_and_save, _pre_pullback, static_count=1)
