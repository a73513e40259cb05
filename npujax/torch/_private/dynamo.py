"""`torch.compile`. Its default back end has no hook for a device without a code generator."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from npujax.torch import _signals

_C: Any = torch._C


def run_eagerly(graph: Any, inputs: Any) -> Any:
    """A back end that traces a graph, with its backward pass, and compiles nothing."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def bypass_inductor(is_bypassed: Callable[[Any], bool]) -> None:
    """A graph for which that holds runs eagerly."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    with_inductor = wrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        if is_bypassed(graph):
            return run_eagerly(graph, inputs)
        return with_inductor(self, graph, inputs, **options)

    wrapper.__call__ = compile_graph


def allow_operators_that_return_their_input() -> None:
    """PyTorch warns of one in a compiled graph, but raises where the variable `CI` is set.

    The setting's default is changed, since a value that is assigned holds in one thread only.
    """
    from torch._functorch import config

    setting = vars(config)["_config"].get("error_on_custom_op_aliasing")
    if setting is not None:  # Not every release has it.
        setting.default = False


def hide_from_dynamo(function: Any) -> None:
    """At a graph break Dynamo would compile a Python kernel, and JAX beneath it, as user code.

    `torch.compiler.disable` would do, but takes seconds to import and time at every call.
    """
    frames = _C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, with_callees)


hide_from_dynamo(_signals.uninterrupted)


def break_graphs_at(function: Any) -> None:
    """As `torch.compiler.disable` does, but to the function itself, which others hold already."""
    function._torchdynamo_disable = True
    hide_from_dynamo(function)


def skipped_twin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Another object that does the same, and that Dynamo does not look into."""

    @wraps(function)
    def twin(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    hide_from_dynamo(twin)
    return twin


class Library(torch.library.Library):
    """One whose kernels are hidden from Dynamo, and from signals."""

    def impl(self, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().impl(op_name, _shielded(fn), *args, **kwargs)

    def fallback(self, fn: Any, *args: Any, **kwargs: Any) -> None:
        super().fallback(_shielded(fn), *args, **kwargs)


def _shielded(kernel: Any) -> Any:
    is_a_marker = kernel is torch.library.fallthrough_kernel
    return kernel if is_a_marker else partial(_signals.uninterrupted, kernel)


def example_size(size: Any) -> int:
    """What a symbolic size is in the call being traced. `int(size)` would tie the graph to it."""
    return size if isinstance(size, int) else size.node.hint
