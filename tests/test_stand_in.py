"""Starts the `torch_npu` stand-in, which changes PyTorch for good, in other processes."""

import ast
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


AT_EXIT = """
import atexit, io, torch
class Own: pass
atexit.register(lambda: print(torch.save(Own(), io.BytesIO()), __file__.endswith(".py")))
"""


@pytest.mark.parametrize("target", [["folder/__main__.py"], ["folder"], ["-m", "folder"]])
def test_the_program_is_still_main_at_exit(target, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "__main__.py").write_text(AT_EXIT)
    done = run_python("-m", "npujax.torch", *target, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("None True\n", "")


CHILD = """
import importlib.metadata, os, warnings
print(importlib.metadata.version("torch_npu")[:2], os.path.isdir(os.environ["ASCEND_HOME_PATH"]))
import torch
warnings.simplefilter("ignore")
print(torch.npu.get_device_name(), torch.npu.mem_get_info()[1], torch.version.cann)
x = torch.ones(1, 2, 2, 2).npu().double()
print("a difference does not stop it")
x.to(memory_format=torch.channels_last)
"""


@pytest.mark.parametrize(
    ("options", "card", "status"),
    [
        (["--memory=2G"], "Ascend910B3 2147483648", 0),
        (["--strict", "--chip", "910_93", "--memory", "1k"], "Ascend910_9382 1024", 1),
    ],
)
def test_a_subprocess_keeps_the_stand_in_and_its_options(options, card, status, tmp_path):
    program = (
        f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {CHILD!r}]))"
    )
    (tmp_path / "parent.py").write_text(program)
    done = run_python("-m", "npujax.torch", *options, tmp_path / "parent.py")
    lines = ["2. True", f"{card} 9.0.0", "a difference does not stop it"]
    assert (done.returncode, done.stdout.splitlines()) == (status, lines), done.stderr
    assert ("npujax.torch.CardWarning: a card has no channels_last" in done.stderr) == bool(status)


@pytest.mark.parametrize(
    ("visible", "output"),
    [
        ("3", "1 npu:0"),
        ("0,1,2,3,4,5,6,7", "8 npu:7"),
        ("", "invalid device npu:0: the stand-in has 0"),
        ("0;1", "must list up to 16 different numbers, such as 0,1, got '0;1'"),
    ],
)
def test_the_visible_devices_may_be_set_until_one_is_used(visible, output):
    program = f"""
import os, npujax.torch
npujax.torch.install()
import torch
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = {visible!r}
torch.npu.set_device(torch.npu.device_count() - 1)
x = torch.rand(1, device="npu", requires_grad=True)
x.backward()
os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0,1"
print(torch.npu.device_count(), x.grad.device)
"""
    done = run_python("-c", program)
    assert output in done.stdout + done.stderr


AS_UPSTREAM_WRITES_THEM = """
import torch
from torch_npu.testing.testcase import TestCase, run_tests

class Sums(TestCase):
    def test_right(self):
        self.assertRtolEqual(torch.ones(2).npu().sum().cpu(), torch.tensor(2.0))

    def test_wrong(self):
        self.assertRtolEqual(torch.ones(2).npu().sum().cpu(), torch.tensor(3.0))

if __name__ == "__main__":
    run_tests()
"""


def test_a_file_of_tests_runs_as_a_script(tmp_path):
    (tmp_path / "test_sums.py").write_text(AS_UPSTREAM_WRITES_THEM)
    done = run_python("-m", "npujax.torch", tmp_path / "test_sums.py")
    assert done.returncode == 1 and "Ran 2 tests" in done.stderr
    assert re.findall(r"^(?:FAIL|ERROR): (\w+)", done.stderr, re.M) == ["test_wrong"]


def test_a_child_that_imports_another_copy_of_npujax_uses_that_copys_stand_in(tmp_path):
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / "npujax").symlink_to(ROOT / "npujax")
    # An editable install would find its own folder first, so the child is told of the other.
    child = (
        "import importlib.machinery, sys;"
        "sys.meta_path.sort(key=lambda finder: finder is not importlib.machinery.PathFinder);"
        "import torch, torch_npu; print(torch.ones(1).npu().device, torch_npu.__file__)"
    )
    parent = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], cwd='copy')"
    )
    (tmp_path / "parent.py").write_text(parent)
    done = run_python("-m", "npujax.torch", "parent.py", cwd=tmp_path)
    assert done.stdout.startswith(f"npu:0 {tmp_path / 'copy'}"), done.stderr


# As vLLM does: it forks its engine from a process that has used only the CPU, and then renames.
LIKE_A_SERVER = """
import multiprocessing, signal, sys, torch

def engine():
    signal.alarm(120)
    torch.cuda.current_stream = torch.npu.current_stream
    torch.cuda.synchronize = torch.npu.synchronize

    @torch.compile
    def f(x):
        torch.accelerator.synchronize()
        return x.exp() + torch.accelerator.current_stream().device_index

    print(f(torch.zeros(2**20, device="npu")).sum().item(), "npujax.torch._vllm" in sys.modules)

torch.set_num_threads(2)
torch.ones(2**20).exp()
multiprocessing.get_context("fork").Process(target=engine).start()
"""


def test_a_forked_engine_computes_and_compiles_with_cudas_names_taken(tmp_path):
    (tmp_path / "script.py").write_text(LIKE_A_SERVER)
    done = run_python("-m", "npujax.torch", "script.py", cwd=tmp_path)
    assert done.stdout == f"{2.0**20} False\n", done.stderr


def test_pytorchs_private_api_is_used_in_one_package():
    def private_names(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute | ast.ImportFrom | ast.Import):
                text = ast.unparse(node)
                if re.match(
                    r"(from |import )?(torch|dist|nn|Tensor|op|tensor)\b.*[. ]_[a-zA-Z]", text
                ):
                    yield file.parent.name

    files = (ROOT / "npujax" / "torch").rglob("*.py")
    assert {name for file in files for name in private_names(file)} == {"_private"}


def test_it_is_opt_in():
    program = """
import importlib.metadata, importlib.util, os, sys, npujax.torch
print("torch" in sys.modules, *map(importlib.util.find_spec, ["torch_npu", "torchair"]))
import torch
print(list(importlib.metadata.distributions(name="torch_npu")), hasattr(torch.version, "cann"))
print("ASCEND_HOME_PATH" in os.environ)
npujax.torch.install()
npujax.torch.install()
from torch_npu.npu.amp import autocast
from torch.npu.amp import autocast as same
print(autocast is same, importlib.util.find_spec("torch_npu").name)
"""
    done = run_python("-c", program)
    assert done.stdout == "False None None\n[] False\nFalse\nTrue torch_npu\n", done.stderr


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        ("torch_npu.py", "1 / 0", "the real torch_npu is installed"),
        ("torch.py", "__version__ = '2.9.1'", "needs PyTorch 2.10 to 2.14, got 2.9.1"),
    ],
)
def test_it_refuses_to_start(file, code, message, tmp_path):
    (tmp_path / file).write_text(code)
    done = run_python("-m", "npujax.torch", "-m", "this", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and message in line


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name a script"),
        (["nowhere.py"], "no such file: nowhere.py"),
        (["--chip", "310P", "-m", "this"], "chip must be one of"),
    ],
)
def test_a_bad_command_line(args, message):
    done = run_python("-m", "npujax.torch", *args)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.optimized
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
