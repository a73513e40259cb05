"""`finetune.py` beside what is already on the disk, and when it is stopped or goes wrong."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import finetune
from common.checkpoints import Checkpoints
from llm.tuning.trainer import Trainer
from tests.examples.models import contents, held_out_losses
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

FIRST, SECOND = Path("runs/finetune"), Path("runs/finetune-2")


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.fixture
def after_call(monkeypatch):
    """Has something happen once, when a function has returned so many times."""

    def arrange(owner, name, count, happen):
        function, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(function(*arguments))
            if len(calls) == count:
                monkeypatch.setattr(owner, name, function)
                happen()

        monkeypatch.setattr(owner, name, counted)

    return arrange


@pytest.fixture
def stop(run_finetune, after_call):
    """Runs the script until a signal comes in a step."""

    def run(*arguments, step=2, kind=signal.SIGINT):
        after_call(Trainer, "step", step, lambda: signal.raise_signal(kind))
        with pytest.raises(SystemExit) as exit:
            run_finetune(*arguments)
        assert exit.value.code == 128 + kind

    return run


@pytest.mark.parametrize(
    "kept",
    ["model/model.safetensors", "model/model_best.safetensors", "model.safetensors", "model"],
)
def test_an_out_that_holds_a_model_is_refused_before_anything_is_loaded(kept, run_script, tmp_path):
    (tmp_path / kept).parent.mkdir(exist_ok=True)
    (tmp_path / kept).write_text("weights")
    with pytest.raises(SystemExit, match=r"^error: .* already holds a model.*--out$"):
        run_script(finetune, "no such text", "--model", tmp_path / "none", "--out", tmp_path)
    assert contents(tmp_path) == {Path(kept): b"weights"}


def test_a_second_run_takes_the_next_folder_and_a_users_files_stay(run_finetune):
    (FIRST / "checkpoints").mkdir(parents=True)
    for name in ("tokenizer_notes.md", "checkpoints/best.txt"):
        (FIRST / name).write_text("mine")
    before = contents(FIRST)
    run_finetune("text.txt", "--out", FIRST)
    first = contents(FIRST)
    assert before.items() <= first.items()
    printed = run_finetune("text.txt", "--lora-rank=2", "--model", FIRST / "model")
    assert contents(FIRST) == first and printed.out.endswith(f"--model {SECOND}/model\n")


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        (["text.txt", "--dtype=bfloat16"], signal.SIGINT),
        (["chats.jsonl", "--lora-rank=2"], signal.SIGTERM),
    ],
    ids=["a text", "adapters"],
)
def test_a_stopped_run_resumes_to_the_same_bits(arguments, kind, run_finetune, stop):
    whole = run_finetune(*arguments, "--out=whole")
    for _ in range(2):  # The second time, the signal comes in the last step.
        stop(*arguments, kind=kind)
    assert names_in(FIRST) == {"checkpoints"} and names_in(FIRST / "checkpoints") == {"2", "4"}
    resumed = run_finetune(*arguments)
    assert "resuming after step 4" in resumed.err
    assert held_out_losses(resumed) == held_out_losses(whole)
    assert contents(FIRST) == contents(Path("whole")) and names_in("runs") == {FIRST.name}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_only_the_same_settings_data_and_model_resume(run_finetune, stop, tiny):
    stop("text.txt")
    unfinished = contents(FIRST)

    def assert_refused(name, *options):
        with pytest.raises(SystemExit, match=f"is of another run: its {name} is"):
            run_finetune("text.txt", "--out", FIRST, *options)

    assert_refused("lr", "--lr=0.02")
    other = shutil.copytree(tiny, "other")
    tensors = safetensors.numpy.load_file(tiny / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1
    safetensors.numpy.save_file(tensors, f"{other}/model.safetensors")
    assert_refused("model", "--model=other")
    with open("text.txt", "a") as text:
        text.write(".")
    assert_refused("text")

    stop("text.txt", step=3)
    assert "resuming after step 3, in runs/finetune-2" in run_finetune("text.txt").err
    assert contents(FIRST) == unfinished and "model" in names_in(SECOND)


def test_a_folder_in_which_a_run_has_only_begun_is_left_to_it(run_finetune):
    with Checkpoints(FIRST / "checkpoints", {}):
        with pytest.raises(SystemExit, match="another run is using"):
            run_finetune("text.txt", "--out", FIRST)
        assert f"in {SECOND}\n" in run_finetune("text.txt").out


@pytest.mark.parametrize("message", ["held-out loss rose", "loss became nan"])
def test_a_run_that_diverges_is_an_error_and_leaves_nothing(message, run_finetune, monkeypatch):
    def spoiled(trainer, batch, step=Trainer.step):
        step(trainer, batch)
        trainer.trained = trainer.trained._replace(norm=trainer.trained.norm * np.nan)

    if "nan" in message:
        monkeypatch.setattr(Trainer, "step", spoiled)
    with pytest.raises(SystemExit, match=f"^error: the {message}.*no model was saved; lower --lr$"):
        run_finetune("text.txt", "--save-minutes=1e-9", "--lr=1")
    assert names_in("runs") == set()


def test_a_model_that_has_learned_its_data_by_heart_is_an_error_but_is_saved(run_finetune):
    Path("text.txt").write_text("ab" * 40 + "XY" * 20)
    with pytest.raises(SystemExit, match=r"rose.*by heart; lower --lr or --steps$"):
        run_finetune("text.txt", "--steps=30", "--lr=0.1")
    assert "model.safetensors" in names_in(FIRST / "model")


def test_a_signal_while_the_model_is_saved_lets_that_finish(run_finetune, after_call):
    after_call(safetensors.numpy, "save_file", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        run_finetune("text.txt")
    assert names_in(FIRST) == {"model"} and "tokenizer.json" in names_in(FIRST / "model")


def test_a_model_that_cannot_be_saved_leaves_a_checkpoint(run_finetune, after_call):
    after_call(safetensors.numpy, "save_file", 1, lambda: (FIRST / "model").write_text("mine"))
    with pytest.raises(SystemExit, match=r"^error: "):
        run_finetune("text.txt")
    assert (FIRST / "model").read_text() == "mine" and names_in(FIRST / "checkpoints") == {"4"}


def test_a_killed_run_resumes_from_its_timed_checkpoint_and_clears_its_scraps(run_finetune):
    options = "text.txt", "--model=tiny", "--length=32", "--lr=0.01", "--steps=60"
    command = [sys.executable, ROOT / "examples/finetune.py", *options, "--save-minutes=1e-9"]
    # A killed run may leave half an entry in its cache.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_COMPILATION_CACHE_DIR": "cache"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (FIRST / "checkpoints/2").exists():
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    shutil.copytree("tiny", FIRST / "checkpoints/partial-model")
    assert "resuming after step" in run_finetune(*options).err
    run_finetune(*options, "--out=whole")
    assert contents(FIRST) == contents(Path("whole"))


# What format 1 stored, with the model and the text. Never write it again.
STORED = ROOT / "tests/data/finetune-format-1"


@pytest.mark.parametrize("name", ["whole", "adapters"])
def test_the_first_format_resumes(name, run_script, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    run = json.loads(Path("runs.json").read_text())[name]
    printed = run_script(finetune, *run["arguments"])
    assert "resuming after step 2" in printed.err
    # As the run that wrote it went on.
    np.testing.assert_allclose(held_out_losses(printed), run["held_out_losses"], atol=0.01)
