"""Writes `operators.md` from the docstrings of `npujax.compat`."""

import inspect
import re
from pathlib import Path

from npujax import compat

PAGE = Path(__file__).with_name("operators.md")
HEADER = """# Ascend's operators

<!-- Written by docs/list_operators.py. Change the docstrings, and run it. -->

Each is in [`npujax.compat`](reference/compat.md) with Ascend's signature, and in
[the stand-in](torch.md). What is not implemented raises a `NotImplementedError` that names it.
The integer arrays that Ascend's `npu_linear` also takes are a `TypeError`.

| operator | in JAX | not implemented |
|---|---|---|
"""


def row(name: str) -> str:
    text = " ".join(str(inspect.getdoc(getattr(compat, name))).split())
    (jax_form,) = re.findall(r"In JAX: (.*?`(?: for `\w+`)?)\. ", text)
    lacking = re.search(r"NotImplementedError: (.*) Examples:", text)
    return f"| `{name}` | {jax_form} | {lacking[1] if lacking else ''} |\n"


def page() -> str:
    names = sorted(compat.__all__, key=lambda name: name.lstrip("_").removeprefix("npu_"))
    return HEADER + "".join(map(row, names))


if __name__ == "__main__":
    PAGE.write_text(page())
