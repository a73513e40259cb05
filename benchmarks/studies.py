"""Costs that one large call does not show. Each study gives rows of named times, in seconds."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import npujax
from benchmarks import plain_mhc
from benchmarks.case import Jitted, Run, count, normal
from benchmarks.cases import CASES, optax_step, our_step
from benchmarks.measure import check_agreement, median_ratio, study_row, take_turns
from demo import model as byte_model
from npujax import compat
from npujax._cpu import native
from npujax._dispatch import switch

Rows = list[dict[str, Any]]


class _PlainJax(byte_model.Constrained):
    def __call__(self, x: Any, /) -> jax.Array:
        h_in, h_post, logits = plain_mhc.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])
        return plain_mhc.mhc_post(x, plain_mhc.mhc_sinkhorn(logits), self.sublayer(h_in), h_post)


def transformer(scale: float, rounds: int) -> Rows:
    """The example's training step at width 1024. The ratio is of the overheads over `plain`."""
    byte_model.RESIDUALS["jax"] = _PlainJax
    width = 32 * count(scale, 32, 32)
    text = jax.random.randint(jax.random.key(0), (count(1, 16, 128), 65), 0, 256)
    optimizer = npujax.optim.adamw(1e-4)

    def build(residual: str, dtype: str) -> Run:
        model = byte_model.Model(byte_model.Config(residual, dtype, width=width), jax.random.key(0))
        graph, params = nnx.split(model)

        def loss(params: Any, text: jax.Array) -> jax.Array:
            scores = nnx.merge(graph, params)(text[:, :-1])[0]
            return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

        def step(carry: Any, text: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(carry[1], text)
            return value, *our_step(optimizer, carry[1:], grads)

        return Jitted(step, (jnp.float32(0), params, optimizer.init(params)), text, donate=True)

    rows = []
    for dtype in ("float32", "bfloat16"):
        runs = {"npujax": build("mhc", dtype), "jax": build("jax", dtype)}
        check_agreement(runs, 1e-3)
        seconds = take_turns({**runs, "plain": build("plain", dtype)}, 2 * rounds)
        overhead = {name: median_ratio(seconds[name], seconds["plain"]) - 1 for name in runs}
        row = study_row(f"transformer/{dtype}", seconds, overhead["npujax"] / overhead["jax"])
        rows.append({**row, "overhead": overhead})
    return rows


def small_calls(scale: float, rounds: int) -> Rows:
    """Tiny arrays outside `jit`, beside the same call under `jax.jit`, which checks nothing."""
    powers = {"lr": 0.1, "beta1_power": 0.5, "beta2_power": 0.5}
    calls: list[tuple[Any, list[Any], dict[str, Any]]] = [
        (npujax.apply_adam, [8] * 4, powers),
        (npujax.apply_adam_w, [8] * 4, powers),
        (npujax.bert_apply_adam, [8] * 4, {"lr": 0.1}),
        (npujax.embedding_renorm, [(4, 8)], {"indices": jnp.arange(2), "max_norm": 1.0}),
        (npujax.linear, [(2, 8), (4, 8), 4], {}),
        (npujax.mhc_pre, [(2, 4, 8), (24, 32), 3, 24], {}),
        (npujax.mhc_sinkhorn, [(2, 4, 4)], {}),
        (npujax.mhc_post, [(2, 4, 8), (2, 4, 4), (2, 8), (2, 4)], {}),
        (npujax.mhc_head, [(2, 4, 8), (4, 32), 1, 4], {}),
    ]
    rows = []
    for f, shapes, options in calls:
        arrays = [*map(jnp.ones, shapes)]
        runs: dict[str, Run] = {
            "npujax": partial(f, *arrays, **options),
            "jit": partial(jax.jit(f), *arrays, **options),
        }
        seconds = take_turns(runs, 2 * rounds, calls=200)
        rows.append(
            study_row(f"small_calls/{f.__name__}", seconds, median_ratio(*seconds.values()))
        )
    return rows


def compile_leaves(scale: float, rounds: int) -> Rows:
    """Tracing and compiling one optimizer step over 1000 leaves of 50 shapes, once."""
    shapes = [(8, 1 + i % 50) for i in range(count(scale, 1000, 1000))]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def seconds(step: Callable[..., Any], optimizer: Any) -> list[float]:
        carry = params, jax.eval_shape(optimizer.init, params)
        start = time.perf_counter()
        jax.jit(partial(step, optimizer), donate_argnums=0).lower(carry, params).compile()
        return [time.perf_counter() - start]

    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    rows = []
    for name, peer in {"adamw": optax.adamw(0.1), "bert_adam": clipped}.items():
        ours = getattr(npujax.optim, name)(0.1)
        times = {"npujax": seconds(our_step, ours), "optax": seconds(optax_step, peer)}
        rows.append(study_row(f"compile_leaves/{name}", times, median_ratio(*times.values())))
    return rows


def instruction_sets(scale: float, rounds: int) -> Rows:
    """One case of each family on each set. The ratio is the widest's time over the formula's."""
    if not switch.current().instruction_set:
        return []
    rows = []
    for name in (
        "bert_apply_adam/bfloat16",
        "embedding_renorm/bfloat16",
        "mhc_post+backward/bfloat16",
        "mhc_pre/bfloat16",
        "mhc_sinkhorn+backward/float32",
    ):
        case, supported = CASES[name](scale), native.instruction_sets()
        with npujax.kernels(False):
            runs: dict[str, Run] = {"formula": case.ours()}
        for instruction_set in supported:
            with npujax.kernels(instruction_set):
                runs[instruction_set] = case.ours()
        check_agreement(runs, 2e-2)
        seconds = take_turns(runs, rounds)
        ratio = median_ratio(seconds[supported[-1]], seconds["formula"])
        rows.append(study_row(f"instruction_sets/{name}", seconds, ratio))
    return rows


def not_donated(scale: float, rounds: int) -> Rows:
    """The updates with their state kept. The ratio is npujax's time over plain JAX's."""
    rows = []
    for name in CASES:
        if name.startswith(("bert_apply_adam", "embedding_renorm")):
            case = CASES[name](scale)
            runs = {"npujax": case.ours().not_donating(), "jax": case.plain().not_donating()}
            seconds = take_turns(runs, rounds)
            rows.append(study_row(f"not_donated/{name}", seconds, median_ratio(*seconds.values())))
    return rows


def numpy_out(scale: float, rounds: int) -> Rows:
    """`compat` on NumPy's memory, which the stand-in uses too, over the jitted and donated call."""

    def adam(dtype: str) -> Run:
        var, m, grad = (np.array(normal((count(scale, 2**25, 2**25),), dtype)) for _ in range(3))
        step = partial(compat.npu_bert_apply_adam, 0.1, 0.9, 0.999, 1e-4, grad, -1, 0, 0.01)
        return partial(step, out=(var, m, 1 + m * m))

    def renorm(dtype: str) -> Run:
        table = np.array(normal((count(scale, 250_000, 250_000), 768), dtype))
        ids = np.random.default_rng(0).integers(len(table), size=count(scale, 16384, 16384))
        limits = (20 * 0.98**call for call in itertools.count())
        return lambda: compat.embedding_renorm_(table, ids, next(limits), 2)

    rows = []
    for operator, on_numpy in {"bert_apply_adam": adam, "embedding_renorm": renorm}.items():
        for dtype in ("float32", "bfloat16"):
            name = f"{operator}/{dtype}"
            seconds = take_turns(
                {"numpy": on_numpy(dtype), "jit": CASES[name](scale).ours()}, rounds
            )
            rows.append(study_row(f"numpy_out/{name}", seconds, median_ratio(*seconds.values())))
    return rows


def skipped_work(scale: float, rounds: int) -> Rows:
    """Both passes where little is to be computed, over the same arrays where all is."""
    tokens = 64 * count(scale, 64, 256)
    heads = [normal((tokens, 4, 64), "float32") for _ in range(3)]
    lhs = normal((2 * tokens, 256), "float32")

    def both_ways(f: Callable[..., jax.Array], *arrays: jax.Array) -> Run:
        return Jitted(jax.value_and_grad(lambda arrays: f(*arrays).sum()), arrays)

    def attention(**options: Any) -> Run:
        return both_ways(partial(npujax.attention, **options), *heads)

    def packed(sequences: int) -> Run:
        lengths = [tokens // sequences] * sequences
        return both_ways(partial(npujax.packed_attention, query_lengths=lengths), *heads)

    def grouped(groups: int) -> Run:
        f = partial(npujax.grouped_matmul, group_sizes=[len(lhs) // groups] * groups)
        return both_ways(f, lhs, normal((groups, 256, 256), "float32"))

    pairs = {
        "causal": (attention(is_causal=True), attention()),
        "window_of_a_sixteenth": (attention(local_window_size=(tokens // 16, 0)), attention()),
        "16_packed_sequences": (packed(16), packed(1)),
        "64_groups": (grouped(64), grouped(1)),
    }
    rows = []
    for name, (part, whole) in pairs.items():
        seconds = take_turns({"part": part, "whole": whole}, rounds)
        rows.append(study_row(f"skipped_work/{name}", seconds, median_ratio(*seconds.values())))
    return rows


def language_model(scale: float, rounds: int) -> Rows:
    from benchmarks import language_model  # It imports transformers, which takes seconds.

    return language_model.study(scale, rounds)


def instruction_tuning(scale: float, rounds: int) -> Rows:
    from benchmarks import instruction_tuning  # It imports transformers, which takes seconds.

    return instruction_tuning.study(scale, rounds)


def flax_model(scale: float, rounds: int) -> Rows:
    from benchmarks import flax_model  # The module has this function's name.

    return [flax_model.row_of(dtype, scale, rounds) for dtype in ("float32", "bfloat16")]


def fused_loss(scale: float, rounds: int) -> Rows:
    """`linear_cross_entropy` and its gradients, over `linear` followed by `cross_entropy`."""
    tokens, classes = count(scale, 4096, 16384), 1 + count(scale, 151_935, 151_935)
    x, weight = normal((tokens, 1024), "bfloat16"), normal((classes, 1024), "bfloat16") / 32
    labels = jnp.arange(tokens) * 37 % classes

    def in_two_steps(
        x: jax.Array, weight: jax.Array, labels: jax.Array, reduction: str
    ) -> jax.Array:
        return npujax.cross_entropy(npujax.linear(x, weight), labels, reduction=reduction)

    losses: dict[str, Any] = {"fused": npujax.linear_cross_entropy, "two_steps": in_two_steps}
    runs: dict[str, Any] = {
        name: Jitted(jax.value_and_grad(partial(f, reduction="mean"), (0, 1)), x, weight, labels)
        for name, f in losses.items()
    }
    check_agreement(runs, 2e-2)
    seconds = take_turns(runs, max(1, rounds // 5))  # On two cores a call takes half a minute.
    row = study_row("fused_loss/bfloat16", seconds, median_ratio(*seconds.values()))
    memory = {name: run.f.memory_analysis().temp_size_in_bytes for name, run in runs.items()}
    return [row | {"temporary_bytes": memory}]


def decoding(scale: float, rounds: int) -> Rows:
    from benchmarks import decoding_cases

    return decoding_cases.study(scale, rounds)


def generation(scale: float, rounds: int) -> Rows:
    from benchmarks import generation  # It imports transformers, which takes seconds.

    return generation.study(scale, rounds)


def stand_in(scale: float, rounds: int) -> Rows:
    from benchmarks import stand_in  # The module has this function's name.

    return stand_in.study(scale, rounds)


STUDIES: dict[str, Callable[[float, int], Rows]] = {
    study.__name__: study
    for study in (
        transformer,
        language_model,
        instruction_tuning,
        flax_model,
        fused_loss,
        decoding,
        generation,
        skipped_work,
        instruction_sets,
        not_donated,
        numpy_out,
        stand_in,
        small_calls,
        compile_leaves,
    )
}
