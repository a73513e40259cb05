"""The manual's code runs, its docstrings are whole and its links lead somewhere."""

import importlib
import inspect
import pkgutil
import re

import nbclient
import nbformat
import pytest

from docs import list_operators
from npujax import compat
from npujax._ascend import stand_in_operators
from tests.examples.models import save_model
from tests.helpers import ROOT, run_python
from tests.test_api import MODULES

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC = {
    f"{module.__name__}.{name}": f
    for module in (importlib.import_module(f"npujax{suffix}") for suffix in MODULES)
    for name in module.__all__
    if callable(f := getattr(module, name)) and not name.endswith(("State", "Warning"))
}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_code(page, tmp_path):
    assert "assert " in code_of(page)
    done = run_python("-c", code_of(page), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def section(f, title):
    found = re.search(rf"^{title}:\n(.*?)(^\S|\Z)", inspect.getdoc(f), re.M | re.S)
    return found[1] if found else ""


def described_arguments(f):
    """Its own, those that it refuses, and those of the functions to which it refers the rest."""
    names = set(re.findall(r"^    \*{0,2}(\w+):", section(f, "Args"), re.M))
    names.update(re.findall(r"`(\w+)", section(f, "Raises").partition("NotImplementedError")[2]))
    text = " ".join(inspect.getdoc(f).split())
    for referral in re.findall(r"are those of (.*?`)\.(?: |$)|^(\S+) in float64 NumPy", text):
        for other in re.findall(r"`(.*?)`", "".join(referral)):
            names |= described_arguments(pkgutil.resolve_name(other))
    return names


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_the_arguments_result_errors_and_an_example(name):
    f = PUBLIC[name]
    parameters = set(inspect.signature(f.__init__ if inspect.isclass(f) else f).parameters)
    assert parameters - {"self"} <= described_arguments(f)
    assert ">>> " in section(f, "Examples")
    if not name.startswith("npujax.reference."):  # They refer to the operators for the rest.
        assert section(f, "Raises") or name == "npujax.products_saveable"
        returns_nothing = inspect.isclass(f) or inspect.signature(f).return_annotation == "None"
        assert section(f, "Returns") or returns_nothing


def test_the_lists_of_operators_and_the_table_of_limits_are_current():
    for path, text in list_operators.pages().items():
        assert path.read_text() == text, "run docs/list_operators.py"


@pytest.mark.parametrize("name", compat.__all__)
def test_an_argument_that_must_be_none_is_listed_as_not_implemented(name):
    parameters = inspect.signature(getattr(compat, name), eval_str=True).parameters.values()
    lacking = [p.name for p in parameters if p.annotation is None]
    row = list_operators.row(stand_in_operators()[name])
    assert [key for key in lacking if f"`{key}`" not in row] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = "".join(page.read_text().split("```")[::2])
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.name)
@pytest.mark.slow
@pytest.mark.optimized
def test_notebook(path, tmp_path, monkeypatch):
    if path.stem == "inference":  # In place of the model that it would download.
        save_model("llama", tmp_path)
        monkeypatch.setenv("NPUJAX_NOTEBOOK_MODEL", str(tmp_path))

    def plots(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    stored = plots(notebook)
    assert plots(nbclient.execute(notebook, cwd=path.parent)) == stored > 0
