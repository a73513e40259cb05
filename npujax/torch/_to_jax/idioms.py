"""Finds npujax's operators where a model spells them out, as those of transformers do.

Each function takes the operands of its idiom's last call, and returns those of the operator, or
None. The earlier calls stay on the tape, where they cost nothing unless something reads them.
"""

from typing import Any

import torch
from torch import Tensor

from npujax.torch._to_jax.history import Call, History

_WHOLE = slice(None)


def _in_either_order(call: Call | None) -> list[tuple[Any, Any]]:
    if call is None or len(call.args) != 2 or call.keywords:
        return []
    first, second = call.args
    return [(first, second), (second, first)]


def _are_alike(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _is_last_axis(axis: Any, x: Tensor) -> bool:
    return type(axis) is int and axis in (-1, x.ndim - 1)


def swiglu(history: History, activated: Any, up: Any) -> tuple[Tensor, Tensor] | None:
    """`silu(gate) * up`."""
    silu = history.call_of(activated, "silu")
    if not silu or not _are_alike(activated, up) or up.ndim == 0:
        return None
    history.bypass(silu)
    return silu.args[0], up


def rms_norm(history: History, weight: Any, normalized: Any) -> tuple[Tensor, Tensor, float] | None:
    """`weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon))`, perhaps in float32."""
    rounding = history.call_of(normalized, "cast")
    scaling = history.call_of(rounding.args[0] if rounding else normalized, "mul")
    if not scaling or not isinstance(weight, Tensor) or weight.shape != normalized.shape[-1:]:
        return None
    for wide, factor in _in_either_order(scaling):
        found = _inverse_root_mean_square(history, factor)
        if not found:
            continue
        squared, epsilon, calls = found
        widening = history.call_of(squared, "cast")
        x = widening.args[0] if widening and _are_alike(widening.args[0], normalized) else squared
        is_wide = squared.dtype in (torch.float32, torch.float64)
        is_usable = _are_alike(x, normalized) and weight.dtype == x.dtype and weight.ndim == 1
        if is_wide and is_usable and (wide is squared or wide is x):
            history.bypass(rounding, scaling, *calls, widening if x is not squared else None)
            return x, weight, epsilon
    return None


def _inverse_root_mean_square(history: History, y: Any) -> tuple[Tensor, float, list[Any]] | None:
    """Of what `y` is that, with which epsilon, and the calls that computed it."""
    root = history.call_of(y, "rsqrt")
    total = root and history.call_of(root.args[0], "add")
    for variance, epsilon in _in_either_order(total):
        mean = history.call_of(variance, "mean")
        square = mean and history.call_of(mean.args[0], "pow")
        if not (mean and square and type(epsilon) is float and len(mean.args) == 3):
            continue
        x, exponent = square.args[0], square.args[-1]
        is_square = type(exponent) in (int, float) and exponent == 2
        is_by_row = is_square and _is_last_axis(mean.args[1], x) and mean.args[2] is True
        if is_by_row and mean.result.dtype == x.dtype:
            return x, epsilon, [root, total, mean, square]
    return None


def rotary(history: History, first: Any, second: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    """`x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin`."""
    straight, turned = history.call_of(first, "mul"), history.call_of(second, "mul")
    for rotated, sin in _in_either_order(turned):
        found = _half_rotation(history, rotated)
        for x, cos in _in_either_order(straight) if found else ():
            assert found
            fits = _are_alike(cos, sin) and _are_alike(x, first) and cos.dtype == x.dtype
            if x is found[0] and fits and cos.ndim == x.ndim and cos.shape[-1] == x.shape[-1]:
                history.bypass(straight, turned, *found[1])
                return x, cos, sin
    return None


def _half_rotation(history: History, y: Any) -> tuple[Tensor, list[Any]] | None:
    """Of what `y` is that, and the calls that computed it."""
    joined = history.call_of(y, "cat")
    if not joined or len(joined.args) != 2 or not _is_last_axis(joined.args[1], y):
        return None
    parts, half = joined.args[0], y.shape[-1] // 2
    negation = history.call_of(parts[0], "neg") if len(parts) == 2 else None
    upper = negation and history.call_of(negation.args[0], "__getitem__")
    lower = history.call_of(parts[-1], "__getitem__")
    if not (upper and lower and upper.args[0] is lower.args[0] and _are_alike(lower.args[0], y)):
        return None
    are_halves = _is_index(upper, ..., slice(half, None)) and _is_index(lower, ..., slice(half))
    is_even = y.shape[-1] == 2 * half
    return (lower.args[0], [joined, negation, upper, lower]) if are_halves and is_even else None


def _is_index(call: Call, *expected: Any) -> bool:
    """By their text, since comparing a tensor or a traced number would ask for its value."""
    index = call.args[1]
    is_plain = type(index) is tuple and not any(isinstance(item, Tensor) for item in index)
    return is_plain and repr(index) == repr(expected)


def before_widening(history: History, logits: Tensor) -> Tensor:
    """`x.float().view(...)` as `x.view(...)`, for a loss that widens each value as it reads it."""
    reshaping = history.call_of(logits, "reshape")
    widening = history.call_of(reshaping.args[0] if reshaping else logits, "cast")
    x = widening.args[0] if widening else logits
    is_narrow = x.dtype in (torch.float16, torch.bfloat16) and x.device == logits.device
    if not (widening and is_narrow and widening.result.dtype == logits.dtype == torch.float32):
        return logits
    history.bypass(reshaping, widening)
    return x.reshape(logits.shape)


def without_repeated_heads(history: History, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Each `x[:, :, None, :, :].expand(...).reshape(...)` as `x`, if all repeat their heads so."""
    calls, sources = [], []
    for y in tensors:
        merged = history.call_of(y, "reshape")
        expanded = merged and history.call_of(merged.args[0], "expand")
        split = expanded and history.call_of(expanded.args[0], "__getitem__")
        if not (expanded and split and _is_index(split, _WHOLE, _WHOLE, None, _WHOLE, _WHOLE)):
            return tensors
        x, repeats = split.args[0], expanded.result.shape[2]
        if x.ndim != 4 or expanded.result.shape != (*x.shape[:2], repeats, *x.shape[2:]):
            return tensors
        if y.dtype != x.dtype or y.shape != (len(x), x.shape[1] * repeats, *x.shape[2:]):
            return tensors
        calls += [merged, expanded, split]
        sources.append(x)
    if len({x.shape[1] for x in sources}) > 1:
        return tensors
    history.bypass(*calls)
    return tuple(sources)
