"""The Adam operators as optax transforms, over any pytree of float arrays.

Each function returns an `optax.GradientTransformationExtraArgs`, with one more method:

| method | takes | returns |
|---|---|---|
| `init(params)` | arrays, or `jax.ShapeDtypeStruct`s with their sharding | the state |
| `update(updates, state, params=None)` | the gradients | `(updates, state)` |
| `step(grads, state, params)` | the same | `(params, state)`, from one pass over memory |

The state is `optax.ScaleByAdamState`, unless `compensated` or `amsgrad` asks for one of those
below. Updates have the wider of the gradients' and the parameters' dtypes. Trees that do not match
are a `ValueError`, as are missing `params` where weight decay or compensation reads them.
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
