"""`npujax.explain` and `python -m npujax --check`, on a CPU."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import _check
from npujax._core.calls import TINY, Call
from npujax._ops import example_calls
from npujax._ops.norm import passes as norm_passes
from tests.helpers import kernels_in, quick_and_slow, run_python
from tests.ops.table import OPERATORS

TOO_SMALL = "is slower than the formula at this size"
TOO_NARROW = "is slower than XLA with so few rows or columns"
X, GAMMA = jnp.ones((2, 4)), jnp.ones(4)


@pytest.mark.usefixtures("default_choice")
def test_each_pass_gets_one_line_and_a_second_call_gets_them_again(capsys):
    def loss(x):
        x = npujax.rms_norm(npujax.rms_norm(x, GAMMA), GAMMA)
        return npujax.linear(npujax.geglu(x, approximate=False), jnp.ones((3, 2))).sum()

    gradient = jax.jit(jax.value_and_grad(loss))
    gradient(X)
    for _ in range(2):
        decisions = npujax.explain(gradient, X)
        assert (
            capsys.readouterr().out.splitlines()
            == [str(decision) for decision in decisions]
            == [
                "rms_norm: the CPU's kernel",
                "activation: formula, because the CPU's kernel has no exact GELU",
                f"linear: formula, because the CPU's kernel {TOO_SMALL}",
                f"linear: formula, because the CPU's kernel {TOO_NARROW}",  # The backward product.
                "activation, backward: formula, because the CPU's kernel has no exact GELU",
                "rms_norm, backward: the CPU's kernel",
            ]
        )


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.usefixtures("widest_kernel")
def test_every_operator_is_explained(name):
    op = OPERATORS[name]
    forms = {decision.form for decision in npujax.explain(op.__call__, *op.arrays())}
    assert forms == {"the CPU's kernel" if op.forward_kernels else "formula"}


@pytest.mark.usefixtures("widest_kernel")
def test_static_arguments_shapes_keywords_and_a_switch_inside():
    @partial(jax.jit, static_argnames="is_on")
    def f(x, is_on):
        with npujax.kernels(is_on):
            return jax.vmap(npujax.swiglu)(x)

    (decision,) = npujax.explain(f, jax.ShapeDtypeStruct((2, 4), jnp.bfloat16), is_on=False)
    assert decision == ("activation", "formula", ("the CPU's kernel is switched off",))
    assert npujax.explain(jnp.sin, X) == []


@pytest.mark.parametrize("name", quick_and_slow(OPERATORS, "attention", "embedding_renorm"))
def test_an_operator_is_explained_with_its_options(name):
    op = OPERATORS[name]
    arrays = op.arrays()
    assert npujax.explain(op.f, **op.defaults() | op.arguments(arrays)) == npujax.explain(
        op, *arrays
    )


@pytest.mark.usefixtures("widest_kernel")
def test_options_may_come_by_position_and_inside_trees():
    heads = jax.ShapeDtypeStruct((4, 2, 8), jnp.float32)
    expected = [("attention", "the CPU's kernel", ())]
    options = {"is_causal": True, "local_window_size": (1, 0), "align": "bottom_right"}
    assert npujax.explain(npujax.attention, heads, heads, heads, **options) == expected
    assert (
        npujax.explain(
            lambda given: npujax.attention(**given),
            options | dict.fromkeys(["query", "key", "value"], heads),
        )
        == expected
    )
    assert (
        npujax.explain(npujax.compat.npu_fusion_attention, heads, heads, heads, 2, "SBH")[0]
        == expected[0]
    )


@pytest.mark.slow
@pytest.mark.usefixtures("widest_kernel")
def test_the_checks_calls_reach_every_kernel():
    size, reached = TINY._replace(tokens=16, width=16), set()
    for call in example_calls(size).values():
        reached |= kernels_in(_check.with_gradients(call), *call.arrays(size))
    kernels = [[*op.forward_kernels, *op.backward_kernels] for op in OPERATORS.values()]
    assert reached == set().union(*kernels)


@pytest.mark.parametrize("fault", ["none", "wrong", "nan", "raises"])
@pytest.mark.usefixtures("default_choice")
def test_the_check_notices_a_bad_kernel(fault, monkeypatch, capsys):
    kernel = norm_passes.forward.forms[0].function

    def spoiled(*arguments):
        if fault == "raises":
            raise RuntimeError("it broke")
        results = kernel(*arguments)
        return results._replace(y=results.y * {"none": 1, "wrong": 1.001, "nan": np.nan}[fault])

    forms = [replace(norm_passes.forward.forms[0], function=spoiled)]
    spoiled_pass = replace(norm_passes.forward, forms=forms)

    def norm(x):
        return spoiled_pass(x, None, GAMMA, np.float32(0)).y

    monkeypatch.setattr(_check, "example_calls", lambda _: {"norm": Call(norm, {"x": (3, 4)})})
    monkeypatch.setattr(_check, "_ON_A_CPU", [TINY])
    assert _check.check() == (fault == "none")
    table = capsys.readouterr().out
    assert ("MISMATCH" in table) == (fault != "none") and ("it broke" in table) == (
        fault == "raises"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("default_choice")
def test_the_check_from_the_command_line():
    done = run_python("-m", "npujax", "--check")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(
        r"packed_attention +awkward +float32 .* ok +the CPU's kernel, baseline", done.stdout
    )
