"""`--report` and `--report-json`."""

import json
import signal

import pytest

from tests.helpers import ROOT
from tests.launching import STAND_IN, free_port, launch, torchrun

pytestmark = pytest.mark.slow

EVERYTHING = """\
import contextlib, os, warnings, torch, torch_npu
warnings.simplefilter("ignore")
os.chdir("/")
x = torch.ones(2, 4, device="npu:1", requires_grad=True)
for _ in range(3):
    torch_npu.npu_rms_norm(x.half(), x[0])[0].sum().backward()
    x.double()
torch_npu.npu_silu(x).sum().backward()
torch_npu.optim.NpuFusedSGD([x]).step()
x.view(1, 2, 2, 2).to(memory_format=torch.channels_last)
hasattr(torch.npu, "MemPool")
with contextlib.suppress(NotImplementedError):
    torch_npu.npu_nms_v4(x)
with contextlib.suppress(RuntimeError):
    torch_npu.npu_swiglu(x[:0])
with contextlib.suppress(torch.OutOfMemoryError):
    torch.empty(2**20, device="npu:0")
torch.empty(2**16, device="npu:1"), torch.npu.reset_peak_memory_stats(1)
print("the end")
"""


def without_files(report):
    for row in report["warnings"] + report["missing"]:
        assert row.pop("file").endswith("script.py")
    return report


@pytest.mark.parametrize("text", ["print('training')", '{"format": 1, "rows": []}'])
def test_a_file_that_is_no_report_is_not_replaced(text, tmp_path):
    (tmp_path / "train.py").write_text(text)
    (tmp_path / "config.json").write_text("{}")
    done = launch(*STAND_IN, "--report-json", "train.py", "config.json", cwd=tmp_path)
    assert done.returncode == 2 and "'train.py' holds something else" in done.stderr
    assert (tmp_path / "train.py").read_text() == text


def test_an_empty_file_and_then_an_earlier_report_are_replaced(tmp_path):
    (tmp_path / "script.py").touch()
    (tmp_path / "report.json").touch()
    for chip in ("950", "910B3"):
        launch(*STAND_IN, "--chip", chip, "--report-json", "report.json", "script.py", cwd=tmp_path)
        assert json.loads((tmp_path / "report.json").read_text())["chip"] == chip


def test_what_it_holds(tmp_path):
    (tmp_path / "script.py").write_text(EVERYTHING)
    options = "--report", "--report-json", "report.json", "--chip", "950", "--memory", "1M"
    done = launch(*STAND_IN, *options, "script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "the end\n"), done.stderr

    # Users' tools read this format. A later release may add keys, and must keep these.
    pinned = (ROOT / "tests" / "data" / "report-format-1.json").read_text()
    stored = json.loads(pinned.replace("NPUGraph", "MemPool"))  # The first is no longer missing.
    report = json.loads((tmp_path / "report.json").read_text())
    assert without_files(report) == without_files(stored)

    sections = dict(part.split(":\n", 1) for part in done.stderr.split("\n\n")[1:])
    operators = sections["Ascend operators called"]
    assert "npu_rms_norm (float16, float32): 3 calls, 3 backward\n" in operators
    assert "script.py:10, 1 time\n" in sections["Fails on a card"]
    assert sections["Differs on a card"].endswith("script.py:7, 3 times\n      x.double()")
    assert "torch.npu.MemPool" in sections["Missing from the stand-in"]
    assert sections["Peak memory of tensors"] == "  npu:1: 256.06 KiB of 1.00 MiB\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
        ("os.setsid(); os.killpg(0, signal.SIGKILL)", -signal.SIGKILL),
    ],
)
def test_however_the_script_ends(ending, status, tmp_path):
    program = f"""
import os, signal, sys, time, npujax.torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
npujax.torch.install(report=True, report_json="report.json")
import torch, torch_npu
torch_npu.npu_mish(torch.ones(1).npu())
{ending}
"""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    done = launch("-c", program, cwd=tmp_path, TMPDIR=str(scratch))
    assert done.returncode == status and done.stderr.count("npu_mish (float32): 1 call\n") == 1
    (row,) = json.loads((tmp_path / "report.json").read_text())["operators"]
    assert (row["name"], row["calls"]) == ("npu_mish", 1) and not list(scratch.iterdir())


FAILING_RANK = """
import os, torch, torch_npu, torch.distributed as dist
dist.init_process_group("hccl")
rank = dist.get_rank()
x = torch.ones(100 * (rank + 1), device=f"npu:{rank}")
for _ in range(rank + 1):
    torch_npu.one_(x[:0])
dist.barrier()
if rank == 1:
    dist.all_reduce(x[:4].view(2, 2).T)
dist.barrier()
"""


@pytest.mark.parametrize("stand_in_is", ["outside", "inside"])
def test_one_report_for_all_the_ranks_when_one_fails(stand_in_is, tmp_path):
    (tmp_path / "script.py").write_text(FAILING_RANK)
    ours = *STAND_IN, "--strict", "--report", "--report-json=report.json"
    command = [*ours, *torchrun()] if stand_in_is == "outside" else [*torchrun(), *ours]
    done = launch(*command, "script.py", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("Report of the npujax stand-in") == 1
    report = json.loads((tmp_path / "report.json").read_text())
    (called,), (warning,) = report["operators"], report["warnings"]
    assert (called["calls"], called["ranks"]) == (3, [0, 1])
    assert (warning["kind"], warning["line"], warning["ranks"]) == ("fails", 10, [1])
    peaks = {(row["rank"], row["device"]): row["peak_bytes"] for row in report["memory"]}
    assert 400 <= peaks[0, "npu:0"] < 800 <= peaks[1, "npu:1"]


def test_ranks_that_never_run_at_once_and_then_another_job(tmp_path):
    (tmp_path / "script.py").write_text("import torch; torch.ops.npu.one_(torch.ones(1).npu())")
    job = {"MASTER_PORT": str(free_port()), "LOCAL_WORLD_SIZE": "2", "TMPDIR": str(tmp_path)}
    seen = []
    for rank in "010":
        options = "--report-json", "report.json", "script.py"
        launch(*STAND_IN, *options, cwd=tmp_path, RANK=rank, LOCAL_RANK=rank, **job)
        (row,) = json.loads((tmp_path / "report.json").read_text())["operators"]
        seen.append((row["calls"], row["ranks"]))
    assert seen == [(1, [0]), (2, [0, 1]), (1, [0])]


def test_a_job_whose_first_rank_never_started_is_not_part_of_the_next(tmp_path):
    job = {"MASTER_PORT": str(free_port()), "LOCAL_WORLD_SIZE": "2", "TMPDIR": str(tmp_path)}
    counts = []
    for rank, cast in [("1", "double"), ("0", "half")]:
        (tmp_path / "script.py").write_text(f"import torch; torch.ones(1).npu().{cast}()")
        options = "--report-json", "report.json", "script.py"
        launch(*STAND_IN, *options, cwd=tmp_path, RANK=rank, LOCAL_RANK=rank, **job)
        counts.append(len(json.loads((tmp_path / "report.json").read_text())["warnings"]))
    assert counts == [1, 0]


HANDING_OVER = """
import multiprocessing, os, sys

def work():
    import torch
    torch.ones(1).npu().double()

if __name__ == "__main__":
    if sys.argv[1] == "exec":
        os.execv(sys.executable, [sys.executable, __file__, "spawn"])
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


@pytest.mark.parametrize("way", ["exec", "spawn"])
def test_work_that_the_script_hands_over(way, tmp_path):
    (tmp_path / "script.py").write_text(HANDING_OVER)
    done = launch(*STAND_IN, "--report-json", "report.json", "script.py", way, cwd=tmp_path)
    (warning,) = json.loads((tmp_path / "report.json").read_text())["warnings"]
    assert done.returncode == 0 and warning["code"] == "torch.ones(1).npu().double()"


THROUGH_OTHERS = """
import multiprocessing, os, sys, npujax.torch
npujax.torch.install(report_json="report.json")
sys.path.append("site-packages")
import library, torch, torch_npu

def work():
    torch_npu.npu_mish(torch.ones(1).npu())

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
    compiled = torch.compile(lambda x: torch_npu.npu_gelu(torch_npu.npu_silu(x)), fullgraph=True)
    for _ in range(3):
        library.widen(compiled(torch.ones(1).npu()))
"""


def test_children_compiled_graphs_and_libraries(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "library.py").write_text("def widen(x): return x.double()")
    (tmp_path / "script.py").write_text(THROUGH_OTHERS)
    done = launch("script.py", cwd=tmp_path)
    assert done.returncode == 0 and "Report of" not in done.stderr, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    calls = {row["name"]: row["calls"] for row in report["operators"]}
    assert calls == {"npu_gelu": 3, "npu_mish": 2, "npu_silu": 3} and report["missing"] == []
    (warning,) = report["warnings"]
    assert warning["code"].startswith("library.widen(") and warning["count"] == 3
    assert warning["library"].endswith("library.py:1")
