"""The two passes, with the call of kernel.cc."""

import jax

from npujax._cpu import native
from npujax._cpu.native import Run
from npujax._dispatch.forms import cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.kv_cache import slots as formula


def write_kernel(run: Run, pages: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    (written,) = run(
        "write_pages",
        updates={"pages": pages},
        inputs={"rows": rows, "slots": slots},
        item_bytes=pages.dtype.itemsize,
    )
    return written


write = Pass(formula.write_pages, [cpu_kernel(write_kernel, native.DTYPES)], name="write_pages")
read = Pass(formula.read_pages, name="read_pages")
