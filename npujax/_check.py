"""`python -m npujax --check`: every form that this machine has, against the formula."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.calls import Call, Size
from npujax._cpu import native
from npujax._dispatch import switch
from npujax._dispatch.decisions import lower_and_record
from npujax._dispatch.switch import Choice
from npujax._ops import example_calls

_ON_A_CPU = (
    Size("ordinary", jnp.bfloat16, tokens=512, width=512, outputs=256),
    Size("awkward", np.float32, tokens=251, width=77, outputs=38),
)
# The awkward widths are ones that the GPU's kernels take, in a number of tokens that fills no tile.
_ON_AN_ACCELERATOR = (
    Size("ordinary", jnp.bfloat16, tokens=4096, width=2048, outputs=1024),
    Size("awkward", np.float16, tokens=1021, width=384, outputs=192),
)
_FORMULA = Choice(is_on=False, as_platform="cpu")
_COLUMNS = "{:27}{:10}{:10}{:>9}{:>9}{:>10}  {:10}{}"


class Row(NamedTuple):
    call: str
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
        case = self.call, self.size.name, np.dtype(self.size.dtype).name
        figures = f"{self.error:.1e}", f"{self.allowed:.1e}", f"{self.speedup:.2f}"
        return _COLUMNS.format(*case, *figures, "ok" if self.agrees else "MISMATCH", self.forms)


def check() -> bool:
    """Prints a table, and returns whether every form agreed with the formula."""
    header = "operator", "size", "dtype", "error", "allowed", "speed-up", "result", "form"
    print(_COLUMNS.format(*header), flush=True)
    rows, is_on_a_cpu = [], jax.default_backend() == "cpu"
    for size in _ON_A_CPU if is_on_a_cpu else _ON_AN_ACCELERATOR:
        for call in example_calls(size).values():
            if call.is_for_gpus and is_on_a_cpu:
                continue
            for row in _rows(call, size):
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


def _rows(call: Call, size: Size) -> Iterator[Row]:
    f, arrays = with_gradients(call), call.arrays(size)

    @cache  # Only a call that has another form needs it.
    def run_formula() -> tuple[Any, float]:
        with switch.choosing(_FORMULA):
            return _run(jax.jit(f).lower(*arrays), arrays)

    already_run = {"formula"}
    for choice in _choices():
        try:
            with switch.choosing(choice):
                lowered, decisions = lower_and_record(f, *arrays)
            forms = ", ".join(dict.fromkeys(decision.form for decision in decisions))
            if choice.instruction_set and forms != "formula":
                forms += f", {choice.instruction_set}"
            if forms in already_run:
                continue
            already_run.add(forms)
            results, seconds = _run(lowered, arrays)
        except Exception as error:  # The table goes on, since it is for a bug report.
            first_line = str(error).partition("\n")[0]
            yield Row(call.name, size, f"{type(error).__name__}: {first_line}", np.nan, np.nan)
        else:
            expected, formulas_seconds = run_formula()
            errors = jax.tree.leaves(jax.tree.map(_error, results, expected))
            yield Row(call.name, size, forms, float(np.max(errors)), formulas_seconds / seconds)


def with_gradients(call: Call) -> Callable[..., Any]:
    """Its results and, where a backward pass is worth checking, the gradients of its floats."""
    count = len(call.shapes)

    def results_and_gradients(*arrays: jax.Array) -> Any:
        def float_results(*floats: jax.Array) -> tuple[list[jax.Array], Any]:
            results = jax.tree.leaves(call(*floats, *arrays[count:]))
            return [a for a in results if jnp.issubdtype(a.dtype, jnp.floating)], results

        floats, pull, results = jax.vjp(float_results, *arrays[:count], has_aux=True)
        # These gradients do not depend on the results, so that one error does not feed another.
        return results, pull([_varied_like(result) for result in floats])

    return results_and_gradients if call.has_backward_forms and not call.updates else call.__call__


def _varied_like(array: jax.Array) -> jax.Array:
    """From -1 to 1, with a period of 17."""
    places = jnp.arange(array.size, dtype=jnp.int32).reshape(array.shape)
    return ((places % 17 - 8) / 8).astype(array.dtype)


def _run(lowered: Any, arrays: list[jax.Array]) -> tuple[Any, float]:
    """The results, and the seconds of the fastest of three more calls."""
    compiled = lowered.compile()
    results, times = jax.block_until_ready(compiled(*arrays)), []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arrays))
        times.append(time.perf_counter() - start)
    return results, min(times)


def _error(result: jax.Array, expected: jax.Array) -> float:
    got, exact = np.asarray(result, np.float32), np.asarray(expected, np.float32)
    return float(np.abs(got - exact).max() / (np.abs(exact).max() or 1))
