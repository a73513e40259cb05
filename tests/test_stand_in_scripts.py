"""Whole scripts run through the stand-in unedited, and follow the same script on the CPU."""

import json

import pytest

from tests.launching import SCRIPTS, STAND_IN, launch, torchrun

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

STRICT = *STAND_IN, "--strict"


@pytest.fixture
def run(tmp_path):
    """Gives the JSON on the last line of the output, if there is any."""

    def run(*args):
        done = launch(*args, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1]) if done.stdout else None

    return run


def test_a_cuda_script(run):
    got = run(*STRICT, SCRIPTS / "cuda_training.py")
    expected = run(SCRIPTS / "cuda_training.py", "--cpu")
    assert (got["device"], got["dtype"], expected["device"]) == ("npu", "torch.float16", "cpu")
    assert got["losses"] == pytest.approx(expected["losses"], abs=1e-5)
    assert got["losses"][-1] < got["losses"][0] - 0.5


def test_each_way_to_say_cuda(run):
    run(*STRICT, SCRIPTS / "cuda_names.py")


def test_collectives(run):
    run(*STRICT, *torchrun(), SCRIPTS / "collectives.py")


def test_ranks_that_disagree_or_meet_in_another_order(run):
    run(*STRICT, *torchrun(), SCRIPTS / "disagreeing_ranks.py")


def test_fused_collectives(run, tmp_path):
    run(*STAND_IN, "--report-json", "report.json", *torchrun(), SCRIPTS / "fused_collectives.py")
    report = json.loads((tmp_path / "report.json").read_text())
    # The five are counted, and not the products that they are made of.
    assert len({row["name"] for row in report["operators"]}) == 5


def test_ddp_and_fsdp(run):
    got = run(*torchrun(), *STRICT, SCRIPTS / "distributed_training.py", "npu")
    expected = run(*torchrun(), SCRIPTS / "distributed_training.py", "cpu")
    expected |= dict.fromkeys(["fully_shard", "FullyShardedDataParallel"], expected["ddp"])
    assert got == {name: pytest.approx(losses, abs=1e-5) for name, losses in expected.items()}


@pytest.mark.parametrize(("processes", "options"), [(1, {"torch_compile": True}), (2, {})])
def test_trainer_with_the_fused_optimizer_and_a_resumed_run(processes, options, run):
    launcher = torchrun if processes > 1 else tuple
    on_npu = {"optim": "adamw_torch_npu_fused", **options}
    on_cpu = {"use_cpu": True, "ddp_backend": "gloo" if processes > 1 else None}
    got = run(*STRICT, *launcher(), SCRIPTS / "trainer.py", json.dumps(on_npu))
    expected = run(*launcher(), SCRIPTS / "trainer.py", json.dumps(on_cpu))
    losses = pytest.approx(expected["losses"], abs=1e-4)
    described = {"device": "npu", "processes": processes, "optimizer": "NpuFusedAdamW"}
    assert got == {**described, "losses": losses}
    assert got["losses"][8:] == pytest.approx(got["losses"][:8], abs=1e-6)
