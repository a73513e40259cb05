"""`Optimizer`: Flax's, with the fused step."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Optimizer(nnx.Optimizer):
    """Takes the place of `flax.nnx.Optimizer`, and runs the fused `step` of `npujax.optim`.

    Its state is that of Flax's class, so each loads the other's checkpoints. A transform that has
    no `step`, such as an `optax.chain`, runs as it does there.

    Args:
        model: The module to train.
        tx: An optax transform.
        wrt: Flax's filter for the variables to train, most often `nnx.Param`.
        **options: The other arguments of `flax.nnx.Optimizer`.

    Raises:
        TypeError: `tx` is not an optax transform, or a variable to train is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp, npujax
        >>> from flax import nnx
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> optimizer = Optimizer(model, npujax.optim.adam(0.1), wrt=nnx.Param)
        >>> _ = optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(1)).sum())(model))
        >>> print(f"{model.bias[0]:.4f}")
        -0.1000
    """

    def __init__(
        self, model: Any, tx: optax.GradientTransformation, *, wrt: Any, **options: Any
    ) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(f"tx must be an optax transform, got {type(tx).__name__}")
        super().__init__(model, tx, wrt=wrt, **options)

    def update(self, model: Any, grads: Any, /, **extra_args: Any) -> Any:
        """Steps `model` and this optimizer in place, and returns how far each parameter moved.

        Under `jit` the result costs nothing unless it is used.
        """
        step = getattr(self.tx, "step", None)
        if step is None:
            return super().update(model, grads, **extra_args)

        def arrays_of(node: Any) -> Any:
            return nnx.as_pure(nnx.state(node, self.wrt, graph=self.graph))

        params = arrays_of(model)
        new_params, new_state = step(arrays_of(grads), nnx.as_pure(self.opt_state), params)
        nnx.update(model, new_params)
        nnx.update(self.opt_state, nnx.state(new_state, graph=self.graph))
        self.step[...] += 1
        return jax.tree.map(jnp.subtract, new_params, params)
