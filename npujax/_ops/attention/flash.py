"""Attention by tokamax's flash kernels, which take a span of keys for each query, as we do."""

from typing import Any

import jax

from npujax._core import gpu
from npujax._ops.attention.known import Known
from npujax._ops.attention.libraries import Library, Problem
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import KeySpans

_WIDEST = 256


def _declines(inputs: Inputs, spans: KeySpans, known: Known) -> str | None:
    if reason := gpu.why_no_tokamax(inputs.query.dtype):
        return reason
    if max(inputs.query.shape[3], inputs.value.shape[3]) > _WIDEST:
        return f"takes only heads of at most {_WIDEST}"
    keys = inputs.key.shape[1]
    is_for_keys_alone = spans.mask is None or spans.mask.shape[1:] == (1, 1, keys)
    if not is_for_keys_alone or spans.mask_shift is not None:
        return "is given only a mask that every head and query shares"
    return None


def _mask(problem: Problem) -> Any:
    from npujax._core.tokamax_ops import Mask

    spans = problem.spans
    # Its backward pass skips the blocks that a causal mask hides, and no others.
    is_causal = problem.window.right == 0
    if spans.begin.ndim == 2:  # Each row has its own spans, which its heads share.
        begin, end = spans.begin[:, None], spans.end[:, None]
        return Mask(spans.mask, k_start=begin, k_end=end, is_causal=is_causal)
    if is_causal:
        return Mask(spans.mask, k_start=spans.begin, is_causal=True)
    return Mask(spans.mask, k_start=spans.begin, k_end=spans.end)


def _options(problem: Problem) -> dict[str, Any]:
    return {
        "mask": _mask(problem),
        "logits_scale": problem.scale,
        "logits_soft_cap": problem.soft_cap,
    }


def _forward(problem: Problem) -> Results:
    from npujax._core import tokamax_ops

    arrays = problem.query, problem.key, problem.value
    out, (largest, total) = tokamax_ops.attention(*arrays, **_options(problem))
    return Results(out, largest.swapaxes(1, 2), total.swapaxes(1, 2))


def _backward(problem: Problem, results: Results, dout: jax.Array) -> tuple[jax.Array, ...]:
    from npujax._core import tokamax_ops

    arrays = problem.query, problem.key, problem.value
    statistics = results.largest.swapaxes(1, 2), results.total.swapaxes(1, 2)
    return tokamax_ops.attention_gradients(
        statistics, results.out, dout, *arrays, **_options(problem)
    )


TOKAMAX = Library(_forward, _backward, _declines)
