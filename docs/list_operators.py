"""Writes `operators.md`, and the table of limits in `torch.md`, from the operators' docstrings."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from npujax import compat
from npujax._core.card import Operator
from npujax._ops import stand_in_operators
from npujax._ops.quantization.stand_in import float8_needs_950

PAGE = Path(__file__).with_name("operators.md")
STAND_IN_PAGE = Path(__file__).with_name("torch.md")
TABLE_START = "from each family's stand_in.py. -->\n"
TABLE_END = "<!-- End of the table. -->\n"
HEADER = """# Ascend's operators

<!-- Written by docs/list_operators.py. Change the docstrings, and run it. -->

Each is in [`npujax.compat`](reference/compat.md) with Ascend's signature, and in
[the stand-in](torch.md). What is not implemented raises a `NotImplementedError` that names it.
The integer arrays that Ascend's `npu_linear` also takes are a `TypeError`.

| operator | in JAX | not implemented |
|---|---|---|
"""


def on_one_line(documented: object) -> str:
    docstring = inspect.getdoc(documented)
    assert docstring, f"{documented} needs a docstring, for the manual"
    return " ".join(docstring.split())


def row(name: str) -> str:
    text = on_one_line(getattr(compat, name))
    (jax_form,) = re.findall(r"In JAX: (.*?`(?: for `\w+`)?)\. ", text)
    lacking = re.search(r"NotImplementedError: (.*) Examples:", text)
    return f"| `{name}` | {jax_form} | {lacking[1] if lacking else ''} |\n"


def page() -> str:
    names = sorted(compat.__all__, key=lambda name: name.lstrip("_").removeprefix("npu_"))
    return HEADER + "".join(map(row, names))


def limits_of(operator: Operator) -> str:
    sentences = [on_one_line(operator.limits)] if operator.limits else []
    if operator.out_names:
        sentences.append("It needs `out=`.")
    if operator.needs_950 is float8_needs_950:
        sentences.append("Float8 warns before the 950.")
    if operator.differentiable == 0:
        sentences.append("It has no backward pass.")
    return " ".join(sentences)


def stand_in_page() -> str:
    """Operators with the same limits share a row."""
    names_by_limits = defaultdict(list)
    for name, operator in stand_in_operators().items():
        if limits := limits_of(operator):
            names_by_limits[limits].append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {limits} |\n" for limits, names in names_by_limits.items()]
    table = "| operator | what is accepted |\n|---|---|\n" + "".join(rows)
    before, rest = STAND_IN_PAGE.read_text().split(TABLE_START)
    _, after = rest.split(TABLE_END)
    return f"{before}{TABLE_START}\n{table}\n{TABLE_END}{after}"


if __name__ == "__main__":
    PAGE.write_text(page())
    STAND_IN_PAGE.write_text(stand_in_page())
