"""The passes, each with its call of a kernel in `cpu`, and with the GPU's libraries."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, Form, cpu_kernel, for_accelerators, gpu_library
from npujax._dispatch.passes import Pass
from npujax._ops.attention import formula, gpu_adapter
from npujax._ops.attention.blocks import FOR_ACCELERATORS
from npujax._ops.attention.cudnn import CUDNN
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Gradients, Inputs, Results, logits_shape
from npujax._ops.attention.spans import KeySpans
from npujax._ops.attention.tokamax import TOKAMAX


class Pages(NamedTuple):
    """Where the keys of packed sequences lie, if `key` and `value` are paged caches."""

    table: jax.Array
    first_keys: jax.Array  # The number by which the spans know each sequence's first key.


def _arrays(inputs: Inputs, spans: KeySpans, pages: Pages | None = None) -> dict[str, Any]:
    arrays = inputs._asdict()
    names = "begin", "end", "mask", "mask_shift", "bad_queries"
    arrays |= {name: getattr(spans, name) for name in names}
    arrays |= {"table": None, "first_keys": None} if pages is None else pages._asdict()
    if stream := spans.stream:
        arrays |= {"stream_key": stream.key, "threshold": stream.threshold}
        arrays |= {"keep_prob": stream.keep_prob}
        arrays |= {"head_stride": spans.head_stride, "place": spans.place}
    else:
        arrays |= dict.fromkeys(["stream_key", "head_stride", "place"])
    return arrays


def _numbers(
    inputs: Inputs, spans: KeySpans, known: Known, pages: Pages | None = None
) -> dict[str, Any]:
    batch, queries, heads, width = inputs.query.shape
    _, keys, key_heads, value_width = inputs.value.shape
    sizes = {"batch": batch, "queries": queries, "heads": heads, "width": width}
    if pages is not None:
        sizes["page_size"] = keys
        keys *= pages.table.size
    sizes |= {"keys": keys, "key_heads": key_heads, "value_width": value_width}
    for name, array in (("bias", inputs.bias), ("mask", spans.mask)):
        shape = (1, 1, 1, keys) if array is None else array.shape
        sizes |= {f"{name}_{axis}": size for axis, size in enumerate(shape)}
    return sizes | {"soft_cap": known.soft_cap or 0}


def forward_kernel(
    run: Run,
    inputs: Inputs,
    spans: KeySpans,
    *,
    known: Known,
    keeps_lost: bool,
    pages: Pages | None = None,
) -> Results:
    per_query = ShapeDtypeStruct(inputs.query.shape[:3], inputs.scale.dtype)
    out = ShapeDtypeStruct((*per_query.shape, inputs.value.shape[3]), inputs.query.dtype)
    lost = out if keeps_lost else None
    results = {"out": out, "largest": per_query, "total": per_query, "lost": lost}
    arrays, numbers = _arrays(inputs, spans, pages), _numbers(inputs, spans, known, pages)
    return Results(*run("attention_forward", inputs=arrays, results=results, **numbers))


def _backward_kernel(
    run: Run,
    inputs: Inputs,
    spans: KeySpans,
    results: Results,
    dout: jax.Array,
    dlse: jax.Array | None,
    *,
    known: Known,
    wants_dlogits: bool,
) -> Gradients:
    dlse = jnp.zeros_like(results.total) if dlse is None else dlse
    logits = ShapeDtypeStruct(logits_shape(inputs.query, inputs.key), dlse.dtype)
    reuses_lost = results.lost is not None and results.lost.shape == inputs.query.shape
    gradients = {
        "dquery": None if reuses_lost else inputs.query,
        "dkey": inputs.key,
        "dvalue": inputs.value,
        "dlogits": logits if wants_dlogits else None,
        "dscale": dlse,
        "mean_dweight": dlse,
    }
    arrays = _arrays(inputs, spans) | results._asdict()
    arrays |= {"dout": dout, "dlse": dlse, "bad_keys": spans.bad_keys}
    numbers = _numbers(inputs, spans, known)
    updates = {"lost": arrays.pop("lost")} if reuses_lost else {}
    computed = run(
        "attention_backward", inputs=arrays, updates=updates, results=gradients, **numbers
    )
    if reuses_lost:  # The kernel has written `dquery` over it.
        dquery, _, *others = computed
        return Gradients(dquery, *others)
    return Gradients(*computed)


def _forms(
    kernel: Callable[..., Any], by_library: Callable[..., Any], its_formula: Callable[..., Any]
) -> list[Form]:
    library_forms = [
        gpu_library(name, partial(by_library, library), partial(gpu_adapter.declines, library))
        for name, library in (("cuDNN", CUDNN), ("tokamax", TOKAMAX))
    ]
    return [
        # Dropout bits that a caller supplies are uint8, and are left to the formula.
        cpu_kernel(kernel, (*KERNEL_FLOATS, jnp.int32, bool)),
        *library_forms,
        for_accelerators(partial(its_formula, plan=FOR_ACCELERATORS)),
    ]


def _given_largest(inputs: Inputs, spans: KeySpans, given: jax.Array, *, known: Known) -> jax.Array:
    return given


forward = Pass(
    formula.attention_forward,
    _forms(forward_kernel, gpu_adapter.forward, formula.attention_forward),
    name="attention",
    is_product=True,
    has_unique_results=False,
)
backward = Pass(
    formula.attention_backward,
    _forms(_backward_kernel, gpu_adapter.backward, formula.attention_backward),
    name="attention, backward",
)
# On a CPU every form of the forward pass gives the largest logit itself.
largest = Pass(
    formula.attention_largest,
    [
        Form("the forward pass's", "cpu", _given_largest),
        for_accelerators(partial(formula.attention_largest, plan=FOR_ACCELERATORS)),
    ],
    name="attention, softmax_max",
)
