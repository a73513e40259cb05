"""Tests that need four devices. `test_devices.py` runs them in a process that has them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from npujax import compat
from tests.helpers import assert_same, normal

MOVES_DATA = re.compile("all-gather|all-to-all|collective-permute")


def test_arrays_on_two_devices_are_refused():
    first, second = jax.devices()[:2]
    here, there = (jax.device_put(jnp.ones((2, 2)), d) for d in (first, second))
    host = np.ones((2, 2), np.float32)
    message = "^Expected all tensors to be on the same device, but found at least two devices, "
    for call in [
        lambda: compat.npu_linear(here, here, there[0]),
        lambda: compat.npu_linear(jax.new_ref(here), jax.new_ref(there)),
        lambda: compat.npu_apply_adam(*[0.5] * 6, here, False, False, out=(host, here, there)),
        lambda: compat.embedding_renorm_(here, there.astype(int), 1, 2),
    ]:
        with pytest.raises(RuntimeError, match=f"{message}{first} and {second}"):
            call()
    np.testing.assert_array_equal(host, 1)
    assert compat.npu_linear(jnp.ones((2, 2)), there).devices() == {second}


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["linear", "mhc_post"])
def test_sharded_tokens_stay_where_they_are(name, mode):
    mesh = jax.make_mesh(
        (4,), ("t",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )
    specs = (P("t"), P(), P()) if name == "linear" else (P("t"),) * 4
    f = getattr(npujax, name)
    if mode == "manual":
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("t"))

    def both_ways(f, grad, *arrays):
        y, pull = jax.vjp(f, *arrays)
        return y, *pull(grad)

    # Small whole numbers, so that every sum is exact in whatever order it is taken.
    shapes = [(260, 70), (260, 80), (70, 80), 70]
    if name == "mhc_post":
        shapes = [(260, 4, 2048), (260, 4, 2048), (260, 4, 4), (260, 2048), (260, 4)]
    arrays = [normal(i, s, scale=4).round().astype(jnp.bfloat16) for i, s in enumerate(shapes)]
    expected = both_ways(getattr(npujax, name), *arrays)
    arrays = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in (P("t"), *specs)])
    with jax.set_mesh(mesh):
        compiled = jax.jit(partial(both_ways, f)).lower(*arrays).compile()
        results = compiled(*arrays)
    assert not MOVES_DATA.search(compiled.as_text())
    for got, one_device in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, one_device)


def test_the_global_norm_is_summed_over_axis_name():
    mesh = jax.make_mesh((4,), ("p",), (AxisType.Auto,))
    grads = jnp.asarray(normal(0, 8, scale=5))

    def moment(grads, axis_name=None):
        optimizer = npujax.optim.bert_adam(0.1, axis_name=axis_name)
        return optimizer.update(grads, optimizer.init(grads), grads)[1].mu

    split = jax.shard_map(lambda g: moment(g, "p"), mesh=mesh, in_specs=P("p"), out_specs=P("p"))
    assert_same(jax.jit(split)(grads), np.asarray(0.1 * grads / np.linalg.norm(grads)))
