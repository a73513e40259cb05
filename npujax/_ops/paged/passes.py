"""The one pass, with its call of kernel.cc."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._core.dispatch import Pass
from npujax._core.forms import FLOATS, cpu_kernel
from npujax._core.native import Run
from npujax._ops.attention.operands import Inputs
from npujax._ops.paged import formula


def _kernel(
    run: Run, inputs: Inputs, seen: formula.SeenKeys, *, soft_cap: float | None
) -> tuple[jax.Array, ...]:
    query, key_pages, value_pages, _, sink, scale = inputs
    tokens, heads, _ = query.shape
    count, page_size, key_heads, value_width = value_pages.shape
    arrays = {
        "query": query,
        "keys": key_pages,
        "values": value_pages,
        "sink": sink,
        "scale": scale,
    }
    return run(
        "paged_decode",
        inputs=arrays | seen._asdict(),
        results={
            "out": ShapeDtypeStruct((tokens, heads, value_width), query.dtype),
            "lse": ShapeDtypeStruct((tokens, heads), jnp.float32),
        },
        pages=count,
        page_size=page_size,
        table_width=seen.table.shape[1],
        heads=heads,
        key_heads=key_heads,
        soft_cap=soft_cap or 0,
    )


decode = Pass(
    formula.decode,
    [cpu_kernel(_kernel, (*FLOATS, jnp.int32))],
    name="paged_attention",
    is_product=True,
)
