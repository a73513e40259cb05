"""Each transform's first step, by `update` and by `step`, on fixed arrays."""

import jax.numpy as jnp
import numpy as np

from npujax import optim, reference
from tests.case import Case

PARAMS, GRADS = np.array([1, -2], np.float32), np.array([3, 4], np.float32)
NUMBERS = {"learning_rate": 0.25, "b1": 0.5, "b2": 0.75, "eps": 0.125, "eps_root": 0.5}
NUMBERS["lr_scale"] = 1.5
DECAY = NUMBERS | {"weight_decay": 0.375}


def first_step(make):
    def f(**arguments):
        optimizer, params = make(**arguments), jnp.array(PARAMS)
        updates, _ = optimizer.update(GRADS, optimizer.init(params), params)
        stepped, state = optimizer.step(GRADS, optimizer.init(params), params)
        return params + updates, stepped, state.mu, state.nu

    return f


def scaled(learning_rate, lr_scale):
    return learning_rate if lr_scale is None else learning_rate * lr_scale


def exact_step(operator, grads, learning_rate, b1, b2, eps, eps_root, lr_scale, **options):
    numbers = {"lr": scaled(learning_rate, lr_scale), "beta1": b1, "beta2": b2}
    # The reference has nothing under its root, so each element's epsilon makes up the difference.
    v = (1 - b2) * np.square(grads, dtype=float) / options.pop("v_correction", 1)
    numbers["epsilon"] = eps + np.sqrt(v + eps_root) - np.sqrt(v)
    var, m, v = operator(PARAMS, np.zeros(2), np.zeros(2), grads, **numbers, **options)
    return var, var, m, v


def adam(nesterov, moment_dtype, compensated, **numbers):
    powers = {"beta1_power": numbers["b1"], "beta2_power": numbers["b2"]}
    return exact_step(reference.apply_adam, GRADS, **numbers, **powers, use_nesterov=nesterov)


def clipped(max_grad_norm):
    return GRADS * min(1, (max_grad_norm or np.inf) / 5)


def decay_of(weight_decay, mask):
    return weight_decay if mask is None or mask else 0


def adamw(weight_decay, mask, decoupled_weight_decay, max_grad_norm, **arguments):
    grads, decay = clipped(max_grad_norm), decay_of(weight_decay, mask)
    if not decoupled_weight_decay:
        grads, decay = grads + decay * PARAMS.astype(float), 0
    numbers = {name: arguments[name] for name in NUMBERS}
    options = {"beta1_power": 1, "beta2_power": 1, "weight_decay": decay}
    options["v_correction"] = 1 - numbers["b2"]
    return exact_step(reference.apply_adam_w, grads, **numbers, **options)


def bert_adam(
    weight_decay, max_grad_norm, correct_bias, mask, moment_dtype, axis_name, compensated, **numbers
):
    correction = np.sqrt(1 - numbers["b2"]) / (1 - numbers["b1"]) if correct_bias else 1
    return exact_step(
        reference.bert_apply_adam,
        clipped(max_grad_norm),
        **numbers,
        weight_decay=decay_of(weight_decay, mask),
        step_size=scaled(numbers["learning_rate"], numbers["lr_scale"]) * correction,
        adam_mode=1,
    )


TRANSFORMS = {
    "adam": Case(first_step(optim.adam), adam, {}, NUMBERS),
    "adamw": Case(first_step(optim.adamw), adamw, {}, DECAY, {"compensated": True}),
    "bert_adam": Case(first_step(optim.bert_adam), bert_adam, {}, DECAY, {"correct_bias": True}),
}
