"""Checkpoints in the other ways that people store them, beside transformers."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from llm import llama
from llm.pretrained import EMBEDDING, HEAD, Pretrained

from tests.examples.test_finetune import beside_transformers, save_model, share_of_scale
from tests.helpers import f64, normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]

ORIGINAL = "original_max_position_embeddings"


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


def test_saving_keeps_a_models_folders_and_replaces_another_models_files(tmp_path):
    first, second, out = (tmp_path / name for name in ("first", "second", "out"))
    extras = ["chat_template.jinja", "tokenizer/spm.txt", "additional_chat_templates/tools.jinja"]
    for folder in (first, second):
        save_model("llama", folder)
    for path in [out / "notes.txt", *(first / name for name in extras)]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("text")

    def files_in(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*")}

    for folder in (first, first, second):
        model = Pretrained(str(folder))
        model.save(model.load(np.float32), out)
        assert files_in(out) == files_in(folder) | {"notes.txt"}


def test_tokens_that_only_the_tokenizers_settings_add(tmp_path):
    import transformers

    save_model("llama", tmp_path)
    added = {"300": {"content": "<think>", "special": False}, "301": {"content": "<end>"}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    settings |= {"eos_token": "<eos>", "additional_special_tokens": ["<tool>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "a<tool> the <think>b<eos><end>"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert sum(token >= 300 for token in expected) == 4
    assert Pretrained(str(tmp_path)).tokenizer().encode(text).ids == expected


def test_a_frequent_tokens_gradient_in_bfloat16(tmp_path):
    """The loss is a mean, so 2048 copies of a window have the gradient of one."""
    save_model("llama 3", tmp_path)
    model = Pretrained(str(tmp_path))
    gradient = partial(
        jax.jit(jax.grad(partial(llama.loss, model.config))), model.load(jnp.bfloat16)
    )
    got, exact = (f64(gradient(np.full((count, 2), 7))["embedding"][7]) for count in (2048, 1))
    assert np.linalg.norm(got - exact) < 0.01 * np.linalg.norm(exact)
