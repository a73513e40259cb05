"""`python -m npujax --check`: every form that this machine has, against the formula."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.samples import Sample, Size
from npujax._cpu import native
from npujax._dispatch import switch
from npujax._dispatch.decisions import lower_and_record
from npujax._dispatch.switch import Choice
from npujax._ops import in_each_family

_ON_A_CPU = Size("ordinary", 512, 512, jnp.bfloat16), Size("awkward", 251, 77, np.float32)
# The awkward width is one that the GPU's kernels take, in a number of tokens that fills no tile.
_ON_AN_ACCELERATOR = (
    Size("ordinary", 4096, 2048, jnp.bfloat16),
    Size("awkward", 1021, 384, np.float16),
)
_FORMULA = Choice(is_on=False, as_platform="cpu")
_COLUMNS = "{:20}{:10}{:10}{:>9}{:>9}{:>10}  {:10}{}"


class Row(NamedTuple):
    sample: str
    size: Size
    forms: str
    error: float  # The largest in any result, as a share of that result's largest value.
    speedup: float

    @property
    def allowed(self) -> float:
        """Two forms may round a few times each, and may order a float32 sum differently."""
        return max(4 * float(jnp.finfo(self.size.dtype).eps), 1e-4)

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        case = self.sample, self.size.name, np.dtype(self.size.dtype).name
        figures = f"{self.error:.1e}", f"{self.allowed:.1e}", f"{self.speedup:.2f}"
        return _COLUMNS.format(*case, *figures, "ok" if self.agrees else "MISMATCH", self.forms)


def check() -> bool:
    """Prints a table, and returns whether every form agreed with the formula."""
    header = "operator", "size", "dtype", "error", "allowed", "speed-up", "result", "form"
    print(_COLUMNS.format(*header), flush=True)
    rows = []
    for size in _ON_A_CPU if jax.default_backend() == "cpu" else _ON_AN_ACCELERATOR:
        for family in in_each_family("samples"):
            for sample in family.samples(size):
                for row in _rows(sample, size):
                    rows.append(row)
                    print(row, flush=True)
    agreeing = sum(row.agrees for row in rows)
    print(
        f"{agreeing} of {len(rows)} agree with the formula." if rows else "Only formulas run here."
    )
    return agreeing == len(rows)


def _choices() -> list[Choice]:
    if jax.default_backend() != "cpu":
        return [Choice(), Choice(with_mosaic=True), Choice(is_on=False)]
    try:
        return [Choice(name, every_size=True) for name in native.instruction_sets()]
    except native.KernelsMissingError:
        return []


def _rows(sample: Sample, size: Size) -> Iterator[Row]:
    f = _both_passes(sample.f) if sample.has_gradients else sample.f
    with switch.choosing(_FORMULA):
        expected, formulas_seconds = _run(jax.jit(f).lower(*sample.arrays), sample)
    already_run = {"formula"}
    for choice in _choices():
        try:
            with switch.choosing(choice):
                lowered, decisions = lower_and_record(f, *sample.arrays)
            forms = ", ".join(dict.fromkeys(decision.form for decision in decisions))
            if choice.instruction_set and forms != "formula":
                forms += f", {choice.instruction_set}"
            if forms in already_run:
                continue
            already_run.add(forms)
            results, seconds = _run(lowered, sample)
        except Exception as error:  # The table goes on, since it is for a bug report.
            first_line = str(error).partition("\n")[0]
            yield Row(sample.name, size, f"{type(error).__name__}: {first_line}", np.nan, np.nan)
        else:
            errors = jax.tree.leaves(jax.tree.map(_error, results, expected))
            yield Row(sample.name, size, forms, float(np.max(errors)), formulas_seconds / seconds)


def _both_passes(f: Callable[..., Any]) -> Callable[..., Any]:
    def results_and_gradients(*arrays: jax.Array) -> Any:
        results, pull = jax.vjp(f, *arrays)
        # These gradients do not depend on the results, so that one error does not feed another.
        return results, pull(jax.tree.map(_varied_like, results))

    return results_and_gradients


def _varied_like(array: jax.Array) -> jax.Array:
    """From -1 to 1, with a period of 17."""
    places = jnp.arange(array.size, dtype=jnp.int32).reshape(array.shape)
    return ((places % 17 - 8) / 8).astype(array.dtype)


def _run(lowered: Any, sample: Sample) -> tuple[Any, float]:
    """The results, and the seconds of the fastest of three more calls."""
    compiled = lowered.compile()
    results, times = jax.block_until_ready(compiled(*sample.arrays)), []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*sample.arrays))
        times.append(time.perf_counter() - start)
    return results, min(times)


def _error(result: jax.Array, expected: jax.Array) -> float:
    got, exact = np.asarray(result, np.float32), np.asarray(expected, np.float32)
    return float(np.abs(got - exact).max() / (np.abs(exact).max() or 1))
