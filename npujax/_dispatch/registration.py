"""Tells JAX the rules of a primitive of ours."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule = Callable[..., Any]


def new_primitive(
    name: str, *, run: Rule, out_avals: Rule, jvp: Rule, transpose: Rule, batch: Rule, lower: Rule
) -> Primitive:
    """One with a list of results. `run` is its eager form, and `out_avals` gives their types."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_abstract_eval(out_avals)
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    # A cached lowering is made in a function of its own, where the program's arguments do not show.
    # Uncached, JAX 0.10 cannot choose among rules for several platforms, so one rule serves all.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive
