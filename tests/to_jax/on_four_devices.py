"""A converted model's training step on four devices. `make test-devices` runs it."""

from functools import cache

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from npujax.torch import to_jax
from tests.to_jax.helpers import arrays
from tests.to_jax.models import inputs_for, model_of

OPTIMIZER = npujax.optim.adamw(1e-2)


def converted(family):
    model = model_of(family)
    model.config.output_router_logits = False  # That loss is of the whole batch, and not a mean.
    model.config.use_cache = False
    return to_jax(model)


def losses(family, place=lambda tree: tree, wrap=lambda step: step, mean=lambda loss: loss):
    apply, params, buffers = converted(family)

    def step(params, state, batch):
        loss, grads = jax.value_and_grad(lambda p: mean(apply(p, buffers, **batch)[0].loss))(params)
        return *OPTIMIZER.step(grads, state, params), loss

    inputs = inputs_for(family, batch=4)
    if family == "llama":  # Its mask is then a constant, which is computed as it is traced.
        del inputs["attention_mask"]
    params, batch = place((params, arrays(inputs)))
    state, jitted, found = OPTIMIZER.init(params), jax.jit(wrap(step)), []
    for _ in range(3):
        params, state, loss = jitted(params, state, batch)
        found.append(float(loss))
    return found, params


@cache
def on_one_device(family):
    found, _ = losses(family)
    assert found[2] < found[0] - 0.1
    return found


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_inside_shard_map(family):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    def wrap(step):
        return jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())

    found, _ = losses(family, wrap=wrap, mean=lambda loss: jax.lax.pmean(loss, "data"))
    np.testing.assert_allclose(found, on_one_device(family), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_with_its_parameters_split_by_jit(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    by_rows = NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        found, params = losses("llama", place=lambda tree: jax.device_put(tree, by_rows))
    assert not params["model.embed_tokens.weight"].sharding.is_fully_replicated
    np.testing.assert_allclose(found, on_one_device("llama"), 1e-4)
