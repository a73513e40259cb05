"""Follows the manual's "Adding an operator" in a copy of the repository, short of the kernel."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python

PAGE = (ROOT / "docs" / "adding-an-operator.md").read_text()
LISTING = re.compile(r"```\w+\n(?:#|//) (add to )?(\S+)\n(.*?)```", re.DOTALL)


def follow(text, root):
    """Writes each listing to its file. Returns the files that it only added to."""
    for folder in re.search("mkdir (.*)", PAGE)[1].split():
        (root / folder).mkdir(exist_ok=True)
        (root / folder / "__init__.py").touch()
    added_to = set()
    for adds, name, listing in LISTING.findall(text):
        path = root / name
        if not adds:
            path.write_text(listing)
            continue
        added_to.add(name)
        if path.suffix == ".py":
            path.write_text(f"{path.read_text()}{listing}__all__ += [{listing.split()[-1]!r}]\n")
        else:
            path.write_text("".join(sorted((path.read_text() + listing).splitlines(True))))
    return added_to


@pytest.mark.slow
def test_the_new_operator_gets_the_shared_tests_and_passes_them(tmp_path):
    for folder in ("npujax", "tests", "docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    before_the_kernel, _ = PAGE.split("## The kernel")
    assert len(follow(before_the_kernel, tmp_path)) == 4

    def run(*args):
        # Without `site`'s hooks, through which the editable install would be found first.
        libraries = [path for path in sys.path if Path(path).name == "site-packages"]
        environment = {"PYTHONPATH": ":".join([str(tmp_path), *libraries]), "JAX_PLATFORMS": "cpu"}
        without_kernels = {"NPUJAX_REQUIRE_KERNELS": "", "NPUJAX_KERNELS": ""}
        done = run_python("-S", *args, cwd=tmp_path, **environment, **without_kernels)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("docs/list_operators.py")
    assert "`npu_squared_relu`" in (tmp_path / "docs" / "operators.md").read_text()
    files = [
        "ops/test_contract",
        "test_api",
        "test_bad_input",
        "test_docs",
        "dispatch/test_dispatch",
    ]
    paths = ["npujax/_ops/relu", *(f"tests/{file}.py" for file in files)]
    passed = run("-m", "pytest", "-qrp", *paths, "-k", "relu or every or pinned or current")
    assert "test_hessian_against_differences_of_the_reference[squared_relu]" in passed
    assert "test_ascends_spelling_under_jit_and_vmap[npu_squared_relu]" in passed
    paths = [f"tests/stand_in/test_npu_{file}.py" for file in ("buckets", "transformer")]
    passed = run("-m", "pytest", "-qrp", "-p", "npujax.torch", *paths, "-k", "relu or has_a_row")
    assert "3 passed" in passed
