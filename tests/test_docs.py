"""The manual's code runs, its signatures are the real ones and its links lead somewhere."""

import re

import nbclient
import nbformat
import pytest

import npujax
import npujax.nnx
from tests.helpers import ROOT, run_python, signatures

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_code(page, tmp_path):
    assert "assert " in code_of(page)
    done = run_python("-c", code_of(page), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("module", "pages"),
    [
        (npujax, "api.md transformer.md"),
        (npujax.optim, "optimizers.md"),
        (npujax.compat, "porting.md porting-transformer.md"),
        (npujax.nnx, "layers.md"),
    ],
)
def test_signatures(module, pages):
    text = "".join((ROOT / "docs" / page).read_text() for page in pages.split())
    assert set(re.findall(r"^### `(.*)`$", text, re.M)) == signatures(module)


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
def test_notebook(path):
    def plots(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    stored = plots(notebook)
    assert plots(nbclient.execute(notebook, cwd=path.parent)) == stored > 0
