"""Writes the manual's two generated pages, from the docstrings and the stand-in's descriptions."""

import inspect
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType

import npujax
from npujax import compat
from npujax._ascend import stand_in_operators
from npujax._ascend.common.card import float8_needs_950
from npujax._ascend.common.description import Operator

DOCS = Path(__file__).parent
# The families under each heading. One that is not here gets a heading of its own.
HEADINGS = {
    "Attention": ["attention"],
    "Linear attention": ["recurrent"],
    "Norms, activations and positions": ["norm", "activation", "rotary"],
    "Matrix products and embeddings": ["matmul", "renorm"],
    "Losses": ["loss"],
    "Experts": ["moe"],
    "Adam": ["adam"],
    "Generating text": ["kv_cache", "sparse", "sampling"],
    "Quantization": ["quantization"],
    "Hyper-connections": ["mhc"],
}
NOTICE = "<!-- Written by docs/list_operators.py. Change the docstrings, and run it. -->"
ASCEND_OPENING = f"""# Ascend's operators

{NOTICE}

Each of these is in [`npujax.compat`](porting.md) with Ascend's signature, and in
[the stand-in](torch.md). A mode that is not implemented raises a `NotImplementedError` that names
it. An empty list stands for None.

`compat` accepts more than a card does. The last column says what a card accepts, and the stand-in
raises a `RuntimeError` for any other call. Where real callers break a limit in Ascend's manual, the
column says that it is not enforced.
"""
ASCEND_COLUMNS = "| operator | in JAX | not implemented | on a card |\n|---|---|---|---|\n"
REFERENCE_OPENING = f"""# Reference

{NOTICE}

In the repository this page has only a line for each function of `npujax`. The arguments, and the
other modules, are in the site that `make docs` builds. They are also in Python's `help`, as in
`help(npujax.rms_norm)`.
"""
OTHER_MODULES = "optim", "nnx", "compat", "torch", "reference"


def on_one_line(documented: object) -> str:
    docstring = inspect.getdoc(documented)
    assert docstring, f"{documented} needs a docstring, for the manual"
    return " ".join(docstring.split())


def by_heading(module: ModuleType) -> dict[str, list[str]]:
    """The names of its public functions."""
    heading_of = {family: name for name, families in HEADINGS.items() for family in families}
    names: dict[str, list[str]] = defaultdict(list, {heading: [] for heading in HEADINGS})
    for name in sorted(module.__all__, key=lambda name: name.lstrip("_").removeprefix("npu_")):
        if callable(function := getattr(module, name)):
            _, package, family, *_ = function.__module__.split(".")
            is_an_operator = package in ("_ops", "_ascend")
            names[heading_of.get(family, family.title()) if is_an_operator else "Tools"].append(
                name
            )
    return names


def limits_of(operator: Operator) -> str:
    sentences = [on_one_line(operator.card.limits)] if operator.card.limits else []
    if operator.schema.out_names:
        sentences.append("It needs `out=`.")
    if operator.card.needs_950 is float8_needs_950:
        sentences.append("Float8 warns before the 950.")
    if operator.autograd.differentiable == 0:
        sentences.append("It has no backward pass.")
    return " ".join(sentences)


def row(operator: Operator) -> str:
    text = on_one_line(operator.function)
    (jax_form,) = re.findall(r"In JAX: (.*?`(?: for `\w+`)?)\. ", text)
    lacking = re.search(r"NotImplementedError: (.*) Examples:", text)
    cells = f"`{operator.name}`", jax_form, lacking[1] if lacking else "", limits_of(operator)
    return f"| {' | '.join(cells)} |\n"


def ascend_page() -> str:
    text, operators = ASCEND_OPENING, stand_in_operators()
    for heading, names in by_heading(compat).items():
        text += f"\n## {heading}\n\n{ASCEND_COLUMNS}"
        text += "".join(row(operators[name]) for name in names)
    return text


def reference_page() -> str:
    text = REFERENCE_OPENING
    for heading, names in by_heading(npujax).items():
        text += f"\n## {heading}\n\n"
        for name in names:
            summary, _, _ = (inspect.getdoc(getattr(npujax, name)) or "").partition("\n\n")
            text += f"- `{name}`: {' '.join(summary.split())}\n"
        text += "\n" + "".join(f"::: npujax.{name}\n" for name in names)
    for module in OTHER_MODULES:
        text += f"\n## `npujax.{module}`\n\n::: npujax.{module}\n"
        text += "    options: {show_root_heading: false, show_root_toc_entry: false}\n"
    return text


def pages() -> dict[Path, str]:
    """Each file that this script writes, with its text."""
    return {DOCS / "operators.md": ascend_page(), DOCS / "reference.md": reference_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
