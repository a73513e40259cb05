"""Tests that need four devices. `make test-devices` runs them in a process that has them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from npujax import compat
from npujax import nnx as layers
from tests.helpers import assert_near, assert_same, both_ways, f64, floats_of, kernels_in, normal
from tests.ops.table import OPERATORS, RULES

MODES = ["auto", "explicit", "manual"]
MOVES_DATA = re.compile("all-gather|all-to-all|collective-permute")


def test_arrays_on_two_devices_are_refused():
    first, second = jax.devices()[:2]
    here, there = (jax.device_put(jnp.ones((2, 2)), d) for d in (first, second))
    host = np.ones((2, 2), np.float32)
    message = "^Expected all tensors to be on the same device, but found at least two devices, "
    for call in [
        lambda: compat.npu_linear(here, here, there[0]),
        lambda: compat.npu_linear(jax.new_ref(here), jax.new_ref(there)),
        lambda: compat.npu_apply_adam(*[0.5] * 6, here, False, False, out=(host, here, there)),
        lambda: compat.embedding_renorm_(here, there.astype(int), 1, 2),
    ]:
        with pytest.raises(RuntimeError, match=f"{message}{first} and {second}"):
            call()
    np.testing.assert_array_equal(host, 1)
    assert compat.npu_linear(jnp.ones((2, 2)), there).devices() == {second}


def make_mesh(mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def check(mode, f, arrays, specs, out_specs, local=None, run=both_ways):
    """Sharded, `f` and its gradients are as on one device, and as sharded. Returns the program."""
    mesh = make_mesh(mode)
    # Otherwise XLA skips a rounding to bfloat16 in one program and not in the other.
    jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
    expected = jit(run(f))(*arrays)
    if mode == "manual":
        f = jax.shard_map(local or f, mesh=mesh, in_specs=tuple(specs), out_specs=out_specs)
    placed = jax.device_put(arrays, jax.tree.map(partial(NamedSharding, mesh), specs))
    with jax.set_mesh(mesh):
        compiled = jit(run(f)).lower(*placed).compile()
        results = compiled(*placed)
    for got, exact in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert got.dtype == exact.dtype
        if not floats_of(got):
            np.testing.assert_array_equal(got, exact)
            continue
        # Sums are taken in another order. In 16 bits that may move a rounding, and what follows it.
        units = 2 if got.dtype == jnp.bfloat16 else 32
        allowed = units * float(jnp.finfo(got.dtype).eps)
        np.testing.assert_allclose(f64(got), f64(exact), atol=allowed * np.abs(f64(exact)).max())

    def assert_placed(spec, part):
        for array in jax.tree.leaves(part):
            assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)

    jax.tree.map(assert_placed, out_specs, results[0])
    if mode != "auto":  # There the compiler may leave a small gradient split.
        jax.tree.map(assert_placed, tuple(specs)[: len(results) - 1], results[1:])
    return compiled.as_text()


def forward_only(f):
    return lambda *arrays: (f(*arrays),)


ALL = "a", "b"


def check_with_split_tokens(mode, op, f, run=both_ways):
    """`check` for `f(arrays, integers)`. Integers that come with the tokens are split with them."""
    arrays = op.arrays(tokens=8)
    integers = {key: op.arguments(arrays)[key] for key in op.per_token}
    specs = [P(ALL) if axes.startswith("t") else P() for axes in op.shapes.values()]
    specs += [P(ALL)] * len(integers)

    def by_position(*arguments):
        given = dict(zip(integers, arguments[len(arrays) :], strict=True))
        return f(arguments[: len(arrays)], given)

    return check(mode, by_position, [*arrays, *integers.values()], specs, P(ALL), run=run)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if op.is_tokenwise])
@pytest.mark.usefixtures("widest_kernel")
def test_split_tokens_are_not_gathered_and_only_shard_map_keeps_the_kernels(mode, name):
    op = OPERATORS[name]
    program = check_with_split_tokens(mode, op, lambda arrays, integers: op(*arrays, **integers))
    assert not MOVES_DATA.search(program)
    has_kernel = bool(op.forward_kernels)
    assert ('custom_call_target="npujax' in program) == (mode == "manual" and has_kernel)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name in RULES if OPERATORS[name].is_tokenwise])
def test_forward_mode_with_split_tokens(mode, name):
    op = OPERATORS[name]

    def tangents(arrays, integers):
        return jax.jvp(partial(op.floats, **integers), arrays, arrays)[1]

    assert not MOVES_DATA.search(check_with_split_tokens(mode, op, tangents, run=forward_only))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_shard_map_over_one_of_two_axes_is_a_vmap(mode, name):
    op, mesh = OPERATORS[name], make_mesh(mode)
    first, second = (op.arrays(seed, tokens=4) for seed in (0, 1))
    integers = {key: op.arguments(first)[key] for key in op.per_token}
    # Each of the two blocks has tokens of its own, and both share the parameters.
    is_split = ["t" in axes for axes in op.shapes.values()] + [True] * len(integers)
    pairs = zip([*first, *integers.values()], [*second, *integers.values()], strict=True)
    arrays = [
        np.stack(pair) if split else pair[0] for pair, split in zip(pairs, is_split, strict=True)
    ]

    def f(*arguments):
        given = dict(zip(integers, arguments[len(first) :], strict=True))
        return op.floats(*arguments[: len(first)], **given)

    def on_a_block(*blocks):
        own = [a[0] if split else a for a, split in zip(blocks, is_split, strict=True)]
        return [result[None] for result in f(*own)]

    specs = tuple(P("a") if split else P() for split in is_split)
    mapped = jax.shard_map(
        on_a_block, mesh=mesh, in_specs=specs, out_specs=P("a"), axis_names={"a"}
    )
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        got = jax.jit(both_ways(mapped))(*placed)
    in_axes = [0 if split else None for split in is_split]
    expected = jax.jit(both_ways(jax.vmap(f, in_axes)))(*arrays)
    assert_near(got, jax.tree.map(f64, expected), 8)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", ["linear", "rms_norm", "grouped_matmul", "mhc_pre"])
def test_a_vmap_over_a_split_batch(mode, name):
    op = OPERATORS[name]
    x, *parameters = op.arrays()
    batch = normal(0, (4, *x.shape))
    f = jax.vmap(op.floats, [0, *[None] * len(parameters)])
    # The groups' rows are sorted across the batch, and left to itself XLA then keeps them whole.
    result = P() if (name, mode) == ("grouped_matmul", "auto") else P(ALL)
    program = check(mode, f, [batch, *parameters], [P(ALL), *[P()] * len(parameters)], result)
    assert name == "grouped_matmul" or not MOVES_DATA.search(program)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("packed", [False, True])
def test_attention_with_batch_and_heads_split_gathers_nothing(mode, packed):
    def f(query, key, value, sink):
        options = {"is_causal": True, "sink": sink, "return_residual": True}
        if packed:
            return npujax.packed_attention(query, key, value, [200, 0, 320], **options)
        return npujax.attention(query, key, value, **options)

    lead, spec = ((), P(None, "b")) if packed else ((2,), P("a", None, "b"))
    arrays = [normal(seed, (*lead, 530, heads, 8)) for seed, heads in enumerate((4, 2, 2))]
    program = check(mode, f, [*arrays, normal(3, 4)], [spec] * 3 + [P("b")], (spec, spec))
    assert not MOVES_DATA.search(program)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_of_decoding_with_the_heads_split_gathers_nothing(mode):
    def step(query, rows, pages):
        pages = npujax.write_pages(pages, rows, [5, 2])
        out = npujax.paged_attention(query, pages, pages, [[2, 0], [1, 0]], [3, 1])
        return out, npujax.read_pages(pages, [[2]], [2], size=2), pages

    arrays = [normal(0, (2, 8, 4)), normal(1, (2, 4, 4)), normal(2, (3, 2, 4, 4))]
    specs = P(None, ALL), P(None, ALL), P(None, None, ALL)
    assert not MOVES_DATA.search(check(mode, step, arrays, [*specs], specs))


@pytest.mark.parametrize("mode", MODES)
def test_merging_attention_with_the_tokens_split_gathers_nothing(mode):
    arrays, specs = OPERATORS["merge_attention"].arrays(tokens=8), [P(None, ALL)] * 2
    assert not MOVES_DATA.search(check(mode, npujax.merge_attention, arrays, specs, P(ALL)))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_cross_entropy_with_the_classes_split_gathers_nothing(mode):
    f = partial(npujax.cross_entropy, labels=np.arange(4) * 3, label_smoothing=0.1)
    assert not MOVES_DATA.search(check(mode, f, [normal(0, (4, 10))], [P("a", "b")], P("a")))


SPLIT_LABELS = np.array([0, 599, 600, -100, 1199, 7], np.int32)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("axis", ["b", ALL])
@pytest.mark.usefixtures("formula_or_kernel")
def test_cross_entropy_with_the_classes_split_by_hand(reduction, axis):
    def f(logits, weight, **split):
        options = {"weight": weight, "label_smoothing": 0.1, "reduction": reduction}
        return npujax.cross_entropy(logits, SPLIT_LABELS, **options, **split)

    arrays, specs = [normal(0, (6, 1200), scale=3), abs(normal(1, 1200))], [P(None, axis), P(axis)]
    assert not MOVES_DATA.search(check("manual", f, arrays, specs, P(), partial(f, axis_name=axis)))


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_fused_loss_with_tokens_and_classes_split(kind):
    f = partial(npujax.linear_cross_entropy, label_smoothing=0.1, logits_soft_cap=5)
    arrays = [normal(0, (6, 4), kind), normal(1, (1200, 4), kind), SPLIT_LABELS]
    specs, local = [P("a"), P("b"), P("a")], partial(f, axis_name="b")
    assert not MOVES_DATA.search(check("manual", f, arrays, specs, P("a"), local))


def test_the_fused_loss_in_a_shard_map_that_checks_no_types():
    f = partial(npujax.linear_cross_entropy, labels=SPLIT_LABELS, reduction="mean")
    how = {"mesh": make_mesh("auto"), "in_specs": (P(), P("b")), "out_specs": P()}
    split = jax.shard_map(partial(f, axis_name="b"), **how, check_vma=False)
    arrays = normal(0, (6, 4)), normal(1, (1200, 4))
    expected = jax.tree.map(f64, both_ways(f)(*arrays))
    assert_near(jax.jit(both_ways(split))(*arrays), expected, 8)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P(), P("b")])
def test_the_fused_loss_left_to_the_compiler(mode, spec):
    arrays = [normal(0, (6, 4)), normal(1, (1200, 4)), SPLIT_LABELS]
    program = check(mode, npujax.linear_cross_entropy, arrays, [P("a"), spec, P("a")], P("a"))
    assert spec != P() or not MOVES_DATA.search(program)


@pytest.mark.parametrize("mode", MODES)
def test_each_rows_lengths_are_split_with_the_batch(mode):
    def f(query, key, value, lengths):
        options = {"is_causal": True, "align": "bottom_right", "logits_soft_cap": 2}
        return npujax.attention(query, key, value, key_value_seq_lengths=lengths, **options)

    arrays = [*(normal(seed, (4, 6, 2, 4)) for seed in range(3)), np.int32([6, 0, 3, 5])]
    assert not MOVES_DATA.search(check(mode, f, arrays, [P(ALL)] * 4, P(ALL)))


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_of_experts_with_tokens_split(mode):
    def f(tokens, weights, probs, ids):
        copies, positions, sizes = npujax.moe_permute(tokens, ids, 3)
        return npujax.moe_unpermute(npujax.grouped_matmul(copies, weights, sizes), positions, probs)

    ids = np.arange(16, dtype=np.int32).reshape(8, 2) % 4
    arrays = [normal(0, (8, 5)), normal(1, (3, 5, 6)), normal(2, (8, 2)), ids]
    check(mode, f, arrays, [P(ALL), P(), P(ALL), P(ALL)], P(ALL))


@pytest.mark.parametrize("f", [npujax.swiglu, npujax.geglu, npujax.clipped_swiglu])
@pytest.mark.parametrize("mode", MODES)
def test_a_gated_pair_may_be_split_by_features(f, mode):
    arrays, split = [normal(0, (3, 8)), normal(1, (3, 8))], P(None, ALL)
    check(mode, lambda gate, up: f((gate, up)), arrays, [split, split], split)


@pytest.mark.usefixtures("widest_kernel")
def test_explain_says_that_sharding_has_turned_the_kernels_off():
    mesh = make_mesh("auto")
    x = jax.device_put(jnp.ones((4, 4)), NamedSharding(mesh, P(ALL)))
    (decision,) = npujax.explain(npujax.swiglu, x)
    assert decision.form == "formula" and "only inside a shard_map" in decision.reasons[0]
    mapped = jax.shard_map(npujax.swiglu, mesh=mesh, in_specs=P(ALL), out_specs=P(ALL))
    assert [decision.form for decision in npujax.explain(mapped, x)] == ["the CPU's kernel"]


@pytest.mark.usefixtures("widest_kernel")
def test_any_one_device_has_the_kernels():
    op = OPERATORS["mhc_post"]
    arrays = jax.device_put(op.arrays(), jax.devices()[3])
    assert kernels_in(op.__call__, *arrays) == {"mhc_post_forward"}
    assert_same(op(*arrays), op(*op.arrays()))


def layer(x, phi, alpha, bias, gamma):
    h_in, h_post, logits = npujax.mhc_pre(x, phi, alpha, bias, gamma=gamma)
    x = npujax.mhc_post(x, npujax.mhc_sinkhorn(logits), jnp.tanh(h_in), h_post)
    return x, npujax.mhc_head(x, phi[: len(gamma)], alpha[:1], bias[: len(gamma)])


def layer_inputs(lead, width, kind, n=4):
    rows = n * (n + 2)
    phi = normal(1, (rows, n * width), scale=(n * width) ** -0.5)
    gamma = normal(4, (n, width))
    return [normal(0, (*lead, n, width), kind), phi, normal(2, 3), normal(3, rows), gamma]


# Among a million 16-bit values some would round the other way, and move the float32 gradients.
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("lead", "width", "kind", "tokens"),
    [((4, 6), 8, jnp.bfloat16, P("a", "b")), ((520,), 512, np.float32, P(ALL))],
    ids=["two axes", "wide"],
)
@pytest.mark.usefixtures("one_of_each_form")
def test_mhc_with_tokens_split(mode, lead, width, kind, tokens):
    arrays = layer_inputs(lead, width, kind)
    assert not MOVES_DATA.search(check(mode, layer, arrays, [tokens, *[P()] * 4], (tokens, tokens)))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(("n", "kind"), [(4, np.float32), (4, jnp.bfloat16), (9, np.float32)])
@pytest.mark.usefixtures("formula_or_accelerator")
def test_mhc_split_along_d(mode, n, kind):
    specs = [P("a", None, "b"), P(), P(), P(), P(None, "b")]
    program = check(mode, layer, layer_inputs((6,), 16, kind, n), specs, (specs[0], P("a", "b")))
    assert not re.search(rf"\[[36],{n},16\]", program)


@pytest.mark.usefixtures("one_of_each_form")
def test_mhc_post_split_along_d_by_hand():
    arrays = [normal(i, s) for i, s in enumerate([(6, 4, 8), (6, 4, 4), (6, 8), (6, 4)])]
    specs = [P("a", None, "b"), P("a"), P("a", "b"), P("a")]
    assert not MOVES_DATA.search(check("manual", npujax.mhc_post, arrays, specs, specs[0]))


def summed_linear(x, weight, bias):
    return jax.lax.psum(npujax.linear(x, weight), "b") + bias[None]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("specs", "result", "local"),
    [
        ([P(ALL), P(), P()], P(ALL), None),
        ([P("a"), P("b"), P("b")], P("a", "b"), None),
        ([P("a", "b"), P(None, "b"), P()], P("a"), summed_linear),
    ],
    ids=["tokens", "out", "in"],
)
def test_linear(mode, specs, result, local):
    arrays = [normal(i, s) for i, s in enumerate([(8, 6), (10, 6), 10])]
    program = check(mode, npujax.linear, arrays, specs, result, local)
    assert not MOVES_DATA.search(program)


@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=["out", "in"])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_linear_with_its_weight_split_as_the_tokens_are(mode, spec):
    arrays = [normal(i, s) for i, s in enumerate([(80, 6), (4, 6), 4])]
    check(mode, npujax.linear, arrays, [P("a"), spec, P("a")], P("a"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["apply_adam", "apply_adam_w", "bert_apply_adam"])
def test_adam(mode, kind, name):
    powers = {} if "bert" in name else {"beta1_power": 0.5, "beta2_power": 0.5}
    f = partial(getattr(npujax, name), lr=0.1, **powers)
    arrays = [abs(normal(i, (4, 6), kind)) for i in range(4)]
    assert not MOVES_DATA.search(check(mode, f, arrays, [P("a", "b")] * 4, P("a", "b")))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [12, 200])
@pytest.mark.parametrize("spec", [P(ALL), P("a", "b")], ids=["rows", "both"])
@pytest.mark.usefixtures("one_of_each_form")
def test_renorm_does_not_gather_the_table(mode, count, spec):
    ids = np.random.default_rng(0).integers(-104, 104, size=count)

    def local(table):
        here = ids % 104 - jax.lax.axis_index(ALL) * len(table)
        return npujax.embedding_renorm(table, jnp.where(here < 0, len(table), here), 1)

    f = partial(npujax.embedding_renorm, indices=ids, max_norm=1)
    spec = P(ALL) if mode == "manual" else spec
    program = check(mode, f, [normal(0, (104, 6))], [spec], spec, local)
    assert not MOVES_DATA.search(program) and not re.search(r"\[104,[36]\]", program)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P(), P("b")])
@pytest.mark.usefixtures("one_of_each_form")
def test_renorm_with_its_indices_split(mode, spec):
    arrays = [normal(0, (40, 6)), np.arange(0, 32, 2, np.int32).reshape(4, 4)]
    f = partial(npujax.embedding_renorm, max_norm=1)
    check(mode, f, arrays, [spec, P("a", "b")], spec, run=forward_only)


@pytest.mark.usefixtures("one_of_each_form")
def test_inside_shard_map_each_device_renorms_the_rows_that_it_names():
    def lookup(table, ids):
        return npujax.embedding_renorm(table, ids, 1)[ids]

    arrays = [normal(0, (40, 6)), np.arange(0, 32, 2, np.int32)]
    check("manual", lookup, arrays, [P(), P(ALL)], P(ALL), run=forward_only)


SPECS = {"both": P("a", "b"), "rows": P("a"), "columns": P(None, "a"), "whole": P()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("name", ["adam", "adamw", "bert_adam"])
def test_transforms(mode, compensated, name, advance):
    def two_steps(params, grads, **options):
        optimizer = getattr(npujax.optim, name)(0.1, compensated=compensated, **options)
        state = optimizer.init(params)
        for _ in range(2):
            params, state = advance(optimizer, grads, state, params)
        return params, state.mu, state.nu

    local = partial(two_steps, axis_name=ALL) if name == "bert_adam" else None
    trees = [{key: normal([i, j], (4, 4)) for j, key in enumerate(SPECS)} for i in range(2)]
    out_specs = (SPECS,) * 3
    program = check(mode, two_steps, trees, [SPECS, SPECS], out_specs, local, forward_only)
    assert not MOVES_DATA.search(program)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_new_state_is_sharded_as_the_parameters_are(mode):
    params = jax.device_put(normal(0, (4, 4)), NamedSharding(make_mesh(mode), P("a", "b")))
    optimizer = npujax.optim.bert_adam(0.1, compensated=True)
    state = optimizer.init(params)
    updates, later = optimizer.update(params, state, params)
    for array in (*state[1:], *later[1:], updates):
        assert array.sharding.is_equivalent_to(params.sharding, 2)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_global_norm_is_summed_over_axis_name(tracked):
    grads = normal(0, 8, scale=5)

    def moment(grads):
        optimizer = npujax.optim.bert_adam(0.1, axis_name="a")
        return optimizer.update(grads, optimizer.init(grads), grads)[1].mu

    options = {"in_specs": P("a"), "out_specs": P("a"), "check_vma": tracked}
    split = jax.shard_map(moment, mesh=make_mesh("auto"), **options)
    assert_same(jax.jit(split)(grads), 0.1 * grads / np.linalg.norm(grads))


def clipped_moment(make, grads, in_spec, **options):
    @jax.shard_map(mesh=make_mesh("auto"), in_specs=in_spec, out_specs=in_spec)
    def moment(grads):
        optimizer = make(0.1, max_grad_norm=1, **options)
        return optimizer.step(grads, optimizer.init(grads), grads)[1].mu

    return jax.jit(moment)(grads)


@pytest.mark.parametrize("make", [npujax.optim.adamw, npujax.optim.bert_adam])
def test_clipping_gradients_that_vary_needs_an_axis_name(make):
    grads = normal(0, (2, 4), scale=5)
    with pytest.raises(ValueError, match=r"pass axis_name=\('a',\) .* or axis_name=\(\)"):
        clipped_moment(make, grads, P("a"))
    each_alone = 0.1 * grads / np.linalg.norm(grads, axis=1, keepdims=True)
    assert_same(clipped_moment(make, grads, P("a"), axis_name=()), each_alone)
    assert_same(clipped_moment(make, grads, P()), 0.1 * grads / np.linalg.norm(grads))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_split_embedding_with_padding_keeps_its_sharding_through_a_step(mode):
    split = nnx.with_partitioning(nnx.initializers.ones, ("a", "b"))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.arange(2)).sum())(model))

    with jax.set_mesh(make_mesh(mode)):
        model = layers.Embed(4, 2, embedding_init=split, padding_idx=0, rngs=nnx.Rngs(0))
        step(
            model,
            layers.Optimizer(model, npujax.optim.adam(0.5, eps=0.0, eps_root=1e-30), wrt=nnx.Param),
        )
    assert model.weight[...].sharding.spec == P("a", "b")
    assert_near(model.weight[...], np.repeat([[0], [0.5], [1], [1]], 2, axis=1))


@pytest.mark.parametrize("mode", MODES)
def test_a_bfloat16_embedding(mode):
    graph, params = nnx.split(layers.Embed(20, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))

    def look_up(table, ids):
        return nnx.merge(graph, jax.tree.map(lambda _: table, params))(ids)

    arrays = [*jax.tree.leaves(params), np.arange(24, dtype=np.int32) % 5]
    check(mode, look_up, arrays, [P(), P(ALL)], P(ALL))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch", [(4,), (4, 3)])
def test_the_layers_that_replace_flaxs(mode, batch):
    norm = layers.RMSNorm(8, rngs=nnx.Rngs(0))

    def f(x, mask):
        return layers.dot_product_attention(norm(x), x, x, mask=mask)

    arrays = [normal(0, (*batch, 5, 2, 8)), normal(1, (*batch, 1, 5, 5)) > -1]
    assert not MOVES_DATA.search(check(mode, f, arrays, [P(ALL)] * 2, P(ALL)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.usefixtures("formula_or_kernel")
def test_layers(mode):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        layers.Embed(20, 8, max_norm=0.9, rngs=rngs),
        partial(layers.expand_streams, num_streams=4),
        layers.HyperConnection(layers.Linear(8, 8, rngs=rngs), 8, rngs=rngs),
        layers.HyperHead(8, rngs=rngs),
    )
    graph, params = nnx.split(model)

    def apply(params, ids):
        return nnx.merge(graph, params, copy=True)(ids)

    ids = np.arange(24, dtype=np.int32).reshape(4, 6) % 20
    check(mode, apply, [params, ids], [P(), P(ALL)], P(ALL))


def test_init_gives_abstract_parameters_their_sharding():
    optimizer = npujax.optim.adamw(0.1, compensated=True)
    with jax.set_mesh(make_mesh("explicit")):
        shapes = jax.eval_shape(lambda: jnp.ones((4, 6), jnp.bfloat16, out_sharding=P("b")))
        state = optimizer.init(shapes)
    assert [leaf.sharding.spec for leaf in state[1:]] == [P("b", None)] * 3


def test_adamw_clips_by_the_norm_of_every_block():
    optimizer, grads = npujax.optim.adamw(0.1, max_grad_norm=1, axis_name="a"), jnp.full(4, 3.0)

    @jax.shard_map(mesh=make_mesh("auto"), in_specs=P("a"), out_specs=P("a"))
    def first_moment(grads):
        return optimizer.step(grads, optimizer.init(grads), grads)[1].mu

    np.testing.assert_allclose(first_moment(grads), 0.1 * 3 / 6, rtol=1e-6)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("given", [("a", "b"), ("a",), P("a", "b"), P("a")])
def test_a_kernels_sharding_is_transposed_with_it(mode, given):
    initializer = nnx.with_partitioning(nnx.initializers.normal(), given)
    with jax.set_mesh(make_mesh(mode)):
        ours = layers.Linear(4, 6, kernel_init=initializer, rngs=nnx.Rngs(0))
        theirs = nnx.Linear(4, 6, kernel_init=initializer, rngs=nnx.Rngs(0))
        table = layers.Embed(4, 6, embedding_init=initializer, rngs=nnx.Rngs(0)).weight
    weight, kernel = ours.weight[...], theirs.kernel[...]
    np.testing.assert_array_equal(weight, np.asarray(kernel).T)
    assert weight.sharding.spec == P("b" if len(given) == 2 else None, "a")
    assert nnx.get_partition_spec(nnx.state(ours))["weight"].get_value() == weight.sharding.spec
    assert table[...].sharding == kernel.sharding


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("split", ["outputs", "inputs"])
def test_a_quantized_weight_may_be_split(mode, split):
    def local(x, weight):
        y = npujax.linear(x, weight)
        return jax.lax.psum(y, "b") if split == "inputs" else y

    arrays = [normal(0, (4, 128)), npujax.quantize_weight(normal(1, (6, 128)))]
    of_x, of_weight, of_y = {
        "outputs": (P("a"), P("b"), P("a", "b")),
        "inputs": (P("a", "b"), P(None, "b"), P("a")),
    }[split]
    run = partial(both_ways, count=1)
    check(mode, npujax.linear, arrays, [of_x, of_weight], of_y, local, run)


@pytest.mark.parametrize("mode", MODES)
def test_the_recurrent_operators_with_batch_and_heads_split_gather_nothing(mode):
    def f(x, gate, taps):
        mixed, _ = npujax.causal_conv1d(x, taps)
        heads = mixed.reshape(*gate.shape, 4) / 4
        return npujax.gated_delta_rule(heads, heads, heads, -gate, gate)[0]

    arrays = [normal(0, (2, 70, 8)), abs(normal(1, (2, 70, 2), scale=0.3)), normal(2, (3, 8))]
    spec = P("a", None, "b")
    assert not MOVES_DATA.search(check(mode, f, arrays, [spec, spec, P(None, "b")], spec))
