"""The model, from checkpoints in each way that people store them, beside transformers."""

import json
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

from llm import llama
from llm.layout import EMBEDDING, HEAD
from llm.pretrained import Pretrained
from tests.examples.models import (
    MODELS,
    SIZES,
    TEXT,
    load_in_transformers,
    save_model,
    share_of_scale,
    update_json,
)
from tests.helpers import f64, normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]

ORIGINAL = "original_max_position_embeddings"


def beside_transformers(source, windows, scratch):
    """Ours and transformers': the logits, and each parameter's gradient."""
    ours, theirs = Pretrained(str(source)), load_in_transformers(source)
    params, tokens = ours.load(np.float32), torch.tensor(windows)
    expected = theirs(tokens[:, :-1]).logits
    # In float32, PyTorch's probabilities of 49152 classes sum to 1 + 9e-6, which gradients magnify.
    scores = expected.flatten(0, 1).double()
    torch.nn.functional.cross_entropy(scores, tokens[:, 1:].flatten()).backward()
    logits = jax.jit(partial(llama.logits, ours.config))(params, windows[:, :-1])
    # Saved as a model, our gradients get transformers' names and layouts from transformers.
    ours.save(jax.jit(jax.grad(partial(llama.loss, ours.config)))(params, windows), scratch)
    grads = load_in_transformers(scratch).state_dict()
    gradients = {name: (grads[name], param.grad) for name, param in theirs.named_parameters()}
    return (torch.from_dlpack(logits), expected), gradients


@pytest.mark.optimized
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_transformers(name, tmp_path):
    save_model(name, tmp_path / "model", max_shard_size="20KB" if name == "qwen3" else "1GB")
    windows = np.random.default_rng(0).integers(20, size=(2, 25))
    logits, gradients = beside_transformers(tmp_path / "model", windows, tmp_path / "gradients")
    for what, pair in {"logits": logits, **gradients}.items():
        assert share_of_scale(*pair) < 1e-4, what


@pytest.mark.skipif("NPUJAX_TEST_MODEL" not in os.environ, reason="it downloads")
def test_a_real_model_matches_transformers(tmp_path):
    """The gradient is held to its scale as a whole: docs/fine-tuning.md says why."""
    name = os.environ["NPUJAX_TEST_MODEL"]
    windows = np.array([Pretrained(name).tokenizer.encode(TEXT)[:129]])
    logits, gradients = beside_transformers(name, windows, tmp_path / "gradients")
    whole = map(torch.nn.utils.parameters_to_vector, zip(*gradients.values(), strict=True))
    errors = {"logits": share_of_scale(*logits), "gradient": share_of_scale(*whole)}
    each = [share_of_scale(*pair) for pair in gradients.values()]
    print(errors, f"tensor by tensor: median {np.median(each):.1e}, worst {max(each):.1e}")
    assert all(error < 1e-4 for error in errors.values())


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "gpt2"},
        {"hidden_act": "gelu"},
        {"use_sliding_window": True},
        {"layer_types": ["sliding_attention"] * 2},
        {"attention_dropout": 0.1},
        {"output_router_logits": True},
        {"rope_scaling": {"type": "dynamic", "factor": 4}},
        {"rope_parameters": {"rope_type": "llama3"}},
        {"use_bidirectional_attention": True, "model_type": "gemma3_text"},
        {"hidden_activation": "relu", "model_type": "gemma3_text"},
        {"per_layer_config": {"0": {"rms_norm_eps": 1}}},
        {"quantization_config": {"bits": 4}},
        {"hidden_size": None},
        {"partial_rotary_factor": 0.5},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(setting, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **setting}))
    with pytest.raises(ValueError, match=next(iter(setting))):
        Pretrained(str(tmp_path))


def assert_as_in_transformers(folder):
    """The gradients go through a saved model, so this checks the round trip too."""
    windows = np.random.default_rng(0).integers(20, size=(2, 25))
    logits, gradients = beside_transformers(folder, windows, folder / "gradients")
    for what, pair in {"logits": logits, **gradients}.items():
        assert share_of_scale(*pair) < 1e-4, what


TENSORS = {
    "another head": lambda t: t | {HEAD: normal(0, t[EMBEDDING].shape)},
    "an equal head": lambda t: t | {HEAD: t[EMBEDDING].copy()},
    "only the head": lambda t: {HEAD if name == EMBEDDING else name: a for name, a in t.items()},
    "no prefix": lambda t: {name.removeprefix("model."): a for name, a in t.items()},
}


@pytest.mark.parametrize("change", TENSORS)
def test_tied_weights(change, tmp_path):
    save_model("llama", tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = TENSORS[change](safetensors.numpy.load_file(file))
    safetensors.numpy.save_file(tensors, file, {"format": "pt"})
    assert_as_in_transformers(tmp_path)


def test_stacked_experts(tmp_path):
    save_model("qwen3_moe", tmp_path, save_original_format=False)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert tensors["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize("is_at_the_top", [True, False], ids=["at the top", "absent"])
def test_llama_3s_original_context(is_at_the_top, tmp_path):
    save_model("llama 3", tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    if is_at_the_top:
        settings[ORIGINAL] = 64
    else:
        settings["max_position_embeddings"] = 64
        del settings["rope_parameters"][ORIGINAL]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_as_in_transformers(tmp_path)


STRETCHED = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 128}
# A model, and the settings that take the place of its `rope_parameters` and `layer_types`.
OLDER_SETTINGS = {
    "Qwen2.5's YaRN": (
        "qwen2.5",
        {"rope_theta": 30.0, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    ),
    "YaRN's bounds": (
        "llama",
        {"rope_scaling": STRETCHED | {"beta_fast": 8, "beta_slow": 2, "truncate": False}},
    ),
    "YaRN's two scales": (
        "qwen3",
        {"rope_scaling": STRETCHED | {"mscale": 2, "mscale_all_dim": 0.5}},
    ),
    "YaRN's own amplitude": ("mistral", {"rope_scaling": STRETCHED | {"attention_factor": 0.7}}),
    "Mistral with no window": ("mistral", {"sliding_window": None}),
    "Mistral with a window in one layer": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "Gemma's two bases": (
        "gemma 3",
        {"sliding_window_pattern": 2, "rope_theta": 90.0, "rope_local_base_freq": 20.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


@pytest.mark.parametrize("case", OLDER_SETTINGS)
def test_settings_as_older_files_spell_them(case, tmp_path):
    name, changes = OLDER_SETTINGS[case]
    save_model(name, tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    kept = {key: settings[key] for key in settings.keys() - {"rope_parameters", "layer_types"}}
    (tmp_path / "config.json").write_text(json.dumps(kept | changes))
    assert_as_in_transformers(tmp_path)


def test_a_saved_model_has_the_tokenizer_and_the_settings_for_generation(tiny, tmp_path):
    import transformers

    templates = [{"name": name, "template": name} for name in ("default", "tool_use")]
    update_json(tiny / "tokenizer_config.json", chat_template=templates, eos_token="<eos>")
    # transformers reads this pair of settings, and would refuse to save it.
    update_json(tiny / "generation_config.json", do_sample=False, temperature=0.5)
    model = Pretrained(str(tiny))
    model.save(model.load(np.float32), tmp_path / "saved")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert tokenizer.chat_template == {"default": "default", "tool_use": "tool_use"}
    assert tokenizer.encode(TEXT + "<eos>") == [*model.tokenizer.encode(TEXT), 300]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "saved").temperature == 0.5
    with pytest.raises(FileExistsError):
        model.save(model.load(np.float32), tmp_path / "saved")


def test_a_frequent_tokens_gradient_in_bfloat16(tmp_path):
    """The loss is a mean, so 2048 copies of a window have the gradient of one."""
    save_model("llama 3", tmp_path)
    model = Pretrained(str(tmp_path))
    gradient = partial(
        jax.jit(jax.grad(partial(llama.loss, model.config))), model.load(jnp.bfloat16)
    )
    got, exact = (f64(gradient(np.full((count, 2), 7)).embedding[7]) for count in (2048, 1))
    assert np.linalg.norm(got - exact) < 0.01 * np.linalg.norm(exact)
