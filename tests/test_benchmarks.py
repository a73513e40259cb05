"""The benchmark runs and checks its contenders. No time is asserted."""

import json
from importlib.metadata import version

import jax.numpy as jnp
import matplotlib.image
import pytest
import torch

from benchmarks.cases import CASES
from benchmarks.measure import check_agreement
from benchmarks.report import study_line
from benchmarks.studies import run_study
from npujax._cpu.native import instruction_sets
from tests.helpers import run_python

pytestmark = pytest.mark.slow

PEERS = "formula", "jax", "pytorch", "copy"


def test_the_table_and_the_json(tmp_path):
    file = tmp_path / "new" / "bench.json"
    done = run_python("-m", "benchmarks", "linear/f", "--scale=0.01", "--rounds=1", "--json", file)
    assert done.returncode == 0, done.stderr
    assert "linear/float32" in done.stdout
    report = json.loads(file.read_text())
    assert report["format"] == 1
    assert report["machine"]["versions"]["torch"] == version("torch")
    (case,) = report["cases"]
    assert set(case) >= {"name", "size", "seconds", "speedup", "input_bytes", "temporary_bytes"}
    assert set(case["compile_seconds"]) == {"npujax", "jax"}
    assert matplotlib.image.imread(file.with_suffix(".png")).std() > 0
    seconds = case["seconds"]
    ratios = {peer: seconds[peer] / seconds["npujax"] for peer in PEERS}
    assert case["speedup"] == pytest.approx(ratios)


@pytest.mark.parametrize("name", CASES)
def test_the_contenders_compute_the_same(name, standard_promotion):
    with torch.compiler.set_stance("force_eager"):
        case = CASES[name](1e-4)
        runs = {"npujax": case.ours(), "jax": case.plain(), "pytorch": case.pytorch()}
        check_agreement(runs, 1e-3 if name.endswith("float32") else 2e-2)


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_disagreement_stops_the_benchmark(wrong):
    runs = {"npujax": lambda: jnp.ones(3), "pytorch": lambda: torch.full((3,), wrong)}
    with pytest.raises(AssertionError, match="npujax and pytorch disagree"):
        check_agreement(runs, 1e-3)


def test_growth(tmp_path):
    options = "--growth", "--scale=0.01", "--rounds=1", "--json", tmp_path / "growth.json"
    done = run_python("-m", "benchmarks", "mhc_post/f", *options)
    assert done.returncode == 0, done.stderr
    sizes = [row["input_bytes"] for row in json.loads(options[-1].read_text())["growth"]]
    assert sizes == pytest.approx([sizes[0], 10 * sizes[0], 100 * sizes[0]], rel=0.03)


@pytest.mark.parametrize(
    "name",
    [
        "not_donated",
        "skipped_work",
        "numpy_out",
        "stand_in",
        "small_calls",
        "compile_leaves",
        "flax_model",
        "fused_loss",
    ],
)
def test_a_study_compares_two_times(name, standard_promotion):
    rows = run_study(name, 0.005, 1)
    assert rows and all(len(row["seconds"]) == 2 and row["name"] in study_line(row) for row in rows)


@pytest.mark.usefixtures("default_choice")
def test_each_instruction_set_is_timed_beside_the_formula(standard_promotion):
    rows = run_study("instruction_sets", 0.005, 1)
    assert rows and all([*row["seconds"]] == ["formula", *instruction_sets()] for row in rows)


def test_the_language_models_take_the_same_steps(standard_promotion):
    from benchmarks.studies import to_jax

    contenders = "npujax", "jax", "pytorch", "to_jax", "pytorch_backend"
    runs = {name: to_jax.build(name, "float32", 0.01) for name in contenders}
    for _ in range(3):
        check_agreement(runs, 1e-4)


@pytest.mark.parametrize("trains", ["whole", "lora"])
def test_instruction_tuning_takes_the_same_steps(trains, standard_promotion):
    from benchmarks.studies.instruction_tuning import CONTENDERS, build

    runs = {name: build(name, trains, 0.03) for name in CONTENDERS}
    for _ in range(3):
        check_agreement(runs, 1e-5)


def test_decoding_and_generation_check_their_contenders_and_time_them(standard_promotion):
    from benchmarks.studies import generation

    rows = run_study("decoding", 0.005, 1) + generation.rows_of("int4", 1, 0.005, 1)
    rows += run_study("recurrent", 0.005, 1)
    assert len(rows) == 24 and all(len(row["seconds"]) >= 2 and row["ratio"] > 0 for row in rows)


def test_an_unknown_case_is_refused():
    done = run_python("-m", "benchmarks", "softmax")
    assert done.returncode == 2 and "no case matches 'softmax'" in done.stderr
