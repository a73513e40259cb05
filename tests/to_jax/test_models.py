"""Models of transformers, unedited."""

from unittest import mock

import jax
import pytest
import torch

import npujax
from npujax.torch import to_jax
from tests.to_jax.helpers import array, arrays, assert_close, assert_trains_alike
from tests.to_jax.models import CONFIGS, inputs_for, model_of

pytestmark = pytest.mark.slow


def loss(output):
    return output.loss


def operators_of(model, inputs):
    apply, params, buffers = to_jax(model)
    gradient = jax.grad(lambda params, inputs: apply(params, buffers, **inputs)[0].loss)
    return {decision.operator for decision in npujax.explain(gradient, params, arrays(inputs))}


@pytest.mark.parametrize("family", CONFIGS)
def test_the_loss_and_the_gradients_are_the_cpus(family):
    assert_trains_alike(model_of(family), loss=loss, tolerance=1e-4, **inputs_for(family))


@pytest.mark.parametrize("has_grouped_mm", [True, False])
def test_experts_reach_grouped_matmul(has_grouped_mm):
    model, inputs = (
        model_of("qwen3_moe", experts_implementation="grouped_mm"),
        inputs_for("qwen3_moe"),
    )
    choice = "transformers.integrations.moe._can_use_grouped_mm"
    with mock.patch(choice, return_value=has_grouped_mm):
        assert {"grouped_matmul", "grouped_matmul, gradient of rhs"} <= operators_of(model, inputs)
        assert_trains_alike(model, loss=loss, tolerance=1e-4, **inputs)


def test_a_llama_reaches_the_operators_of_the_examples_own():
    reached = {
        name.partition(",")[0] for name in operators_of(model_of("llama"), inputs_for("llama"))
    }
    assert reached == {
        "linear",
        "attention",
        "cross_entropy",
        "rms_norm",
        "rotary_mul",
        "activation",
    }


def test_with_transformers_checkpoints_and_no_mask():
    model, ids = model_of("llama"), inputs_for("llama")["input_ids"]
    model.gradient_checkpointing_enable()
    assert_trains_alike(model, loss=loss, tolerance=1e-4, input_ids=ids, labels=ids)


def test_a_cache_comes_out_of_jit_and_goes_back_in():
    model, ids = model_of("llama").eval(), inputs_for("llama")["input_ids"]
    apply, params, buffers = to_jax(model)
    prompt, _ = jax.jit(apply)(params, buffers, array(ids[:, :-1]))
    cache = prompt.past_key_values
    last, _ = jax.jit(apply)(params, buffers, array(ids[:, -1:]), past_key_values=cache)
    with torch.no_grad():
        expected = model(ids)
    assert type(last) is type(expected) and last.loss is None and last[0] is last.logits
    assert_close(last.logits, expected.logits[:, -1:])
