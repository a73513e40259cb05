"""Attention by tokamax's flash kernels, which take a span of keys for each query, as we do."""

from functools import partial
from typing import Any

import jax

from npujax._core.alignment import padded_to_multiple
from npujax._dispatch import gpu
from npujax._ops.attention.gpu_adapter import Library, Problem
from npujax._ops.attention.gpu_batches import mapped_alike
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import KeySpans

_WIDEST = 256
# Its backward kernel reads whole tiles of queries and keys, and divides by every row's total.
_TILE = 128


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


def _padded(array: jax.Array, axis: int, fill: float = 0) -> jax.Array:
    return padded_to_multiple(array, axis, _TILE, fill)


def _mask(problem: Problem) -> Any:
    spans, window = problem.spans, problem.window
    keys_mask = None if spans.mask is None else _padded(spans.mask, 3, False)
    begin, end = (_padded(bound, -1) for bound in (spans.begin, spans.end))
    if begin.ndim == 2:  # Each row has its own spans, which its heads share.
        begin, end = begin[:, None], end[:, None]
    # Its backward pass skips blocks only for a causal mask with no `k_end`. Its forward pass then
    # hangs on a span that starts past the diagonal, and a query past the last key sees padding.
    diagonal_is_the_end = (
        window.right == 0
        and (window.left is None or window.left >= 0)
        and spans.begin.ndim == 1
        and problem.query.shape[1] <= problem.key.shape[1]
    )
    mask = partial(gpu.tokamax_ops().Mask, keys_mask, k_start=begin)
    return mask(is_causal=True) if diagonal_is_the_end else mask(k_end=end)


def _options(problem: Problem) -> dict[str, Any]:
    return {
        "mask": _mask(problem),
        "logits_scale": problem.scale,
        "logits_soft_cap": problem.soft_cap,
    }


def _forward(problem: Problem) -> Results:
    arrays, _ = mapped_alike([problem.query, problem.key, problem.value])
    padded = [_padded(array, 1) for array in arrays]
    out, (largest, total) = gpu.tokamax_ops().attention(*padded, **_options(problem))
    results = Results(out, largest.swapaxes(1, 2), total.swapaxes(1, 2))
    return jax.tree.map(lambda array: array[:, : problem.query.shape[1]], results)


def _backward(problem: Problem, results: Results, dout: jax.Array) -> tuple[jax.Array, ...]:
    arrays = [problem.query, problem.key, problem.value]
    (*arrays, results, dout), _ = mapped_alike([*arrays, results, dout])
    largest, total = _padded(results.largest, 1), _padded(results.total, 1, fill=1)
    statistics = largest.swapaxes(1, 2), total.swapaxes(1, 2)
    padded = [_padded(array, 1) for array in (results.out, dout, *arrays)]
    gradients = gpu.tokamax_ops().attention_gradients(statistics, *padded, **_options(problem))
    return tuple(g[:, : array.shape[1]] for g, array in zip(gradients, arrays, strict=True))


TOKAMAX = Library(_forward, _backward, _declines)
