"""Starts the `torch_npu` stand-in, which changes PyTorch for good, in other processes."""

import re

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, sys
import torch, torch_npu, sibling

def report():
    print(__name__, sys.argv[1:], torch.ones(1).npu().device, flush=True)

if __name__ == "__main__":
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(3)
"""


@pytest.mark.parametrize(
    "file", sorted((ROOT / "tests" / "stand_in").glob("test_*.py")), ids=lambda file: file.stem
)
def test_under_pytest(file):
    done = run_python("-m", "pytest", "-q", "-p", "npujax.torch", file, JAX_PLATFORMS="cpu")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("target", [["folder/script.py"], ["-m", "script"]])
def test_it_runs_a_program_as_python_would(target, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    (folder / "script.py").write_text(SCRIPT)
    (folder / "sibling.py").touch()
    cwd = folder if "-m" in target else tmp_path
    done = run_python("-m", "npujax.torch", *target, "-m", "--", "--help", cwd=cwd)
    lines = [f"{name} ['-m', '--', '--help'] npu:0" for name in ("__main__", "__mp_main__")]
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (3, lines, "")


def test_it_is_opt_in():
    program = """
import importlib.util, sys, npujax.torch
print("torch" in sys.modules, importlib.util.find_spec("torch_npu"))
npujax.torch.install()
npujax.torch.install()
from torch_npu.npu.amp import autocast
from torch.npu.amp import autocast as same
print(autocast is same, importlib.util.find_spec("torch_npu").name)
"""
    done = run_python("-c", program)
    assert done.stdout == "False None\nTrue torch_npu\n", done.stderr


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("torch_npu.py", "1 / 0", "the real torch_npu is installed"),
        ("torch.py", "__version__ = '2.9.1'", "needs PyTorch 2.13, got 2.9.1"),
    ],
)
def test_it_refuses_to_start(file, code, message, tmp_path):
    (tmp_path / file).write_text(code)
    done = run_python("-m", "npujax.torch", "-m", "this", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line


@pytest.mark.parametrize(
    ("args", "message"), [([], "name a script"), (["nowhere.py"], "no such file: nowhere.py")]
)
def test_a_bad_command_line(args, message):
    done = run_python("-m", "npujax.torch", *args)
    assert done.returncode == 2 and message in done.stderr


def test_bert_follows_plain_pytorch():
    options = "--config", "tiny", "--steps", 15, "--lr", 1e-3, "--compare"
    done = run_python(
        "-m", "npujax.torch", "examples/finetune_bert.py", *options, HF_HUB_OFFLINE="1"
    )
    assert done.returncode == 0, done.stderr
    losses = re.findall(r"npu loss ([\d.]+) +cpu loss ([\d.]+)", done.stdout)
    npu, cpu = ([float(x) for x in column] for column in zip(*losses, strict=True))
    assert len(npu) == 15 and npu == pytest.approx(cpu, abs=1e-4)
    assert sum(npu[-5:]) < sum(npu[:5])
