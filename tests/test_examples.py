import re
from pydoc_data.topics import topics

import matplotlib.image
import numpy as np
import pytest

from tests.helpers import ROOT, run_python

TEXT = topics["formatstrings"]


def train(folder, *args):
    return run_python(ROOT / "examples" / "train.py", *args, cwd=folder)


def reported(done):
    assert done.returncode == 0, done.stderr
    return [float(x) for x in re.findall(r": +([\d.]+) bits per byte", done.stdout)]


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "bert_adam"])
def test_training_beats_the_unigram_baseline(optimizer, tmp_path):
    done = train(tmp_path, "--optimizer", optimizer, "--steps", 60)
    loss, unigram = reported(done)
    assert loss < unigram - 0.5
    assert "60/60" in done.stderr
    assert matplotlib.image.imread(tmp_path / "runs/train/loss.png").std() > 0
    assert len((tmp_path / "runs/train/sample.txt").read_text()) > 200


def test_a_file_as_windows_saves_it_gives_the_same_result(tmp_path):
    # The second name would be a broken formula in a plot's title, if it were not kept as text.
    (tmp_path / "plain.txt").write_text(TEXT, "utf-8")
    (tmp_path / r"$\oops{$.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    plain, windows = (train(tmp_path, n, "--steps", 2) for n in ("plain.txt", r"$\oops{$.txt"))
    assert reported(plain) and windows.stdout == plain.stdout


def test_the_baseline_of_equally_common_bytes(tmp_path):
    (tmp_path / "four.txt").write_text("abcd" * 1000)
    _, unigram = reported(train(tmp_path, "four.txt", "--steps", 1))
    assert unigram == pytest.approx(-np.log2(901 / (3600 + 256)), abs=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("", "is empty"), ("x" * 1289, "is too short: 1289 bytes")],
    ids=["missing", "empty", "short"],
)
def test_a_bad_file_gets_one_line(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_text(content)
    done = train(tmp_path, "text.txt")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: text.txt") and message in line
    assert not (tmp_path / "runs").exists()


def test_the_ported_optimizer_learns():
    done = run_python("examples/port_optimizer.py")
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first / 1000
