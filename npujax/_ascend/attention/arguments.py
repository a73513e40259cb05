"""The arguments of Ascend's four fused attention operators, under one set of names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax

from npujax._ascend.common.out import Tensor, require_one_device
from npujax._core.checks import Number

# The backward operators and the first version have other names for these.
_RENAMED = {"scale_value": "scale", "pre_tockens": "pre_tokens", "next_tockens": "next_tokens"}
_WITHOUT_EFFECT = "inner_precise", "gen_mask_parallel", "sync", "softmax_in", "numels"


class TrueSizes(NamedTuple):
    """Those of arrays that the stand-in has padded."""

    batch: int
    queries: int
    keys: int


@dataclass(frozen=True)
class FusionArguments:
    """`operators.py` describes each. They have not been checked."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None
    padding_mask: None
    atten_mask: Tensor | None
    scale: Number
    keep_prob: float
    pre_tokens: int
    next_tokens: int
    prefix: None
    actual_seq_qlen: Sequence[int] | None
    actual_seq_kvlen: Sequence[int] | None
    sparse_mode: int
    softmax_layout: str
    sink: Tensor | None
    seed: int
    offset: int

    # Only the forward operators have this.
    dropout_mask: Tensor | None = None

    # Only the backward operators have these.
    dy: Tensor | None = None
    attention_in: Tensor | None = None
    softmax_max: Tensor | None = None
    softmax_sum: Tensor | None = None

    # Only the second version has these.
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    pse_type: int = 1
    q_start_idx: None = None
    kv_start_idx: None = None

    true_sizes: TrueSizes | None = None
    has_traced_seed: bool = False  # A module that `to_jax` traces draws it from a key.
    callers_names: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_one_device(*vars(self).values())

    @classmethod
    def from_names(cls, named: Mapping[str, Any]) -> Self:
        """For the stand-in, which has the arguments of any of the four by that one's own names."""
        with_effect = {name: value for name, value in named.items() if name not in _WITHOUT_EFFECT}
        fields = {_RENAMED.get(name, name): value for name, value in with_effect.items()}
        callers_names = {ours: theirs for theirs, ours in _RENAMED.items() if theirs in named}
        has_traced_seed = isinstance(fields["seed"], jax.Array)
        return cls(**fields, has_traced_seed=has_traced_seed, callers_names=callers_names)

    def name_of(self, field_name: str) -> str:
        """What the caller calls that field, for an error's message."""
        return self.callers_names.get(field_name, field_name)
