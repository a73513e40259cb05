"""What a stranger installs, and what importing it does."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from importlib import metadata

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

USE = """
import pathlib, numpy as np, npujax
print(pathlib.Path(npujax.__file__).parent.parent)
print(npujax.embedding_renorm(np.full((1, 4096), 2.0), [0], 32)[0, 0])
"""


def pip(*args, **environment):
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    return run_python("-m", "pip", *args, *options, **environment)


def succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    shutil.copytree(ROOT / "npujax", tmp_path / "source" / "npujax")
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def run_installed(site, *args):
    """Without `site`'s hooks, through which the editable install would be found first."""
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    search_path = os.pathsep.join([str(site), *libraries])
    return run_python("-S", *args, cwd=site.parent, PYTHONPATH=search_path, NPUJAX_KERNELS="")


def check_installed(site):
    """Returns the line on the kernels from `python -m npujax`."""
    assert succeeded(run_installed(site, "-c", USE)).splitlines() == [str(site), "0.5"]
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"npujax"}
    assert (site / "npujax" / "py.typed").exists()
    stand_in = site / "npujax" / "torch"
    assert (stand_in / "_bridge" / "upstream.txt").exists()
    (found,) = metadata.distributions(path=[str(stand_in / "_path")])
    assert found.entry_points.groups == {"torch.backends"}
    (found,) = metadata.distributions(path=[str(stand_in / "_path" / "releases" / "2.13")])
    assert found.name == "torch_npu" and list((stand_in / "_cann").glob("*.info"))
    return succeeded(run_installed(site, "-m", "npujax")).splitlines()[-1]


@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
@pytest.mark.usefixtures("default_choice")
def test_a_wheel_that_clang_builds_from_a_git_url(source, tmp_path):
    """GCC's build is the one that every other test runs."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=source, check=True, capture_output=True)
    with_clang = {"CXX": "clang++", "NPUJAX_REQUIRE_KERNELS": "1"}
    succeeded(pip("wheel", f"git+{source.as_uri()}", "--wheel-dir", tmp_path, **with_clang))
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    succeeded(pip("install", wheel, "--target", site, CXX="no-such-compiler"))
    assert "this CPU can run baseline" in check_installed(site)
    tests = "-m", "pytest", "-q", "-m", "edges and widest and not slow", "tests/ops"
    succeeded(run_python(*tests, NPUJAX_TEST_BUILD=str(site / "npujax" / "_cpu")))


def test_without_a_compiler(source, tmp_path):
    site = tmp_path / "site"
    install = partial(pip, "install", source, "--target", site, CXX="no-such-compiler")
    assert install(NPUJAX_REQUIRE_KERNELS="1").returncode != 0 and not site.exists()
    succeeded(install(NPUJAX_REQUIRE_KERNELS=""))
    assert re.match("kernels: none, because .* without a working C", check_installed(site))
    done = run_installed(site, "-c", "import npujax; npujax.kernels(True)")
    assert "To build them, install a C++17 compiler" in done.stderr.splitlines()[-1]


def test_the_version_needs_no_installation(source):
    done = run_installed(source, "-c", "import npujax; print(npujax.__version__)")
    assert succeeded(done).strip() == metadata.version("npujax")
    assert f"\n## {metadata.version('npujax')}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_importing_loads_no_other_framework_and_starts_no_back_end():
    # JAX refuses this option once a back end has started.
    program = """
import sys, jax, npujax
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), {"torch", "flax"} & set(sys.modules))
"""
    done = run_python("-c", program)
    assert done.stdout == "3 set()\n", done.stderr
