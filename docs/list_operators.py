"""Writes the manual's lists of operators, and the table of limits, from the docstrings."""

import inspect
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import npujax
from npujax import compat
from npujax._ascend import stand_in_operators
from npujax._ascend.common.card import float8_needs_950
from npujax._ascend.common.description import Operator

PAGE = Path(__file__).with_name("operators.md")
STAND_IN_PAGE = Path(__file__).with_name("torch.md")
TABLE_START = "from each family's stand_in.py. -->\n"
TABLE_END = "<!-- End of the table. -->\n"
HEADER = """# Ascend's operators

<!-- Written by docs/list_operators.py. Change the docstrings, and run it. -->

Each is in [`npujax.compat`](porting.md) with Ascend's signature, and in
[the stand-in](torch.md). What is not implemented raises a `NotImplementedError` that names it.
The integer arrays that Ascend's `npu_linear` also takes are a `TypeError`.

| operator | in JAX | not implemented |
|---|---|---|
"""
REFERENCE = Path(__file__).with_name("reference")
# The folders of `npujax/_ops` under each heading. One that is not here gets a heading of its own.
FAMILIES = {
    "Attention": ["attention", "softmax"],
    "Norms, activations and positions": ["norm", "activation", "rotary", "positions"],
    "Linear layers and embeddings": ["linear", "renorm"],
    "Losses": ["loss"],
    "Experts": ["gating", "moe", "grouped"],
    "Adam": ["adam"],
    "Generating text": ["paged", "pages", "sparse", "sampling"],
    "Quantization": ["quantization"],
    "Hyper-connections": ["mhc", "sinkhorn"],
}
REFERENCE_HEADER = """# `{module}`

<!-- Written by docs/list_operators.py. Change the docstrings, and run it. -->

In the repository this page has only a line for each function. The arguments are in the site that
`make docs` builds, and in Python's `help`, as in `help({module}.{example})`.

The other modules are {others}.
"""
MODULES = "npujax", "compat", "optim", "nnx", "torch", "reference"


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
    sentences = [on_one_line(operator.card.limits)] if operator.card.limits else []
    if operator.schema.out_names:
        sentences.append("It needs `out=`.")
    if operator.card.needs_950 is float8_needs_950:
        sentences.append("Float8 warns before the 950.")
    if operator.autograd.differentiable == 0:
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


def family_of(function: Any) -> str:
    _, package, folder, *_ = function.__module__.split(".")
    if package != "_ops":
        return "Tools"
    return next((name for name, folders in FAMILIES.items() if folder in folders), folder.title())


def reference_page(name: str, module: ModuleType) -> str:
    functions = {key: getattr(module, key) for key in sorted(module.__all__)}
    by_heading: dict[str, list[str]] = defaultdict(list, {heading: [] for heading in FAMILIES})
    for key in filter(lambda key: callable(functions[key]), functions):
        by_heading[family_of(functions[key])].append(key)

    others = ", ".join(f"[`{other}`]({other}.md)" for other in MODULES if other != name)
    example = "npu_rms_norm" if name == "compat" else "rms_norm"
    text = REFERENCE_HEADER.format(module=module.__name__, example=example, others=others)
    for heading, keys in by_heading.items():
        text += f"\n## {heading}\n\n"
        for key in keys:
            summary, _, _ = (inspect.getdoc(functions[key]) or "").partition("\n\n")
            text += f"- `{key}`: {' '.join(summary.split())}\n"
        text += "\n" + "".join(f"::: {module.__name__}.{key}\n" for key in keys)
    return text


def pages() -> dict[Path, str]:
    """Each file that this script writes, with its text."""
    modules = {"npujax": npujax, "compat": npujax.compat, "reference": npujax.reference}
    reference = {REFERENCE / f"{name}.md": reference_page(name, m) for name, m in modules.items()}
    return {PAGE: page(), STAND_IN_PAGE: stand_in_page(), **reference}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
