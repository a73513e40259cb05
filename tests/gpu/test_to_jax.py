"""A converted model's step on an H100's route. It needs PyTorch, and not the GPU's compiler."""

import jax
import pytest

import npujax
from npujax._dispatch.decisions import lower_and_record
from npujax.torch import to_jax

torch = pytest.importorskip("torch", reason="`make test-slow` has PyTorch")


@pytest.mark.slow
def test_a_llamas_step_lowers_with_cudnns_attention_and_no_loop(by_cudnn):
    from tests.to_jax.helpers import array, assert_trains_alike
    from tests.to_jax.models import inputs_for, model_of

    model, ids = model_of("llama"), inputs_for("llama")["input_ids"]
    apply, params, buffers = to_jax(model)
    optimizer = npujax.optim.adamw(1e-4)

    def step(params, state, ids):
        grads = jax.grad(lambda p: apply(p, buffers, ids, labels=ids, use_cache=False)[0].loss)(
            params
        )
        return optimizer.step(grads, state, params)

    lowered, decisions = lower_and_record(step, params, optimizer.init(params), array(ids))
    forms = {d.operator: d.form for d in decisions if d.operator.startswith("attention")}
    assert forms == {"attention": "cuDNN", "attention, backward": "cuDNN"}
    assert "while" not in lowered.as_text() and "callback" not in lowered.as_text()
    inputs = {"input_ids": ids, "labels": ids}
    assert_trains_alike(model, loss=lambda output: output.loss, tolerance=1e-4, **inputs)
