"""The passes, each with its call of a kernel in `cpu`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.recurrent import conv_formula, delta_formula
from npujax._ops.recurrent.delta_chunk import Tokens

_DTYPES = (*KERNEL_FLOATS, jnp.int32)


def _lengths_of(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """In memory, a batch is sequences of one length that lie end to end."""
    return jnp.full(array.shape[0], array.shape[1], jnp.int32) if lengths is None else lengths


def _delta_sizes(tokens: Tokens) -> dict[str, Any]:
    *token_axes, key_heads, _ = tokens.key.shape
    return {"rows": math.prod(token_axes), "key_heads": key_heads}


def _delta_forward_kernel(
    run: Run, tokens: Tokens, states: jax.Array, scale: jax.Array, lengths: jax.Array | None
) -> delta_formula.Results:
    new_states, out = run(
        "delta_rule_forward",
        inputs=tokens._asdict() | {"scale": scale, "lengths": _lengths_of(tokens.key, lengths)},
        updates={"states": states},
        results={"out": tokens.value},
        **_delta_sizes(tokens),
    )
    return delta_formula.Results(out, new_states)


def _delta_backward_kernel(
    run: Run,
    tokens: Tokens,
    states: jax.Array,
    scale: jax.Array,
    lengths: jax.Array | None,
    grads: delta_formula.Results,
) -> delta_formula.Gradients:
    inputs = tokens._asdict() | {"states": states, "scale": scale}
    inputs |= {"lengths": _lengths_of(tokens.key, lengths)}
    inputs |= {"dout": grads.out, "dnew_states": grads.state}
    results = {f"d{name}": array for name, array in tokens._asdict().items()}
    results |= {"dstates": states, "dscale": tokens.beta}
    *dtokens, dstates, dscale = run(
        "delta_rule_backward", inputs=inputs, results=results, **_delta_sizes(tokens)
    )
    return delta_formula.Gradients(Tokens(*dtokens), dstates, dscale)


def _conv_forward_kernel(
    run: Run, inputs: conv_formula.Inputs, lengths: jax.Array | None
) -> conv_formula.Results:
    y, state = run(
        "causal_conv_forward",
        inputs=inputs._asdict() | {"lengths": _lengths_of(inputs.x, lengths)},
        results={"y": inputs.x, "new_state": inputs.state},
        channels=inputs.x.shape[-1],
    )
    return conv_formula.Results(y, state)


def _conv_backward_kernel(
    run: Run, inputs: conv_formula.Inputs, lengths: jax.Array | None, grads: conv_formula.Results
) -> conv_formula.Inputs:
    given = {"lengths": _lengths_of(inputs.x, lengths), "dy": grads.y, "dnew_state": grads.state}
    gradients = run(
        "causal_conv_backward",
        inputs=inputs._asdict() | given,
        results={f"d{name}": array for name, array in inputs._asdict().items()},
        channels=inputs.x.shape[-1],
    )
    return conv_formula.Inputs(*gradients)


delta_forward = Pass(
    delta_formula.delta_rule_forward,
    [cpu_kernel(_delta_forward_kernel, _DTYPES)],
    name="gated_delta_rule",
    is_product=True,
)
delta_backward = Pass(
    delta_formula.delta_rule_backward,
    [cpu_kernel(_delta_backward_kernel, _DTYPES)],
    name="gated_delta_rule, backward",
)
conv_forward = Pass(
    conv_formula.conv_forward, [cpu_kernel(_conv_forward_kernel, _DTYPES)], name="causal_conv1d"
)
conv_backward = Pass(
    conv_formula.conv_backward,
    [cpu_kernel(_conv_backward_kernel, _DTYPES)],
    name="causal_conv1d, backward",
)
