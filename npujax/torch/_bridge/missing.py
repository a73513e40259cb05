"""What to say of an operator that the stand-in lacks. `ours` are the names of those that it has."""

import difflib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from npujax.torch import _missing


@cache
def upstream_names() -> frozenset[str]:
    """Those of the operators of `torch_npu` 2.13."""
    return frozenset(Path(__file__).with_name("upstream.txt").read_text().split())


def lacking_operator(ours: Sequence[str], name: str) -> Callable[..., Any]:
    return _missing.function(f"torch_npu.{name}", _message(ours, name))


def no_operator(ours: Sequence[str], name: str) -> AttributeError:
    return _missing.no_attribute("torch_npu", name, _message(ours, name))


def _message(ours: Sequence[str], name: str) -> str:
    lacks = _missing.message(name)
    if name in ours:
        return f"torch.ops.npu has no {name}, which is in torch_npu and in torch.ops.atb"
    if name in upstream_names():
        return (
            f"{lacks}, though Ascend's torch_npu has. The stand-in's operators are"
            f" {', '.join(ours)} and torch.embedding_renorm_"
        )
    similar = difflib.get_close_matches(name, upstream_names(), n=1, cutoff=0.75)
    hint = f" Did you mean {similar[0]}?" if similar else ""
    return f"{lacks}, and Ascend's torch_npu has no such operator.{hint}"
