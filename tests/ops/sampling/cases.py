import functools

import jax.numpy as jnp
import numpy as np

import npujax
from npujax import reference
from tests.case import Case


def with_zero_for_dropped(f, where):
    """The shared tests sum and square the results, which `-inf` would spoil."""

    @functools.wraps(f)
    def finite(*arguments, **options):
        kept = f(*arguments, **options)
        return where(kept == -np.inf, 0, kept)

    return finite


OPERATORS = [
    Case(
        with_zero_for_dropped(npujax.top_k_top_p, jnp.where),
        with_zero_for_dropped(reference.top_k_top_p, np.where),
        {"logits": "t,6"},
        {"p": 0.75},
        {"k": 4},
        takes_any_shape=True,
    )
]
ASCEND = []
