"""Costs that one large call does not show. Each module's `study` gives rows of named times."""

import importlib

from benchmarks.measure import Rows

STUDIES = [
    "transformer",
    "language_model",
    "to_jax",
    "instruction_tuning",
    "flax_model",
    "fused_loss",
    "recurrent",
    "decoding",
    "generation",
    "skipped_work",
    "instruction_sets",
    "not_donated",
    "numpy_out",
    "stand_in",
    "small_calls",
    "compile_leaves",
]


def run_study(name: str, scale: float, rounds: int) -> Rows:
    """Only that one is imported, since several import transformers, which takes seconds."""
    return importlib.import_module(f"{__name__}.{name}").study(scale, rounds)
