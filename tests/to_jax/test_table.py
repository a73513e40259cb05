"""The table of PyTorch's operators, against PyTorch's own samples."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from npujax.torch import to_jax
from npujax.torch._to_jax import decompositions
from npujax.torch._to_jax.aten.draws import DRAWS
from npujax.torch._to_jax.aten.table import RULES
from npujax.torch._to_jax.aten.views import VIEWS
from tests.helpers import ROOT
from tests.to_jax import opinfo
from tests.to_jax.helpers import assert_close, converted, of_function, random

PARTS = 16
# The operators of which `to_jax` may refuse a sample.
MAY_REFUSE = set((ROOT / "tests" / "data" / "opinfo-refused.txt").read_text().split())


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_a_seeded_few_of_each_operators_samples(part, standard_promotion):
    failures = []
    for name in list(opinfo.operators())[part::PARTS]:
        allowed = {opinfo.PASSED, opinfo.REFUSED} if name in MAY_REFUSE else {opinfo.PASSED}
        outcomes = opinfo.outcomes_of(name, count=2)
        failures += [f"{name}: {o.message}" for o in outcomes if o.kind not in allowed]
    assert failures == []


@pytest.mark.slow
def test_a_wrong_rule_fails_its_samples(monkeypatch, standard_promotion):
    monkeypatch.setitem(RULES, "cos", RULES["cosh"])  # Only the gradient of the sine reads it.
    assert {outcome.kind for outcome in opinfo.outcomes_of("sin")} == {opinfo.WRONG}


def test_all_of_core_aten_that_has_static_shapes_is_covered():
    names = torch._C._dispatch_get_all_op_names()
    paths = [name.removeprefix("aten::").partition(".") for name in names if "aten::" in name]
    ops = [
        getattr(getattr(torch.ops.aten, base), overload or "default") for base, _, overload in paths
    ]
    core = [op for op in ops if torch.Tag.core in op.tags]

    def is_covered(op):
        spellings = {op.__name__, op.overloadpacket.__name__}
        in_a_table = spellings & {*RULES, *DRAWS, *VIEWS}
        return in_a_table or decompositions.definition_of(op) or decompositions.decomposition_of(op)

    others = {op.overloadpacket.__name__ for op in core if not is_covered(op)}
    read_from_shapes = {"sym_size", "sym_stride", "sym_storage_offset", "sym_is_contiguous"}
    by_the_tape = {"as_strided", "resize_", "_local_scalar_dense"}
    assert len(core) > 150 and others - read_from_shapes == by_the_tape | {"nonzero"}


def test_a_nan_survives_the_maximum_of_a_long_row():
    x = random(2, 5000).index_fill(1, torch.tensor(77), torch.nan)

    def extremes(x):
        return x.amax(1), x.max(), tuple(x.min(1)), F.max_pool1d(x, 5000)

    assert_close(converted(extremes, x), extremes(x))


def test_each_expert_gets_its_own_bin():
    def counts(ids):
        return torch.histc(ids.float(), bins=160, min=0, max=159)

    np.testing.assert_array_equal(converted(counts, torch.arange(160)), 1)


def test_a_cpu_solves_one_matrix_at_a_time():
    """Two batches at once hang JAX on two cores, and Qwen3-Next solves two."""

    def solve(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    a, b = random(2, 3, 4, 4), random(2, 3, 4, 5)
    assert_close(converted(solve, a, b), solve(a, b))
    apply, *state = to_jax(of_function(solve))
    lines = jax.jit(apply).lower(*state, a.numpy(), b.numpy()).as_text().splitlines()
    (call,) = [line for line in lines if "lapack" in line]
    assert call.endswith("tensor<4x5xf32>")


N = 20_000
DISTRIBUTIONS = {
    "rand": (lambda x: torch.rand(N), stats.uniform()),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), stats.uniform(-1, 4)),
    "randn_like": (torch.randn_like, stats.norm()),
    "normal_": (lambda x: x.clone().normal_(2, 3), stats.norm(2, 3)),
    "normal": (lambda x: torch.normal(x + 1, 2.0), stats.norm(1, 2)),
    "exponential_": (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
    "gamma": (lambda x: torch._standard_gamma(x + 3), stats.gamma(3)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), stats.bernoulli(0.3)),
    "dropout": (lambda x: F.dropout(x + 0.75, 0.25), stats.bernoulli(0.75)),
    "randint": (lambda x: torch.randint(2, 7, (N,)), stats.randint(2, 7)),
    "random_": (lambda x: x.clone().random_(5), stats.randint(0, 5)),
    "randperm": (lambda x: torch.randperm(2 * N)[:N] / (2 * N), stats.uniform()),
    "poisson": (lambda x: torch.poisson(x + 2), stats.poisson(2)),
    "multinomial": (lambda x: torch.tensor([1.0, 2, 1]).multinomial(N, True), stats.binom(2, 0.5)),
    "multinomial of rows": (
        lambda x: (x[:, None] + torch.tensor([1.0, 2, 1])).multinomial(2)[:, 0],
        stats.binom(2, 0.5),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_draw_has_its_distribution(name):
    draw, distribution = DISTRIBUTIONS[name]
    drawn = np.asarray(converted(draw, torch.zeros(N), key=jax.random.key(0)), np.float64)
    marks = distribution.ppf(np.linspace(0.05, 0.95, 10))
    shares = (drawn[:, None] <= marks + 1e-6).mean(0)
    np.testing.assert_allclose(shares, distribution.cdf(marks), atol=4 * 0.5 / N**0.5)
