"""The Llama example, beside transformers. Nothing is downloaded."""

import http.server
import json
import os
import re
import sys
import threading
from functools import partial
from pydoc_data.topics import topics

import finetune
import jax
import matplotlib.image
import numpy as np
import pytest
import tokenizers
import torch
from llm import llama
from llm.pretrained import Pretrained

from tests.helpers import ROOT, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.usefixtures("standard_promotion"),
]

TEXT = topics["formatstrings"]
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 5, "sliding_window": 7}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 2.0}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 3}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {"head_dim": 12, "rms_norm_eps": 0.01}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe, sparse": ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    "qwen2.5": ("qwen2", QWEN_WINDOW | {"rope_parameters": YARN | {"rope_theta": 50.0}}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 6}),
    "gemma 3": ("gemma3_text", GEMMA | {"attn_logit_softcapping": 0.5}),
}


def save_model(name, folder, **saving):
    import transformers  # Its import is slow, and `make test` collects this file too.

    kind, options = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():  # Biases start at 0 and norms at 1, which would hide them.
        param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder, **saving)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], SIZES["vocab_size"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def load_in_transformers(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def share_of_scale(got, exact):
    return ((got - exact).abs().max() / exact.abs().max()).item()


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


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_transformers(name, tmp_path):
    save_model(name, tmp_path / "model", max_shard_size="20KB" if name == "qwen3" else "1GB")
    windows = np.random.default_rng(0).integers(20, size=(2, 25))
    logits, gradients = beside_transformers(tmp_path / "model", windows, tmp_path / "gradients")
    for what, pair in {"logits": logits, **gradients}.items():
        assert share_of_scale(*pair) < 1e-4, what


@pytest.mark.skipif("NPUJAX_TEST_MODEL" not in os.environ, reason="it downloads")
def test_a_real_model_matches_transformers(tmp_path):
    """The gradient is held to its scale as a whole: docs/examples.md says why."""
    name = os.environ["NPUJAX_TEST_MODEL"]
    windows = np.array([Pretrained(name).tokenizer().encode(TEXT).ids[:129]])
    logits, gradients = beside_transformers(name, windows, tmp_path)
    whole = map(torch.nn.utils.parameters_to_vector, zip(*gradients.values(), strict=True))
    errors = {"logits": share_of_scale(*logits), "gradient": share_of_scale(*whole)}
    each = [share_of_scale(*pair) for pair in gradients.values()]
    print(errors, f"tensor by tensor: median {np.median(each):.1e}, worst {max(each):.1e}")
    assert all(error < 1e-4 for error in errors.values())


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the script on a small model, in this process, and gives what it printed."""
    save_model("qwen3_moe", tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(TEXT)
    monkeypatch.chdir(tmp_path)

    def run(*args):
        options = "--model", "tiny", "--length", "32", "--lr", "0.01"
        monkeypatch.setattr(sys, "argv", ["finetune.py", *options, *map(str, args)])
        finetune.main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_learns_and_transformers_loads_the_result(dtype, run, tmp_path):
    printed = run("text.txt", "--dtype", dtype)
    before, after = map(float, re.findall(r": +([\d.]+) nats", printed.out))
    assert after < before - 0.5 and "40/40" in printed.err
    out = tmp_path / "runs" / "finetune"
    assert matplotlib.image.imread(out / "loss.png").std() > 0
    assert len({path.stat().st_mode for path in (out / "model").iterdir()}) == 1
    assert (out / "sample.txt").read_text().strip() in printed.out
    tokens = np.array(Pretrained(str(out / "model")).tokenizer().encode(TEXT).ids)
    held_out = torch.tensor(finetune.split(tokens, 32, "")[1]).long()
    loss = load_in_transformers(out / "model")(held_out, labels=held_out).loss
    assert loss.item() == pytest.approx(after, abs=1e-3 if dtype == "float32" else 0.02)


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
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(setting, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **setting}))
    with pytest.raises(ValueError, match=next(iter(setting))):
        Pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("text.txt", "Too short.", "text.txt is too short"),
        ("text.txt", TEXT.encode("utf-16"), "text.txt is not UTF-8"),
        ("text.txt", ("字符串" * 99).encode("gbk"), "text.txt is not UTF-8"),
        ("text.txt", None, "No such file.*text.txt"),
        ("tiny/model.safetensors", "Cut", "model.safetensors cannot be read"),
        ("tiny/model.safetensors", None, "model.safetensors"),
        ("tiny/tokenizer.json", "{", "tokenizer.json cannot be read"),
        ("tiny/config.json", "{", "config.json is not JSON"),
        ("tiny/config.json", json.dumps({"model_type": "llama", **SIZES}), "needs a model.layers"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_file_gets_one_line(file, content, message, run, tmp_path):
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run("text.txt")
    assert not (tmp_path / "runs").exists()


class NoModels(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


@pytest.mark.parametrize("is_up", [True, False])
def test_a_hub_that_lacks_the_model_or_is_down_gets_one_line(is_up, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), NoModels) as server:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        if is_up:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.server_close()
        script = "-X", "importtime", ROOT / "examples" / "finetune.py", "--model", "no/such"
        done = run_python(*script, cwd=tmp_path, **hub, no_proxy="*", HF_HUB_DISABLE_TELEMETRY="1")
        if is_up:
            server.shutdown()
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("import time"))
    assert done.returncode == 1 and line.startswith("error: no/such is no folder")
    assert not re.search(r"\| +torch$", done.stderr, re.M)
