"""`torchair`'s back end for `torch.compile`, and what MindSpeed imports.

The stand-in builds no graph for a card. Each of Dynamo's graphs runs as a JAX program.
"""

from collections.abc import Callable
from typing import Any

from npujax.torch import _missing, _private

from . import ge
from .configs.compiler_config import CompilerConfig


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: Any = None
) -> Callable[..., Any]:
    """It is `backend="npujax"`. Of the settings, only `debug.run_eagerly` has an effect."""
    from npujax.torch._to_jax.backend import compile_graph

    if not isinstance(compiler_config, CompilerConfig | None):
        kind = type(compiler_config).__name__
        raise TypeError(f"compiler_config must be a CompilerConfig, got {kind}")
    if compiler_config and compiler_config.debug.run_eagerly is True:
        return _private.dynamo.run_eagerly
    return compile_graph


def register_replacement(
    search_fn: Any, replace_fn: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> None:
    """It would have a card's compiler fuse a pattern. Here the pattern runs as it is written."""


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[Any], Any]:
    """A decorator. The converter is never called."""
    return lambda converter: converter


__getattr__ = _missing.module_getattr(__name__)
