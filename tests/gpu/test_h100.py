"""Programs as they are built for an H100, with no card. `make gpu-check` has the compiler."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from llm import llama
from npujax import compat
from tests.gpu import h100
from tests.gpu.conftest import NEEDS_TOKAMAX
from tests.gpu.h100 import on_card
from tests.helpers import both_ways, run_python

pytestmark = [
    pytest.mark.slow,
    h100.NEEDS_COMPILER,
    pytest.mark.usefixtures("standard_promotion"),
]

CAUSAL = partial(npujax.attention, is_causal=True)
HEADS = [(2, 4096, heads, 128) for heads in (32, 8, 8)]


def cudnn_calls(text):
    return sorted(re.findall(r"custom_call @\"?__cudnn\$fmha\w*?Softmax(Backward|)\"?\(", text))


def ascend(query, key, value, **options):
    return compat.npu_fusion_attention(query, key, value, 32, "BSND", scale=0.1, **options)[0]


@pytest.mark.parametrize(
    "f",
    [
        npujax.attention,
        CAUSAL,
        partial(CAUSAL, local_window_size=1023, sink=np.zeros(32, np.float32)),
        partial(npujax.attention, mask=np.tri(4096, dtype=bool)),
        partial(ascend, atten_mask=~np.tri(2048, dtype=bool), sparse_mode=3),
        jax.checkpoint(CAUSAL, policy=npujax.products_saveable),
        jax.vmap(CAUSAL),
    ],
    ids=["plain", "causal", "sliding, with a sink", "masked", "Ascend's", "checkpoint", "vmap"],
)
def test_attention_is_one_call_of_cudnn_in_each_pass(f):
    lowered, decisions = h100.lower(both_ways(f), *map(on_card, HEADS))
    assert {decision.form for decision in decisions} == {"cuDNN"}
    assert cudnn_calls(lowered.as_text()) == ["", "Backward"]
    assert "while" not in lowered.as_text()


def test_a_static_scale_and_window_reach_cudnn():
    f = partial(CAUSAL, scale=0.375, local_window_size=99)
    text = h100.lower(both_ways(f), *map(on_card, HEADS))[0].as_text().replace("\\22", '"')
    for setting in ('"fmha_scale": 0.375', '"sliding_window_length": 100', '"mask_type": "CAUSAL"'):
        assert text.count(setting) == 2


def test_an_export_has_the_formula_though_a_card_is_present():
    with jax.default_device(h100.cards()[0]):
        exported = jax.export.export(jax.jit(CAUSAL), platforms=["cuda"])(*map(on_card, HEADS))
    assert "custom_call" not in exported.mlir_module() and "while" in exported.mlir_module()


def llama_step(across_devices):
    own = llama.AttentionConfig(tuple(1e4 ** -(np.arange(64) / 64)), scale=128**-0.5)
    config = llama.Config((own, own), key_heads=4, head_dim=128, epsilon=1e-6)
    optimizer = npujax.optim.adamw(1e-4, compensated=True)

    def step(params, state, windows):
        def loss(params):
            value = llama.loss(config, params, windows)
            return jax.lax.pmean(value, "data") if across_devices else value

        return optimizer.step(jax.grad(loss)(params), state, params)

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def linear(outputs, inputs=2048):
        return llama.Linear(array(outputs, inputs))

    attention = llama.Attention(linear(2048), linear(512), linear(512), linear(2048))
    mlp = llama.Mlp(linear(2 * 5632), linear(2048, 5632))
    layer = llama.Layer(array(2048), attention, array(2048), mlp)
    params = llama.Weights(array(32000, 2048), [layer, layer], array(2048), linear(32000))
    return step, (params, jax.eval_shape(optimizer.init, params))


@pytest.mark.parametrize("devices", [1, 8])
def test_a_llamas_whole_step_has_cudnn_and_no_loop(devices):
    step, carry = llama_step(across_devices=devices > 1)
    mesh = Mesh(h100.cards()[:devices], ("data",))
    if devices > 1:
        step = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    carry = jax.tree.map(lambda array: array.update(sharding=NamedSharding(mesh, P())), carry)
    windows = jax.ShapeDtypeStruct(
        (2 * devices, 2049), np.int32, sharding=NamedSharding(mesh, P("data"))
    )
    lowered, decisions = h100.lower(step, *carry, windows)
    assert {d.form for d in decisions if d.operator.startswith("attention")} == {"cuDNN"}
    assert set(cudnn_calls(lowered.as_text())) == {"", "Backward"}
    assert "while" not in lowered.as_text()


def packed(*arrays):
    return npujax.packed_attention(*arrays, is_causal=True)


def with_key_mask(query, key, value, mask):
    return npujax.attention(query, key, value, mask=mask, local_window_size=(5, 5))


def capped_with_lengths(query, key, value, lengths):
    return CAUSAL(query, key, value, key_value_seq_lengths=lengths, logits_soft_cap=50)


def grouped(lhs, rhs, bias, sizes):
    return npujax.grouped_matmul(lhs, rhs, sizes, bias)


@NEEDS_TOKAMAX
@pytest.mark.parametrize(
    ("f", "shapes", "last"),
    [
        (packed, [(1021, 6, 80), (1021, 2, 80), (1021, 2, 40)], ((3,), "int32")),
        (with_key_mask, [(3, 13, 2, 5)] * 3, ((3, 1, 1, 13), "bool")),
        (capped_with_lengths, [(3, 200, 2, 64)] * 3, ((3,), "int32")),
        (grouped, [(101, 192), (7, 192, 64), (7, 64)], ((7,), "int32")),
    ],
    ids=["packed", "a mask of keys", "a cap and lengths", "grouped"],
)
def test_tokamax_compiles_at_awkward_sizes_inside_shard_map(f, shapes, last):
    mesh = Mesh(h100.cards(), ("data",))

    def split(shape, dtype="float16"):
        whole = 8 * shape[0], *shape[1:]
        return jax.ShapeDtypeStruct(whole, dtype, sharding=NamedSharding(mesh, P("data")))

    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    lowered, decisions = h100.lower(both_ways(mapped, 3), *map(split, shapes), split(*last))
    assert {decision.form for decision in decisions} == {"tokamax"}
    assert h100.build(lowered).as_text().count('custom_call_target="mosaic_gpu') == 3


COMPILE_MHC = """
import npujax
from tests.gpu import h100
from tests.helpers import both_ways

for n, width, kind in [(4, 7168, "bfloat16"), (4, 4096, "float32"), (8, 2560, "float16")]:
    x, rows = h100.on_card((8192, n, width), kind), n * (n + 2)

    def layer(x, *parameters):
        h_in, h_post, h_res = npujax.mhc_pre(x, *parameters)
        return npujax.mhc_post(x, h_res, h_in, h_post)

    parameters = [h100.on_card(shape, "float32") for shape in [(rows, n * width), (3,), (rows,)]]
    h100.build(h100.lower(both_ways(layer), x, *parameters)[0])
"""


def test_no_kernel_of_mhc_spills():
    settings = {"MOSAIC_GPU_DUMP_PTXAS": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = run_python("-c", COMPILE_MHC, NPUJAX_KERNELS="mosaic", **settings)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(\d+) bytes spill stores", done.stdout + done.stderr) == ["0"] * 3 * 5


def test_forward_mode_takes_the_result_from_cudnn_and_the_tangent_from_the_formula():
    def with_tangent(*arrays):
        return jax.jvp(CAUSAL, arrays, arrays)

    lowered, _ = h100.lower(with_tangent, *[on_card((1, 1024, 4, 128))] * 3)
    assert cudnn_calls(lowered.as_text()) == [""]
    h100.build(lowered)


@pytest.mark.parametrize(
    ("in_axes", "mask_shape", "given"),
    [
        ((0, 0, 0, None), (2, 2, 128, 128), ["6x2"] * 2),
        ((0, 0, 0, None), (1, 1, 128, 128), ["1x1"] * 2),
        ((0, None, None, 0), (3, 2, 2, 128, 128), ["6x2"] * 2),
        ((0, 0, 0, None), (2, 1, 128, 128), []),
    ],
)
def test_under_vmap_cudnn_gets_one_mask_or_one_for_each_head_of_each_row(
    in_axes, mask_shape, given
):
    f = jax.vmap(lambda q, k, v, mask: npujax.attention(q, k, v, mask=mask), in_axes)
    shapes = [(2, 128, 2, 64) if axis is None else (3, 2, 128, 2, 64) for axis in in_axes[:3]]
    lowered, _ = h100.lower(both_ways(f, 3), *map(on_card, shapes), on_card(mask_shape, "bool"))
    calls = re.findall(r"custom_call @\"?__cudnn.*", lowered.as_text())
    assert all("<6x128x2x64x" in call for call in calls)
    assert [re.search(r"<(\dx\d)x128x128x", call)[1] for call in calls] == given


@NEEDS_TOKAMAX
@pytest.mark.parametrize(("queries", "form"), [(8, "formula"), (1024, "tokamax")])
def test_paged_attention_builds_with_its_gradient(queries, form):
    cache, lengths = on_card((4096, 16, 8, 128)), on_card((8,), "int32")
    arrays = on_card((queries, 32, 128)), cache, cache, on_card((8, 256), "int32"), lengths, lengths
    lowered, decisions = h100.lower(both_ways(npujax.paged_attention, 3), *arrays)
    assert [decision.form for decision in decisions] == [form, "formula"]
    assert h100.build(lowered).memory_analysis().temp_size_in_bytes < 2**30
