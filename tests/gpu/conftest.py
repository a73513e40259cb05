"""Runs a GPU's routes on the CPU, with each library's own XLA form in the place of its kernels."""

import importlib.util
from functools import partial, wraps

import jax
import jax.numpy as jnp
import pytest

from npujax._dispatch import gpu, switch
from npujax._ops.attention import cudnn
from npujax._ops.matmul import tokamax

HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None
NEEDS_TOKAMAX = pytest.mark.skipif(not HAS_TOKAMAX, reason="`make gpu-check` has tokamax")


def from_saved(attend, scale, arrays, saved_lse, saved_out, dout):
    """The gradients as a flash kernel finds them: from the saved results, taken as given.

    `attend` is a library's XLA form, and gives `(out, lse)`. Its own gradient would ignore saved
    results that come from more than these keys, as with a sink or in ring attention.
    """
    query, key, value, saved_out, dout = (a.astype(jnp.float32) for a in (*arrays, saved_out, dout))
    out, pull, lse = jax.vjp(attend, query, key, value, has_aux=True)
    dout *= jnp.exp(lse - saved_lse)[..., None]  # These keys' share of the weight.
    dquery, dkey, dvalue = pull(dout)
    dlse = scale * jnp.sum((out - saved_out) * dout, -1, keepdims=True)
    mean_key, pull_keys = jax.vjp(lambda values: attend(query, key, values)[0], key)
    gradients = dquery + dlse * mean_key, dkey + pull_keys(dlse * query)[0], dvalue
    return tuple(gradient.astype(arrays[0].dtype) for gradient in gradients)


def like_cudnn(query, key, value, **options):
    """`jax.nn`'s XLA form, with a pullback that holds what cuDNN's does."""
    in_xla = partial(jax.nn.dot_product_attention, implementation="xla", **options)

    @jax.numpy_rank_promotion("allow")
    def wide(query, key, value):
        """cuDNN's keys and values have one width, which most of the operators' tests do not."""
        width = max(key.shape[3], value.shape[3])
        padding = [[(0, 0)] * 3 + [(0, width - a.shape[3])] for a in (query, key, value)]
        arrays = map(jnp.pad, (a.astype(jnp.float32) for a in (query, key, value)), padding)
        out, lse = in_xla(*arrays, return_residual=True)
        return out[..., : value.shape[3]], lse

    def forward(query, key, value):
        out, lse = wide(query, key, value)
        out = out.astype(query.dtype)
        return out, (query, key, value, lse.swapaxes(1, 2), out)

    def backward(saved, dout):
        *arrays, lse, out = saved
        return from_saved(wide, options["scale"], arrays, lse.swapaxes(1, 2), out, dout)

    f = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    f.defvjp(forward, backward)
    return f(query, key, value)


class ByCudnn(switch.Choice):
    """Each route has a type of its own, and so programs of its own in `jit`'s cache."""

    def __eq__(self, other):
        return type(self) is type(other)

    def __hash__(self):
        return hash(type(self))


class ByTokamax(ByCudnn):
    pass


@pytest.fixture
def on_a_hopper(monkeypatch):
    monkeypatch.setattr(gpu, "compute_capability", lambda: gpu.HOPPER)


@pytest.fixture
def by_cudnn(on_a_hopper, monkeypatch):
    monkeypatch.setattr(cudnn, "attend", like_cudnn)
    monkeypatch.setattr(cudnn, "beyond_its_kernels", lambda *_: None)
    monkeypatch.setattr(gpu, "why_no_tokamax", lambda _: "is left out of this test")
    with switch.choosing(ByCudnn(as_platform="cuda")):
        yield "cuDNN"


@pytest.fixture
def by_tokamax(on_a_hopper, monkeypatch, standard_promotion):
    from npujax._dispatch import tokamax_ops

    in_xla = tokamax_ops.base.DotProductAttention()

    def lse_of(largest, total):
        return (largest + jnp.log(total)).swapaxes(1, 2)

    class FromSaved(tokamax_ops.base.DotProductAttentionVjp):
        """It goes through tokamax's own checks and batching, as the kernel does."""

        @wraps(tokamax_ops.base.DotProductAttentionVjp._fwd)
        def _fwd(self, residuals, out, dout, q, k, v, *, mask, logits_scale, logits_soft_cap, **_):
            def attend(*arrays):
                options = {"mask": mask, "logits_scale": logits_scale, "return_residuals": True}
                out, statistics = in_xla(*arrays, **options, logits_soft_cap=logits_soft_cap)
                return out, lse_of(*statistics)

            gradients = from_saved(attend, logits_scale, (q, k, v), lse_of(*residuals), out, dout)
            return dict(zip("qkv", gradients, strict=True)), None

    monkeypatch.setattr(tokamax_ops, "ATTENTION", in_xla)
    monkeypatch.setattr(tokamax_ops, "ATTENTION_VJP", FromSaved())
    monkeypatch.setattr(tokamax_ops, "RAGGED_DOT", "xla")
    rows_product = tokamax_ops.rows_product

    def with_garbage_past_the_groups(lhs, rhs, sizes, dtype):
        is_written = jnp.arange(len(lhs))[:, None] < sizes.sum()
        return jnp.where(is_written, rows_product(lhs, rhs, sizes, dtype), jnp.nan)

    monkeypatch.setattr(tokamax_ops, "rows_product", with_garbage_past_the_groups)
    monkeypatch.setattr(gpu, "why_no_tokamax", lambda _: None)
    monkeypatch.setattr(tokamax, "beyond_its_kernels", lambda *_: None)
    monkeypatch.setattr(cudnn, "beyond_its_kernels", lambda *_: "is left out of this test")
    with switch.choosing(ByTokamax(as_platform="cuda")):
        yield "tokamax"


@pytest.fixture(params=["by_cudnn", pytest.param("by_tokamax", marks=NEEDS_TOKAMAX)])
def route(request):
    return request.getfixturevalue(request.param)
