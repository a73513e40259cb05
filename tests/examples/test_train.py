import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import pytest
from flax import nnx

import train
from demo.data import CONTEXT, hold_out, read_text
from demo.model import RESIDUALS, STREAMS, Config, Model
from demo.training import OPTIMIZERS, Recipe, Run
from gain import gain
from tests.helpers import ROOT, assert_rounded_once, f64, kernels_in, normal, run_python

pytestmark = pytest.mark.optimized

TEXT = topics["formatstrings"]
QUICK = "--steps", 2, "--residual", "plain"


@pytest.fixture
def run_train(tmp_path, monkeypatch, capsys, standard_promotion):
    """Runs the script in this process, and gives its output."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        train.main([*map(str, args)])
        return capsys.readouterr()

    return run


def reported(output):
    return [float(x) for x in re.findall(r": +([\d.]+) bits per byte", output.out)]


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--optimizer adam --residual plain --dtype float16",
        "--optimizer bert_adam --residual hc --dtype bfloat16",
    ],
)
@pytest.mark.slow
def test_training_beats_the_unigram_baseline(options, run_train, tmp_path):
    output = run_train(*options.split(), "--steps", 60)
    loss, unigram = reported(output)
    assert loss < unigram - 0.5
    assert "60/60" in output.err
    assert matplotlib.image.imread(tmp_path / "runs/train/loss.png").std() > 0
    assert len((tmp_path / "runs/train/sample.txt").read_text()) > 200


@pytest.mark.slow
def test_a_file_as_windows_saves_it_gives_the_same_result(run_train, tmp_path):
    # The second name would be a broken formula in a plot's title, if it were not kept as text.
    (tmp_path / "plain.txt").write_text(TEXT, "utf-8")
    (tmp_path / r"$\oops{$.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    plain, windows = (run_train(name, *QUICK) for name in ("plain.txt", r"$\oops{$.txt"))
    assert reported(plain) and windows.out == plain.out


@pytest.mark.slow
def test_the_baseline_of_equally_common_bytes(run_train, tmp_path):
    (tmp_path / "four.txt").write_text("abcd" * 1000)
    _, unigram = reported(run_train("four.txt", *QUICK))
    assert unigram == pytest.approx(-np.log2(901 / (3600 + 256)), abs=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("", "is empty"), ("x" * 1289, "is too short: 1289 bytes")],
    ids=["missing", "empty", "short"],
)
def test_a_bad_file_gets_one_line(content, message, run_train, tmp_path, capsys):
    if content is not None:
        (tmp_path / "text.txt").write_text(content)
    with pytest.raises(SystemExit, match=rf"\Aerror: text.txt.*{message}.*\Z"):
        run_train("text.txt")
    assert capsys.readouterr() == ("", "") and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_the_residuals_start_alike_and_see_no_later_byte(standard_promotion):
    text = np.array([[5, 6, 7, 8], [5, 6, 7, 200]])
    scores = nnx.jit(lambda config: Model(config, jax.random.key(0))(text)[0], static_argnums=0)
    plain, *others = (np.asarray(scores(Config(name))) for name in RESIDUALS)
    for result in (plain, *others):
        np.testing.assert_allclose(result[0, :3], result[1, :3], atol=1e-5)
        assert np.abs(result[0, 3] - result[1, 3]).max() > 1
        assert np.linalg.norm(result - plain) < 0.02 * np.linalg.norm(plain)


@pytest.mark.slow
def test_compensated_bfloat16_follows_float32_at_a_small_rate(standard_promotion, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "adamw", (OPTIMIZERS["adamw"][0], 1e-4))
    text, held_out = hold_out(read_text(None))

    def loss(dtype, compensated=False):
        run = Run(Recipe(Config("plain", dtype, dtype), 150, compensated=compensated))
        first = run.evaluate(held_out)
        for _ in range(150):
            run.step(text)
        return first, run.evaluate(held_out)

    results = loss("float32"), loss("bfloat16"), loss("bfloat16", compensated=True)
    exact, rounded, compensated = (first - last for first, last in results)
    assert compensated == pytest.approx(exact, rel=0.01) and rounded < 0.6 * exact


@pytest.mark.parametrize("name", RESIDUALS)
def test_the_gain_is_of_the_map_that_a_connection_applies(name):
    connection = RESIDUALS[name](jnp.zeros_like, 8, rngs=nnx.Rngs(0))
    for i, param in enumerate(jax.tree.leaves(nnx.state(connection), is_leaf=is_variable)):
        param[...] = jnp.array(normal(i, param.shape, scale=0.5))
    x = normal(9, (5, 8) if name == "plain" else (5, STREAMS, 8))
    streams, h_res = f64(x).reshape(5, -1, 8), f64(connection.h_res(x))
    terms = np.abs(h_res.mT) @ np.abs(streams)
    assert_rounded_once(connection(x).reshape(streams.shape), h_res.mT @ streams, terms)


def is_variable(node):
    return isinstance(node, nnx.Variable)


@pytest.mark.slow
@pytest.mark.usefixtures("default_choice", "standard_promotion")
def test_the_default_run_trains_on_the_kernels():
    run = Run(Recipe(Config(), 100))
    batch = jax.device_put(np.zeros((run.recipe.batch, CONTEXT + 1), np.int32), run.split)
    families = {name.split("_")[0] for name in kernels_in(run._step, run.params, run.state, batch)}
    assert families == {"adam", "attention", "cross", "linear", "mhc", "renorm", "rms", "sinkhorn"}


def test_gain_takes_the_product_in_the_order_of_the_layers():
    first, second = [[1, 2], [0, 1]], [[1, 0], [0, -3]]  # Their product is [[1, -6], [0, -3]].
    np.testing.assert_array_equal(gain(np.array([first, second])), [3, 9])


@pytest.mark.slow
def test_the_gain_experiment(tmp_path):
    options = "--depth", 1, "--steps", 20, "--seeds", 1
    done = run_python(ROOT / "examples" / "gain.py", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    gains = {name: float(g) for name, g in re.findall(r"^(\w+) +0 +([\d.]+)", done.stdout, re.M)}
    assert gains["mhc"] == pytest.approx(1, abs=0.02)
    assert gains["hc"] != pytest.approx(1, abs=0.02)
    assert matplotlib.image.imread(tmp_path / "runs/gain/gain.png").std() > 0


@pytest.mark.slow
def test_the_ported_optimizer_learns():
    done = run_python("examples/port_optimizer.py")
    assert done.returncode == 0, done.stderr
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first / 1000
