"""What a stranger installs, and what importing it does."""

import shutil
import subprocess

import pytest

from tests.helpers import ROOT, run_python

USE = """
import pathlib, numpy as np, npujax
print(pathlib.Path(npujax.__file__).parent.parent)
print(npujax.linear(np.ones(2), np.full((1, 2), 3.0)))
"""


def pip(*args):
    done = run_python("-m", "pip", *args, "--no-deps", "--no-index", "--no-build-isolation")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(form, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "npujax", source / "npujax")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if form == "wheel":
        pip("wheel", source, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    pip("install", package, "--target", site)

    done = run_python("-c", USE, cwd=tmp_path, PYTHONPATH=str(site))
    assert done.stdout.splitlines() == [str(site), "[6.]"], done.stderr
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"npujax"}
    assert (site / "npujax" / "py.typed").exists()


def test_importing_loads_no_other_framework_and_starts_no_back_end():
    # JAX refuses this option once a back end has started.
    program = """
import sys, jax, npujax
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), {"torch", "flax"} & set(sys.modules))
"""
    done = run_python("-c", program)
    assert done.stdout == "3 set()\n", done.stderr
