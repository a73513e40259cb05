"""A row of the table of example calls, which each family's `calls.py` adds to.

`python -m npujax --check`, the tests that hold for every operator, the build for a GPU and the
benchmark of small calls all read that table, each at a `Size` of its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

TOKENS = "t"  # In a shape it stands for the number of tokens, which a test may make symbolic.

# From the tokens' numbers, 0 and up, which may be traced.
PerToken = Callable[[Any], Any]


class Size(NamedTuple):
    """The lengths from which a call takes its shapes, and the dtype of its floats."""

    name: str
    dtype: Any
    tokens: int
    width: int
    outputs: int
    heads: int = 4
    key_heads: int = 2
    head_width: int = 64
    value_width: int = 64
    page_rows: int = 16
    streams: int = 4
    groups: int = 5  # At least 3.

    @property
    def even_head_width(self) -> int:
        return self.head_width + self.head_width % 2


TINY = Size("tiny", np.float32, tokens=3, width=5, outputs=4)._replace(
    heads=2, key_heads=1, head_width=3, value_width=2, page_rows=2, streams=2, groups=3
)


@dataclass(frozen=True, eq=False)
class Call:
    """A call of `f`, by keywords. An operator's main row gives most of its optional arrays too.

    Attributes:
        f: An operator, or for a `variant` any function around one.
        shapes: Those of its arrays of floats.
        numbers: The arguments that may be traced. Each is exact in bfloat16.
        options: Its other arguments.
        per_token: Its arrays of integers or booleans that depend on the number of tokens.
        scales: For the arrays whose values must be small.
        positive: The arrays that must not hold a negative number.
        in_float32: The arrays that a model keeps in float32, whatever its activations are.
        updates: Whether its results are the next values of its first arrays.
        has_backward_forms: False if its gradients run as the formula on every machine, and are
            slow, so that `--check` leaves them out.
        is_for_gpus: Whether `--check` leaves it out on a CPU.
        variant: The name of any row but the operator's main one.
    """

    f: Callable[..., Any]
    shapes: Mapping[str, Sequence[int | str]]
    numbers: Mapping[str, float] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    per_token: Mapping[str, PerToken] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    positive: Sequence[str] = ()
    in_float32: Sequence[str] = ()
    updates: bool = False
    has_backward_forms: bool = True
    is_for_gpus: bool = False
    variant: str | None = None

    @property
    def name(self) -> str:
        return self.variant or self.f.__name__

    def __call__(self, *arrays: Any) -> Any:
        """`arrays` are those of `shapes`, and then those of `per_token`."""
        named = dict(zip([*self.shapes, *self.per_token], arrays, strict=True))
        return self.f(**named, **self.numbers, **self.options)

    def float_types(self, size: Size) -> list[jax.ShapeDtypeStruct]:
        types = []
        for name, axes in self.shapes.items():
            shape = [size.tokens if axis == TOKENS else axis for axis in axes]
            dtype = np.float32 if name in self.in_float32 else size.dtype
            types.append(jax.ShapeDtypeStruct(shape, dtype))
        return types

    def integers(self, size: Size) -> list[np.ndarray]:
        tokens = np.arange(size.tokens, dtype=np.int32)
        return [make(tokens) for make in self.per_token.values()]

    def arrays(self, size: Size) -> list[jax.Array]:
        """A float array repeats a block of random numbers, and so is quick to make at any size."""
        random, floats = np.random.default_rng(0), []
        for name, kind in zip(self.shapes, self.float_types(size), strict=True):
            block = random.standard_normal(min(math.prod(kind.shape), 100_003))
            block = self.scales.get(name, 1) * (abs(block) if name in self.positive else block)
            floats.append(np.resize(block.astype(kind.dtype), kind.shape))
        return [jnp.asarray(array) for array in (*floats, *self.integers(size))]


def uneven_lengths(count: int, most: int = 2**31 - 1) -> PerToken:
    """So many lengths, of which the first is 2 and the second 0. They total at most `most`."""

    def lengths(tokens: Any) -> Any:
        is_late = (tokens - 1).clip(0, 1)
        owners = is_late * (2 + (tokens % 101) ** 2 % (count - 2))
        is_owned = owners[:, None] == np.arange(count, dtype=np.int32)[None]
        return (is_owned & (tokens < most)[:, None]).sum(0, dtype=np.int32)

    return lengths
