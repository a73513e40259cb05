"""Calls that a library's kernel gets wrong are padded, or are left to another form."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec

import npujax
from npujax import reference
from npujax._dispatch import gpu, switch
from npujax._ops.attention import cudnn
from tests.gpu.conftest import NEEDS_TOKAMAX, like_cudnn
from tests.gpu.test_routes import check, forms_of, heads
from tests.helpers import assert_near, normal
from tests.ops.kv_cache.test_paged import cache

pytestmark = pytest.mark.slow

PLAIN = "formula for accelerators"


def spy_on(monkeypatch, module, name):
    calls, original = [], getattr(module, name)

    def spy(*arguments, **options):
        calls.append((arguments, options))
        return original(*arguments, **options)

    monkeypatch.setattr(module, name, spy)
    return calls


def check_attention(form, arrays, **options):
    check(form, *(partial(module.attention, **options) for module in (npujax, reference)), arrays)


@NEEDS_TOKAMAX
def test_tokamax_gets_whole_tiles_and_no_total_of_zero(by_tokamax, monkeypatch):
    module = gpu.tokamax_ops()
    gradients = module.attention_gradients

    def as_on_a_card(statistics, *arrays, **options):
        assert [array.shape[1] for array in arrays] == [128, 128, 128, 256, 256]
        dquery, dkey, dvalue = gradients(statistics, *arrays, **options)
        return dquery, dkey, dvalue * jnp.where((statistics[1] == 0).any(), jnp.nan, 1)

    monkeypatch.setattr(module, "attention_gradients", as_on_a_card)
    check_attention("tokamax", heads(1, 72, keys=130), is_causal=True)


@NEEDS_TOKAMAX
@pytest.mark.parametrize(
    ("left", "keys", "is_causal"), [(-3, 12, False), (3, 12, True), (3, 7, False)]
)
def test_tokamax_is_told_causal_only_if_that_is_where_spans_end(
    left, keys, is_causal, by_tokamax, monkeypatch
):
    calls = spy_on(monkeypatch, gpu.tokamax_ops(), "attention")
    check_attention("tokamax", heads(1, 12, keys=keys), local_window_size=(left, 0))
    masks = [options["mask"] for _, options in calls]
    assert {(mask.is_causal, mask.k_end is None) for mask in masks} == {(is_causal, is_causal)}


def test_cudnn_gets_whole_tiles_of_masked_keys(by_cudnn, monkeypatch):
    calls = spy_on(monkeypatch, cudnn, "attend")
    check_attention("cuDNN", heads(1, 4, keys=192), mask=normal(5, (4, 192)) > 0)
    assert {(key.shape[1], options["mask"].shape[3]) for (_, key, _), options in calls} == {
        (256,) * 2
    }


@pytest.mark.parametrize(
    ("capability", "release", "width", "form"),
    [
        (9.0, 91002, 256, "cuDNN"),
        (10.0, 91002, 128, "cuDNN"),
        (10.0, 91002, 256, PLAIN),
        (12.0, 91002, 136, PLAIN),
        (9.0, 91000, 64, PLAIN),
        (9.0, 91001, 64, PLAIN),
    ],
)
def test_cudnns_cards_and_releases(capability, release, width, form, monkeypatch):
    monkeypatch.setattr(gpu, "compute_capability", lambda: capability)
    monkeypatch.setattr(gpu, "cudnn_version", lambda: release)
    monkeypatch.setattr(cudnn, "attend", like_cudnn)
    monkeypatch.setitem(sys.modules, "tokamax", None)
    with switch.choosing(switch.Choice(as_platform="cuda")):
        assert forms_of(npujax.attention, *[Spec((1, 8, 1, width), jnp.bfloat16)] * 3) == {form}


@pytest.mark.parametrize(
    ("batch", "fits"),
    [((65535,), True), ((65536,), False), ((255, 257), True), ((2, 128, 256), False)],
)
def test_the_largest_batch_counts_vmaps_axes(batch, fits, route):
    f = npujax.attention
    for _ in batch[1:]:
        f = jax.vmap(f)
    assert forms_of(f, *[Spec((*batch, 2, 1, 8), jnp.float32)] * 3) == {route if fits else PLAIN}


@NEEDS_TOKAMAX
@pytest.mark.parametrize("is_page_missing", [False, True])
def test_a_prompt_from_pages_with_freed_and_missing_ones(is_page_missing, by_tokamax):
    query, (*pages, table) = normal(2, (20, 4, 8)), cache([40, 24], 8, 2, (8, 8))
    options = {"is_causal": True, "local_window_size": 6}
    expected = reference.paged_attention(query, *pages, table, [40, 24], [10, 10], **options)
    pages = [np.concatenate([array, array]) for array in pages]  # So that a copy is smaller.
    for array in pages:
        array[table[0, :3]] = np.nan
    if is_page_missing:
        table[1, 2], expected[12:] = 99, np.nan
    f = jax.jit(partial(npujax.paged_attention, **options))
    arguments = query, *pages, table, np.array([40, 24]), np.array([10, 10])
    assert [decision.form for decision in npujax.explain(f, *arguments)] == ["tokamax"]
    assert_near(f(*arguments), expected, 8)


def test_a_tokamax_that_cannot_be_imported_is_named(on_a_hopper, monkeypatch, tmp_path):
    (tmp_path / "tokamax.py").write_text("raise AttributeError('no such name in this JAX')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tokamax", raising=False)
    arrays = Spec((64, 64), jnp.bfloat16), Spec((1, 64, 64), jnp.bfloat16), np.array([64])
    with (
        switch.choosing(switch.Choice(as_platform="cuda", is_required=True)),
        pytest.warns(UserWarning, match="tokamax is installed, but"),
        pytest.raises(RuntimeError, match=r"required.*no such name in this JAX"),
    ):
        jax.jit(npujax.grouped_matmul).lower(*arrays)
