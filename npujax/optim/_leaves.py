"""The leaves of an optimizer's trees, and the options that each leaf has a value of its own for."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from npujax._core import checks
from npujax._core.checks import Scalar


class Gradients:
    """The checked gradients, whose structure every other tree must have. `name` is their own."""

    def __init__(self, grads: Any, name: str) -> None:
        entries, structure = jax.tree.flatten_with_path(grads, is_leaf=lambda g: g is None)
        self.structure: Any = structure
        self.name = name
        self.paths = [path for path, _ in entries]
        self.leaves = [None if g is None else checked_leaf(name, path, g) for path, g in entries]

    def leaves_of(self, name: str, other: Any) -> list[Any]:
        try:
            return self.structure.flatten_up_to(other)
        except ValueError as error:
            message = f"{name} must have the tree structure of {self.name}: {error}"
            raise ValueError(message) from None

    def unflatten(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self.structure, leaves)

    def decay_flags(self, mask: Any, params: Any) -> list[bool]:
        """For each leaf, whether it decays."""
        if mask is None:
            return [True] * len(self.leaves)
        return self._spread("mask", mask, "booleans", checks.flag, params)

    def rate_scales(self, lr_scale: Any, params: Any) -> list[Scalar]:
        """For each leaf, the factor of its learning rate."""
        if lr_scale is None:
            return [1.0] * len(self.leaves)
        return self._spread("lr_scale", lr_scale, "numbers", _checked_scale, params)

    def _spread(
        self, name: str, option: Any, kind: str, check: Callable[[str, Any], Any], params: Any
    ) -> list[Any]:
        """`option` is a prefix of the tree of `params`, or a function from that tree to one."""
        # A model that is itself such a tree may be callable, and is no function.
        is_function = callable(option) and all(map(callable, jax.tree.leaves(option)))
        prefix = jax.tree.map(lambda v: check(name, v), option(params) if is_function else option)
        if type(prefix) is dict and isinstance(params, Mapping) and not isinstance(params, dict):
            prefix = type(params)(prefix)  # type: ignore[call-arg]  # As for Flax's `State`.
        try:
            whole = jax.tree.broadcast(prefix, params)
        except ValueError as error:
            raise ValueError(f"{name} must be a tree of {kind} that fits params: {error}") from None
        return self.leaves_of("params", whole)


def checked_leaf(name: str, path: Any, leaf: Any) -> Any:
    """As everywhere in optax, a Python float may stand for a 0-d array."""
    leaf = np.asarray(leaf) if isinstance(leaf, float) else leaf
    checks.floats(**{name + jax.tree_util.keystr(path): leaf})
    return leaf


def _checked_scale(name: str, value: Any) -> Scalar:
    scale = checks.number(name, value)
    rule = f"{name} must hold finite numbers of at least 0"
    return checks.require(scale, lambda scale: (scale >= 0) & (scale < math.inf), rule)


def is_part_of_a_tree(tree: Any) -> bool:
    """Whether a wrapper such as `optax.multi_transform` has hidden some of its leaves."""

    def is_hidden(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    return any(map(is_hidden, jax.tree.leaves(tree, is_leaf=is_hidden)))
