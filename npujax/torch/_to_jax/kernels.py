"""PyTorch's functions that npujax has an operator for, each taken whole before autograd sees it.

Each returns `NotImplemented` for a call that the operator does not take.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import npujax
from npujax._ops.matmul import grouped
from npujax.torch._private.operators import tree_map_only
from npujax.torch._to_jax import idioms
from npujax.torch._to_jax.history import History
from npujax.torch._to_jax.recorder import Recorder
from npujax.torch._to_jax.tape import Layout

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class _InJax(torch.autograd.Function):
    """`f(*tensors)`, whose gradients are JAX's.

    What `jax.vjp` keeps is the value of one saved tensor. So it lives as long as autograd needs it,
    and a checkpoint drops it and computes it again.
    """

    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, name: str, f: Any, like: list[Tensor], *tensors: Tensor
    ) -> Tensor:
        """`like` holds a tensor like the result, and one for the pullback if that is wanted."""
        tape, moving = recorder.tape, [i for i, t in enumerate(tensors) if t.requires_grad]

        def with_pullback(*arrays: jax.Array) -> Any:
            def of_moving(*moved: jax.Array) -> jax.Array:
                by_place = dict(zip(moving, moved, strict=True))
                return f(*(by_place.get(i, array) for i, array in enumerate(arrays)))

            return jax.vjp(of_moving, *(arrays[i] for i in moving))

        with recorder.paused():
            operands, out = list(map(tape.value_of, tensors)), Layout.of(like[0]).out
            if len(like) == 1:
                values = tape.add(name, lambda *arrays: [f(*arrays)], operands, [out])
            else:
                values = tape.add(name, with_pullback, operands, [out, None])
            result, *pullback = map(tape.new_tensor, values, like)
            ctx.shapes = {i: (tensors[i].shape, tensors[i].dtype) for i in moving}
        ctx.recorder, ctx.label, ctx.count = recorder, name, len(tensors)
        ctx.save_for_backward(*pullback)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (pullback,), tape = ctx.saved_tensors, ctx.recorder.tape
        ctx.recorder.before_operator()
        with ctx.recorder.paused():
            likes = [grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.shapes.values()]
            outs = [Layout.of(like).out for like in likes]
            operands = tape.value_of(pullback), tape.value_of(grad)
            values = tape.add(f"{ctx.label} backward", lambda pull, g: pull(g), operands, outs)
            grads = dict(zip(ctx.shapes, ctx.recorder.holding(likes, values), strict=True))
        return None, None, None, None, *map(grads.get, range(ctx.count))


class Kernels:
    """`has_backward` says whether a backward pass may follow."""

    def __init__(self, recorder: Recorder, history: History, has_backward: bool) -> None:
        self._recorder, self._history, self._has_backward = recorder, history, has_backward
        self._by_function: dict[Any, Callable[..., Any]] = {
            F.linear: self.linear,
            F.scaled_dot_product_attention: self.attention,
            F.cross_entropy: self.cross_entropy,
            F.rms_norm: self.rms_norm,
            torch.rms_norm: self.rms_norm,
        }

    def for_call(self, f: Any, name: str) -> Callable[..., Any] | None:
        """`name` is `history.py`'s for `f`."""
        if name.partition(".")[0] in ("_grouped_mm", "grouped_mm_fallback"):
            return self.grouped_product
        if name in ("mul", "add"):
            return partial(self._end_of_idiom, f, name)
        return self._by_function.get(f)

    def _end_of_idiom(self, f: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        is_on_floats = all(isinstance(x, Tensor) and x.dtype in _FLOATS and x.numel() for x in args)
        if len(args) != 2 or kwargs or not is_on_floats:
            return NotImplemented
        history = self._history
        for pair in args, args[::-1]:
            if name == "add" and (turn := idioms.rotary(history, *pair)):
                is_by_token = turn[0].ndim == 4 and turn[0].stride(1) < turn[0].stride(2)
                rotate = _rotary_by_token if is_by_token else npujax.rotary_mul
                return self._in_jax("rotary_mul", rotate, self._result_of(f, *args), *turn)
            if name == "mul" and (halves := idioms.swiglu(history, *pair)):
                return self._in_jax("swiglu", _swiglu, self._result_of(f, *args), *halves)
            if name == "mul" and (norm := idioms.rms_norm(history, *pair)):
                x, weight, epsilon = norm
                normalize = partial(npujax.rms_norm, epsilon=epsilon)
                return self._in_jax("rms_norm", normalize, self._result_of(f, *args), x, weight)
        return NotImplemented

    def _in_jax(self, name: str, f: Any, like: Tensor, *tensors: Tensor) -> Tensor:
        self._recorder.before_operator()
        likes = [like]
        if self._has_backward and torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            with self._recorder.paused():
                likes.append(like.new_empty(0))
        return _InJax.apply(self._recorder, name, f, likes, *tensors)

    def _result_of(self, f: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """A tensor like PyTorch's own result, once PyTorch has checked the arguments."""
        tape = self._recorder.tape
        with self._recorder.paused(), torch.no_grad():
            args, kwargs = tree_map_only(Tensor, lambda t: tape.as_fake(t).detach(), (args, kwargs))
            return f(*args, **kwargs)

    def _cast(self, like: Tensor, *tensors: Tensor) -> Sequence[Tensor] | None:
        """In the result's dtype, which only autocast may change. None if they are not."""
        if torch.is_autocast_enabled(like.device.type):
            tensors = tuple(tensor.to(like.dtype) for tensor in tensors)
        are_alike = like.dtype in _FLOATS and all(tensor.dtype == like.dtype for tensor in tensors)
        return tensors if are_alike and all(tensor.numel() for tensor in tensors) else None

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        like = self._result_of(F.linear, input, weight, bias)
        tensors = self._cast(like, input, weight, *([] if bias is None else [bias]))
        if not tensors or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return NotImplemented
        return self._in_jax("linear", npujax.linear, like, *tensors)

    def rms_norm(
        self, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: Any = None
    ) -> Any:
        like = self._result_of(F.rms_norm, input, normalized_shape, weight, eps)
        if like.dtype != input.dtype or like.dtype not in _FLOATS or not input.numel():
            return NotImplemented
        if eps is None:
            eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
        weight = input.new_ones(normalized_shape) if weight is None else weight
        return self._in_jax("rms_norm", partial(npujax.rms_norm, epsilon=eps), like, input, weight)

    def cross_entropy(self, input: Tensor, target: Tensor, **options: Any) -> Any:
        has_old_options = options["size_average"] is not None or options["reduce"] is not None
        if has_old_options or target.dtype not in (torch.int64, torch.int32) or not input.numel():
            return NotImplemented
        weights = [] if options["weight"] is None else [options["weight"]]
        like = self._result_of(F.cross_entropy, input, target.long(), **options)
        if input.dtype not in _FLOATS or any(weight.requires_grad for weight in weights):
            return NotImplemented
        settings = {
            name: options[name] for name in ("ignore_index", "label_smoothing", "reduction")
        }

        def loss(logits: jax.Array, labels: jax.Array, weight: Any = None) -> jax.Array:
            classes_last = jnp.moveaxis(logits, min(1, logits.ndim - 1), -1)
            labels = labels.reshape(classes_last.shape[:-1])
            losses = npujax.cross_entropy(classes_last, labels, weight=weight, **settings)
            return losses.astype(dtype).reshape(shape)

        shape, dtype = Layout.of(like).out
        logits = idioms.before_widening(self._history, input)
        labels = target.clamp(-(2**31), 2**31 - 1).int()
        return self._in_jax("cross_entropy", loss, like, logits, labels, *weights)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        like = self._result_of(F.scaled_dot_product_attention, *arguments, **options)
        key, value = idioms.without_repeated_heads(self._history, key, value)
        tensors = self._cast(like, query, key, value)
        if not tensors or dropout_p >= 1 or (is_causal and attn_mask is not None):
            return NotImplemented
        query, key, value = (_with_four_axes(t, like.shape[:-3]) for t in tensors)
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
            return NotImplemented
        extras = {}
        if attn_mask is not None and self._is_causal(attn_mask, query.shape[2], key.shape[2]):
            is_causal = True
        elif attn_mask is not None:
            batch = like.shape[:-3] if attn_mask.ndim > 3 and like.ndim > 4 else None
            extras["mask" if attn_mask.dtype == torch.bool else "bias"] = _with_four_axes(
                attn_mask, batch
            )
        if dropout_p:
            with self._recorder.paused():
                drawn = self._recorder.next_key()
                extras["dropout_key"] = self._recorder.tape.new_tensor(drawn, like.new_empty(0))
        settings: dict[str, Any] = {
            "scale": options.get("scale"),
            "is_causal": is_causal,
            "dropout_rate": dropout_p,
        }
        names, shape = list(extras), tuple(like.shape)

        def attend(*arrays: jax.Array) -> jax.Array:
            query, key, value = (array.swapaxes(1, 2) for array in arrays[:3])
            named: dict[str, Any] = dict(zip(names, arrays[3:], strict=True))
            by_token = npujax.attention(query, key, value, **named, **settings)
            return by_token.swapaxes(1, 2).reshape(shape)

        return self._in_jax("attention", attend, like, query, key, value, *extras.values())

    def _is_causal(self, mask: Tensor, queries: int, keys: int) -> bool:
        """While it is traced, transformers spells out a mask that it would otherwise leave out."""
        tape = self._recorder.tape
        with self._recorder.paused():
            if mask.shape[-2:] != (queries, keys) or not tape.is_constant(mask):
                return False
            array = tape.evaluated(tape.value_of(mask))
        sees = np.tri(queries, keys, dtype=bool)
        if array.dtype == bool:
            return bool(np.all(array == sees))
        return bool(np.all(np.where(sees, array == 0, array <= jnp.finfo(array.dtype).min)))

    def grouped_product(
        self, input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
    ) -> Any:
        """`offs` has the end of each group of rows."""
        is_by_rows = input.ndim == 2 and mat2.ndim == 3 and offs is not None
        is_plain = bias is None and mat2.dtype == input.dtype and out_dtype in (None, input.dtype)
        if not (is_by_rows and is_plain):
            return NotImplemented
        if mat2.shape[:2] != (len(offs), input.shape[1]) or input.dtype not in _FLOATS:
            return NotImplemented
        like = self._result_of(Tensor.new_empty, input, (len(input), mat2.shape[2]))
        is_transposed = mat2.stride(1) < mat2.stride(2)

        def product(rows: jax.Array, weights: jax.Array, ends: jax.Array) -> jax.Array:
            sizes = jnp.diff(ends, prepend=np.zeros(1, ends.dtype))
            if is_transposed:  # XLA then cancels the two transposes.
                return grouped.by_transposes(rows, weights.mT, sizes)
            return npujax.grouped_matmul(rows, weights, sizes)

        return self._in_jax("grouped_matmul", product, like, input, mat2, offs.int())


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return npujax.swiglu((gate, up))


def _rotary_by_token(*arrays: jax.Array) -> jax.Array:
    """For `[batch, heads, tokens, width]` that lie with the tokens first, and so are not copied."""
    return npujax.rotary_mul(*(array.swapaxes(1, 2) for array in arrays)).swapaxes(1, 2)


def _with_four_axes(x: Tensor, batch: Sequence[int] | None) -> Tensor:
    """`[batch, heads, rows, columns]`. If `batch` is given, the first axes are made that."""
    x = x[(None,) * max(4 - x.ndim, 0)]
    if batch:
        x = x.expand(*batch, *x.shape[-3:])
    return x.flatten(0, -4)
