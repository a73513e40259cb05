"""Thins the slow tests that have three or more parameters, so that each pair of values is left."""

from collections import defaultdict
from itertools import combinations


def redundant(items):
    """Quick tests all stay, and so do those of a kernel's edges, where three values do interact."""
    by_function = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("edges"):
            by_function[item.function].append(item)
    dropped = set()
    for variants in by_function.values():
        if len(variants[0].callspec.params) >= 3:
            dropped |= set(variants) - _covering(variants)
    return dropped


def _covering(variants):
    """The quick ones, and then always the one that adds the most pairs."""
    pairs = {item: _pairs_of(item) for item in variants}
    kept = {item for item in variants if not item.get_closest_marker("slow")}
    missing = set().union(*pairs.values()).difference(*(pairs[item] for item in kept))
    while missing:
        best = max(variants, key=lambda item: len(pairs[item] & missing))
        kept.add(best)
        missing -= pairs[best]
    return kept


def _pairs_of(item):
    values = [(name, _identity(value)) for name, value in item.callspec.params.items()]
    return set(combinations(values, 2))


def _identity(value):
    return value if isinstance(value, str | int | None) else id(value)
