"""The rotary embedding that a model's settings ask for, with the ways to stretch its context."""

import math
from typing import Any, NamedTuple

import numpy as np

Parameters = dict[str, Any]  # A config's `rope_parameters`, as transformers has completed them.

KINDS = "default", "linear", "llama3", "yarn"
ORIGINAL = "original_max_position_embeddings"


class Rope(NamedTuple):
    frequencies: np.ndarray  # In radians for each position.
    amplitude: float = 1.0  # It multiplies both the queries and the keys.


def rope_of(given: Parameters, width: int, context: int) -> Rope:
    subject = "the model's rope_parameters or rope_scaling"
    if any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"{subject} differ by layer, which is implemented only for Gemma")
    if (kind := given["rope_type"]) not in KINDS:
        raise ValueError(f"{subject} are of type {kind!r}, and only {KINDS} are implemented")
    if given.get("partial_rotary_factor", 1) != 1:
        raise ValueError("the model has a partial_rotary_factor, which is not implemented")

    frequencies = float(given["rope_theta"]) ** -(np.arange(0, width, 2) / width)
    if kind == "linear":
        return Rope(frequencies / given["factor"])
    if kind == "llama3":
        return _llama_3(frequencies, given)
    if kind == "yarn":
        return _yarn(frequencies, given, context)
    return Rope(frequencies)


def _llama_3(frequencies: np.ndarray, given: Parameters) -> Rope:
    """It slows the waves that turn only a few times within the original context."""
    turns = given[ORIGINAL] * frequencies / (2 * np.pi)
    bounds = given["low_freq_factor"], given["high_freq_factor"]
    return Rope(frequencies * np.interp(turns, bounds, (1 / given["factor"], 1)))


def _yarn(frequencies: np.ndarray, given: Parameters, context: int) -> Rope:
    """It does that too, blending by the waves' numbers, and makes attention sharper."""
    factor, count = given["factor"] or context / given[ORIGINAL], len(frequencies)

    def wave_with(turns: float) -> float:
        return count * math.log(given[ORIGINAL] / (2 * math.pi * turns), given["rope_theta"])

    first, last = wave_with(given.get("beta_fast") or 32), wave_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    slowed_share = np.clip((np.arange(count) - first) / (last - first or 0.001), 0, 1)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    amplitude = given.get("attention_factor")
    if amplitude is None and given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = sharpening(given["mscale"]) / sharpening(given["mscale_all_dim"])
    stretched = frequencies * (1 - slowed_share + slowed_share / factor)
    return Rope(stretched, sharpening(1) if amplitude is None else amplitude)
