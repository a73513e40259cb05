import functools

import jax.numpy as jnp
import numpy as np

import npujax
from npujax import reference
from tests.case import of_call


def with_zero_for_dropped(f, where):
    """The shared tests sum and square the results, which `-inf` would spoil."""

    @functools.wraps(f)
    def finite(*arguments, **options):
        kept = f(*arguments, **options)
        return where(kept == -np.inf, 0, kept)

    return finite


OPERATORS = [
    of_call(
        "top_k_top_p",
        f=with_zero_for_dropped(npujax.top_k_top_p, jnp.where),
        exact=with_zero_for_dropped(reference.top_k_top_p, np.where),
        takes_any_shape=True,
    )
]
