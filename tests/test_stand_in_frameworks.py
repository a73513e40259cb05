"""DeepSpeed and diffusers from PyPI. `make test-frameworks` installs them and runs these."""

import json

import numpy as np
import pytest

from tests.helpers import run_python
from tests.launching import SCRIPTS, STAND_IN, launch, torchrun

pytestmark = pytest.mark.slow

GATED = *STAND_IN, "--strict", "--report-json", "report.json"


def calls_in(folder):
    report = json.loads((folder / "report.json").read_text())
    assert report["missing"] == [] and {row["kind"] for row in report["warnings"]} <= {"differs"}
    rows = report["operators"]
    return {(row["name"], *row["dtypes"]): (row["calls"], row["backward_calls"]) for row in rows}


def test_deepspeeds_zero_follows_adamw_on_the_cpu(tmp_path):
    done = launch(*GATED, *torchrun(), SCRIPTS / "deepspeed_training.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    for stage in ("zero 2", "zero 3"):
        for name, expected in results["cpu"].items():
            assert results[stage][name] == pytest.approx(expected, abs=1e-5), (stage, name)
    # Two stages, two ranks, six steps and two blocks, each of which checkpointing runs twice.
    each = 96, 48
    assert calls_in(tmp_path) == {
        ("npu_rms_norm", "float32"): each,
        ("npu_swiglu", "float32"): each,
    }


def test_flux_and_a_unet_call_ascends_operators_and_match_the_cpu(tmp_path):
    script = SCRIPTS / "diffusion.py"
    runs = launch(*GATED, script, "npu", cwd=tmp_path), launch(script, "cpu", cwd=tmp_path)
    assert [done.returncode for done in runs] == [0, 0], [done.stderr for done in runs]
    got, expected = (json.loads(done.stdout) for done in runs)
    # Of the largest value. The UNet is in float16 on `npu`, and in float32 on the CPU.
    for model, tolerance in {"flux": 1e-5, "unet": 8 * np.finfo(np.float16).eps}.items():
        for name, values in expected[model].items():
            allowed = float(tolerance * np.abs(values).max())
            assert got[model][name] == pytest.approx(values, abs=allowed), (model, name)
    assert calls_in(tmp_path) == {
        ("npu_fusion_attention", "float32"): (2, 2),
        ("npu_fusion_attention", "float16"): (8, 8),
        ("npu_geglu", "float16"): (4, 4),
    }


def test_flux_and_a_unet_have_the_cpus_loss_and_gradients_in_jax():
    done = run_python(SCRIPTS / "diffusion.py", "jax")
    assert done.returncode == 0, done.stderr
    assert all(count > 50 for count in json.loads(done.stdout).values())
