"""The Adam operators as optax transforms.

Each works on any pytree of float arrays. Its state is `optax.ScaleByAdamState`, whose moments are
at least float32 unless `moment_dtype` says otherwise, and its updates have the gradients' dtype.
With `compensated=True` the state is `CompensatedState`, and what rounding takes from one update is
added to the next. `amsgrad=True` has states of its own too.

Beside optax's `init` and `update`, each has `step(grads, state, params)`, which returns the new
`(params, state)` from one pass over memory.
"""

from npujax.optim._adam import adam, adamw, bert_adam
from npujax.optim._states import AmsgradState, CompensatedAmsgradState, CompensatedState

__all__ = [
    "AmsgradState",
    "CompensatedAmsgradState",
    "CompensatedState",
    "adam",
    "adamw",
    "bert_adam",
]
