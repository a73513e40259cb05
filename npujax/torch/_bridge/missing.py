"""What to say of a name that the stand-in lacks."""

import difflib
from functools import cache
from pathlib import Path

from npujax.torch._bridge.call import NAMES


@cache
def upstream_names() -> frozenset[str]:
    """Those of the operators of `torch_npu` 2.13."""
    return frozenset(Path(__file__).with_name("upstream.txt").read_text().split())


def message(name: str) -> str:
    if name in upstream_names():
        return (
            f"the npujax stand-in has no {name}, though Ascend's torch_npu has. The stand-in's"
            f" operators are {', '.join(NAMES)} and torch.embedding_renorm_"
        )
    similar = difflib.get_close_matches(name, upstream_names(), n=1, cutoff=0.75)
    hint = f" Did you mean {similar[0]}?" if similar else ""
    return f"the npujax stand-in has no {name}, and Ascend's torch_npu has no such operator.{hint}"
