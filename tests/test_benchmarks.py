"""The benchmark runs and checks its contenders. No time is asserted."""

import json

import jax.numpy as jnp
import pytest
import torch

from benchmarks.cases import CASES
from benchmarks.measure import check_agreement
from tests.helpers import run_python


def test_the_table_and_the_json(tmp_path):
    file = tmp_path / "new" / "bench.json"
    done = run_python("-m", "benchmarks", "linear/f", "--scale=0.01", "--rounds=1", "--json", file)
    assert done.returncode == 0, done.stderr
    assert "linear/float32" in done.stdout
    report = json.loads(file.read_text())
    assert report["format"] == 1
    assert report["machine"]["versions"]["torch"] == torch.__version__
    (case,) = report["cases"]
    assert set(case) == {"name", "size", "seconds", "speedup", "input_bytes", "temporary_bytes"}
    seconds = case["seconds"]
    ratios = {peer: seconds[peer] / seconds["npujax"] for peer in ("jax", "pytorch", "copy")}
    assert case["speedup"] == pytest.approx(ratios)


@pytest.mark.parametrize("name", CASES)
def test_the_contenders_compute_the_same(name, standard_promotion):
    with torch.compiler.set_stance("force_eager"):
        case = CASES[name](1e-4)
        runs = {"npujax": case.ours, "jax": case.plain, "pytorch": case.pytorch}
        check_agreement(runs, 1e-3 if name.endswith("float32") else 2e-2)


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_disagreement_stops_the_benchmark(wrong):
    runs = {"npujax": lambda: jnp.ones(3), "pytorch": lambda: torch.full((3,), wrong)}
    with pytest.raises(AssertionError, match="npujax and pytorch disagree"):
        check_agreement(runs, 1e-3)


def test_an_unknown_case_is_refused():
    done = run_python("-m", "benchmarks", "softmax")
    assert done.returncode == 2 and "no case matches 'softmax'" in done.stderr
