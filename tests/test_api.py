"""The public surface. A line of `data/api.txt` may gain an argument with a default, and no more."""

import importlib

from tests.helpers import ROOT, signatures

MODULES = ["", ".compat", ".nnx", ".optim", ".reference", ".torch"]


def test_the_names_and_signatures_are_the_pinned_ones():
    modules = [importlib.import_module(f"npujax{name}") for name in MODULES]
    actual = sorted(f"{m.__name__}.{text}" for m in modules for text in signatures(m))
    assert actual == (ROOT / "tests" / "data" / "api.txt").read_text().splitlines()


def test_there_is_no_other_public_module():
    public = {path.stem for path in (ROOT / "npujax").glob("[a-z]*") if path.name != "py.typed"}
    assert public == {name[1:] for name in MODULES if name}
