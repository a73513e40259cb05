"""The example across devices, processes and crashes."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pydoc_data.topics import topics

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import train
from common.checkpoints import Checkpoints
from demo.model import Config
from demo.training import Recipe, Run
from tests.helpers import ROOT, run_python

# The command line's runs share a fixture, so they belong on one worker.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.xdist_group("resume"),
]

STEPS = 24


def arguments(folder, *options):
    text, out = folder.parent / "text.txt", folder.parent / "out"
    return [*map(str, [text, *options, "--steps", STEPS, "--checkpoints", folder, "--out", out])]


def start(folder, *options, launcher=()):
    command = [*launcher, sys.executable, ROOT / "examples/train.py", *arguments(folder, *options)]
    # A killed run may leave half an entry, so these runs share a cache that no other test reads.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "cache")}
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), **cache}
    return subprocess.Popen(
        [*map(str, command)], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=600)[0].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), outputs
    return outputs[0]


def losses(folder):
    return json.loads((folder / str(STEPS) / "record" / "metadata").read_text())["losses"]


def arrays(folder):
    return ocp.StandardCheckpointer().restore(folder / str(STEPS) / "arrays")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run on one device, saved at its middle and its end."""
    folder = tmp_path_factory.mktemp("runs") / "whole"
    (folder.parent / "text.txt").write_text(topics["formatstrings"], "utf-8")
    finish(start(folder, "--save-every", STEPS // 2))
    return folder


def test_killed_runs_resume_to_the_same_bits(whole):
    folder = whole.with_name("killed")
    # In the first save, in a later one, and as soon as one is whole, when an old one is deleted.
    for pattern in ("1.orbax*", "[5-9].orbax*/*", "1[3-9]"):
        process = start(folder, "--save-every", 1)
        while process.poll() is None and not seen(folder, pattern):
            time.sleep(0.001)
        process.kill()
        assert process.wait() == -9, process.stdout.read()
    assert "resuming after step 1" in finish(start(folder))
    chex.assert_trees_all_equal(arrays(folder), arrays(whole), strict=True)
    assert losses(folder) == losses(whole)


def test_a_failed_save_is_one_line_and_keeps_the_earlier_checkpoint(whole):
    folder, half = whole.with_name("full"), str(STEPS // 2)
    before = contents(shutil.copytree(whole / half, folder / half))
    # Python would otherwise cut a large file of bytecode short, and leave it for the next import.
    limited = 'ulimit -f 100 && PYTHONDONTWRITEBYTECODE=1 exec "$@"'
    process = start(folder, launcher=["bash", "-c", limited, "-"])
    lines = process.communicate()[0].decode().splitlines()
    assert process.returncode == 1
    assert [line for line in lines if line and "%|" not in line] == [
        f"resuming after step {half}",
        f"error: a checkpoint could not be saved in {folder}: File too large",
    ]
    assert contents(folder / half) == before
    train.main(arguments(folder))
    assert losses(folder) == losses(whole)


def test_of_two_runs_in_one_new_folder_one_is_refused(whole):
    folder = whole.with_name("contested")
    processes = [start(folder, "--seed", seed) for seed in (0, 1)]
    outputs = [process.communicate()[0].decode() for process in processes]
    codes = [process.returncode for process in processes]
    assert sorted(codes) == [0, 1], outputs
    (line,) = outputs[codes.index(1)].splitlines()
    assert line.startswith("error: ") and "another run" in line


def seen(folder, pattern):
    try:
        return any(folder.glob(pattern))
    except FileNotFoundError:  # It was renamed while being listed.
        return False


def test_a_checkpoint_moves_to_four_devices(whole):
    folder, half = whole.with_name("four"), str(STEPS // 2)
    shutil.copytree(whole / half, folder / half)
    assert f"resuming after step {half}" in finish(start(folder, "--devices", 4))
    np.testing.assert_allclose(losses(folder), losses(whole), rtol=1e-4)


LOOPBACK_NAME = """
#include <string.h>
extern "C" int gethostname(char* name, size_t size) { return !strncpy(name, "127.0.0.1", size); }
"""


@pytest.fixture
def on_loopback(tmp_path, monkeypatch):
    """JAX's CPU collectives listen on the address of the host's name, so this replaces the name."""
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("it needs a C++ compiler and LD_PRELOAD")
    library = tmp_path / "loopback.so"
    command = ["c++", "-x", "c++", "-shared", "-fPIC", "-o", library, "-"]
    subprocess.run(command, input=LOOPBACK_NAME, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    assert run_python("-c", "import socket; print(socket.gethostname())").stdout == "127.0.0.1\n"


def test_two_processes_follow_one_and_hand_over_to_it(whole, on_loopback, capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folder = whole.with_name("two")
    options = "--coordinator", address, "--processes", 2, "--save-every", STEPS // 2
    finish(*(start(folder, *options, "--process-id", i) for i in range(2)))
    np.testing.assert_allclose(losses(folder), losses(whole), rtol=1e-4)
    shutil.rmtree(folder / str(STEPS))
    train.main(arguments(folder))
    assert f"resuming after step {STEPS // 2}" in capsys.readouterr().err
    np.testing.assert_allclose(losses(folder), losses(whole), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seed 1", "is of another run: its seed is 0, not 1"),
        ("--devices 3", "a batch of 16 cannot be split over 3 devices"),
        ("--processes 2", "--coordinator and --processes above 1 need each other"),
    ],
)
def test_a_refusal_is_one_line(whole, options, message, capsys):
    with pytest.raises(SystemExit, match=rf"\Aerror: .*{message}.*\Z"):
        train.main(arguments(whole, *options.split()))
    assert capsys.readouterr() == ("", "")


# What format 1 stored. Every later version must load it: never write it again.
STORED = ROOT / "tests" / "data" / "format-1"
TINY = Recipe(Config("mhc", "float32", "bfloat16", depth=1, width=4), 10, compensated=True)
TEXT = np.frombuffer(b"Every later version must load this checkpoint. " * 10, np.uint8)


def opened(folder, text=TEXT):
    return Checkpoints(folder, TINY.settings(text))


def resume(folder, run, text=TEXT):
    with opened(folder, text) as checkpoints:
        run.resume(checkpoints.restore(run.saved().arrays))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def tiny_run():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return Run(TINY)


def test_the_first_format_loads_and_trains_on(tmp_path):
    run = Run(TINY)
    resume(shutil.copytree(STORED, tmp_path / "copy"), run)
    state = run.state["opt_state"]
    assert state["count"][...] == run.state["step"][...] == len(run.losses) == 5
    assert np.asarray(state["compensation"]["output"]["weight"][...]).any()
    for _ in range(2):
        run.step(TEXT)
    # As the run that wrote it went on.
    assert run.losses[5:] == pytest.approx([7.9107, 7.808], rel=1e-3)


@pytest.mark.parametrize("name", ["run [1]", "*?#%20 |é"])
def test_any_name_of_a_folder_resumes(name, tmp_path):
    first, second = Run(TINY), Run(TINY)
    with opened(tmp_path / name / "saved") as checkpoints:
        for step in (1, 2, 3):
            first.step(TEXT)
            checkpoints.save(step, first.saved())
    resume(tmp_path / name / "saved", second)
    chex.assert_trees_all_equal(second.params, first.params)
    assert sorted(path.name for path in (tmp_path / name / "saved").iterdir()) == ["2", "3"]


def test_a_folder_is_held_until_it_is_closed(tmp_path):
    with opened(tmp_path), pytest.raises(ValueError, match="another run is using"):
        opened(tmp_path)
    with opened(tmp_path) as checkpoints:
        assert checkpoints.newest is None


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest(folder):
    return max(contents(folder), key=lambda path: path.stat().st_size)


def rewrite(folder, **changes):
    path = folder / "record" / "metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "a flipped bit": (lambda step: flip_a_bit(largest(step)), "is damaged"),
    "a cut file": (lambda step: os.truncate(largest(step), 100), "is damaged"),
    "no arrays": (lambda step: shutil.rmtree(step / "arrays"), "is damaged"),
    "no record": (lambda step: (step / "record" / "metadata").write_text(""), "is damaged"),
    "other losses": (lambda step: rewrite(step, losses=[1.0]), "is damaged"),
    "a later format": (lambda step: rewrite(step, format=2), "has format 2, and this reads 1"),
    "another model": (lambda step: rewrite(step, settings={}), "its residual is None, not mhc"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_left_alone(kind, tiny_run, tmp_path):
    folder, (damage, message) = shutil.copytree(STORED, tmp_path / "copy"), DAMAGE[kind]
    damage(folder / "5")
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        resume(folder, tiny_run)
    assert contents(folder) == before and not tiny_run.losses


def test_another_text_is_another_run(tiny_run, tmp_path):
    with pytest.raises(ValueError, match="is of another run: its text is"):
        resume(shutil.copytree(STORED, tmp_path / "copy"), tiny_run, TEXT[1:])
