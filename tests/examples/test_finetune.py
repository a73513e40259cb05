"""`finetune.py` on a text, beside transformers. Nothing is downloaded."""

import http.server
import json
import re
import shlex
import subprocess
import threading
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import finetune
from llm.pretrained import Pretrained
from llm.tuning import texts
from llm.tuning.records import File
from tests.examples.models import (
    CHAT_LINES,
    SIZES,
    TEXT,
    as_lines,
    held_out_losses,
    llama_2_tokenizer,
    load_in_transformers,
    save_model,
    save_tokenizer,
)
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow


def loss_on_what_is_held_out(folder, text=TEXT):
    """transformers', with its own tokens, on 16 windows from the last tenth of the text."""
    import transformers

    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(folder).encode(text))
    windows = tokens[-(len(tokens) // 10) :].unfold(0, 33, 1)
    windows = windows[np.linspace(0, len(windows) - 1, 16, dtype=int)]
    return load_in_transformers(folder)(windows, labels=windows).loss.item()


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_learns_and_transformers_loads_the_result(dtype, run_script, tiny):
    save_model("qwen3_moe", tiny)
    printed = run_script(
        finetune, "text.txt", "--model=tiny", "--length=32", "--lr=0.01", "--dtype", dtype
    )
    before, after = held_out_losses(printed)
    assert after < before - 0.5 and "40/40" in printed.err
    out = Path("runs/finetune")
    assert {path.name for path in out.iterdir()} == {"model", "loss.png", "sample.txt"}
    assert matplotlib.image.imread(out / "loss.png").std() > 0
    assert len({path.stat().st_mode for path in (out / "model").iterdir()}) == 1
    assert (out / "sample.txt").read_text().strip() in printed.out
    expected = loss_on_what_is_held_out(out / "model")
    assert after == pytest.approx(expected, abs=1e-3 if dtype == "float32" else 0.02)


def test_both_scripts_run_without_pytorch_and_the_first_says_how_to_run_the_second(
    tiny, monkeypatch
):
    """The second gets its prompt from a pipe, and leaves its programs in the user's cache."""
    (tiny.parent / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    paths = {"PYTHONPATH": f"{tiny.parent}:{ROOT}"}
    options = "--model=tiny", "--length=160", "--steps=1", "--out", "it's $HOME"
    done = run_python(ROOT / "examples/finetune.py", "chats.jsonl", *options, cwd=".", **paths)
    assert done.returncode == 0 and "PyTorch" not in done.stderr, done.stderr

    command = done.stdout.splitlines()[-1].removeprefix("chat with it: ")
    assert shlex.split(command)[-1] == "it's $HOME/model"
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny.parent / "cache"))
    monkeypatch.setenv("PYTHONPATH", paths["PYTHONPATH"])
    done = subprocess.run(f"echo Hello | {command} --tokens 5", shell=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and done.stdout.strip()
    assert len(list(Path("cache/npujax").glob("jit_step*"))) == 2


def test_a_tokenizer_with_legacy_off_gives_transformers_tokens(run_finetune, tiny):
    """Its tokenizer.json alone would put a space after each special token."""
    save_tokenizer(llama_2_tokenizer(), tiny, tokenizer_class="LlamaTokenizer", legacy=False)
    text = "ab</s>ab b" * 1400
    Path("text.txt").write_text(text)
    before, _ = held_out_losses(run_finetune("text.txt"))
    assert Pretrained("tiny").tokenizer.encode(text) != llama_2_tokenizer().encode(text).ids
    assert before == pytest.approx(loss_on_what_is_held_out(tiny, text), abs=1e-3)


@given(st.lists(st.sampled_from(["a", "b", " ", "  ", "\n", "</s>", "é", "字", " the", "format"])))
def test_any_text_has_the_same_tokens_in_pieces(any_tokenizer, monkeypatch, parts):
    monkeypatch.setattr(texts, "PIECE", 43)
    monkeypatch.setattr(texts, "REACH", 40)
    text = "".join(part + TEXT[len(part) :][:3] * (i % 4 == 3) for i, part in enumerate(parts * 9))
    assert texts.tokenized(any_tokenizer, text).tolist() == any_tokenizer.encode(text)


MEMORY_TO_READ = """
import resource, sys
sys.modules["torch"] = None
from pathlib import Path
from llm.pretrained import Pretrained
from llm.tuning import data, records

model = Pretrained("tiny")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
data.of_text(records.File(Path("text.txt")), model, 1, 32, 0)
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


def test_a_text_takes_under_30_bytes_for_each_byte(tiny):
    size = Path("text.txt").write_text(TEXT * 150)
    done = run_python("-c", MEMORY_TO_READ, cwd=".", PYTHONPATH=f"{ROOT}:{ROOT / 'examples'}")
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 30 * size


PARAGRAPHS = [{"id": 1, "text": paragraph} for paragraph in TEXT.split("\n\n")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("a.jsonl", as_lines(PARAGRAPHS)),
        ("a.json", json.dumps(PARAGRAPHS, indent=2)),
        ("a.jsonl.txt", as_lines([{"text": TEXT, "messages": None}])),
    ],
    ids=lambda value: value[:11],
)
def test_a_text_as_people_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    file = File(tmp_path / name)
    assert not file.has_conversations and file.text() == TEXT


@pytest.mark.parametrize(
    ("name", "content", "suffix"),
    [
        ("a.txt", '{"a": 1} is JSON.', "135M"),
        ("a.jsonl", '{"text": "a"}', "135M"),
        ("a.JSONL", CHAT_LINES, "135M-Instruct"),
        ("chats.jsonl.txt", CHAT_LINES, "135M-Instruct"),
    ],
    ids=lambda value: value[:15],
)
def test_the_default_model_follows_what_the_file_holds(
    name, content, suffix, tmp_path, monkeypatch
):
    (tmp_path / name).write_text(content)
    monkeypatch.setattr("sys.argv", ["finetune.py", str(tmp_path / name)])
    settings, _ = finetune.parse()
    assert settings.model.endswith(suffix)


@pytest.mark.parametrize("option", ["--steps=0", "--lr=nan", "--lr=2e4", "--seed=-1", "--batch=x"])
def test_a_bad_number_is_refused_by_name(option, run_finetune, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_finetune("text.txt", option)
    assert f"argument {option.partition('=')[0]}: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("text.txt", "Too short.", "text.txt is too short"),
        ("text.txt", TEXT.encode("utf-16"), "text.txt is not UTF-8"),
        ("text.txt", ("字符串" * 99).encode("gbk"), "text.txt is not UTF-8"),
        ("text.txt", None, "text.txt: No such file"),
        ("tiny/model.safetensors", "Cut", "model.safetensors cannot be read"),
        ("tiny/model.safetensors", None, "model.safetensors"),
        ("tiny/tokenizer.json", "{", "the tokenizer in tiny cannot be read"),
        ("tiny/tokenizer.json", None, "tokenizer.json: No such file"),
        ("tiny/config.json", "{", "config.json is not a JSON object"),
        ("tiny/config.json", json.dumps({"model_type": "llama", **SIZES}), "needs a lm_head"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_file_gets_one_line(file, content, message, run_finetune, tmp_path):
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        run_finetune("text.txt")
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
