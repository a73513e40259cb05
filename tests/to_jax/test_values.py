"""What is traced and what is refused, PyTorch's dtypes, and the structure of a result."""

import collections
import contextlib
import dataclasses
import random as pythons_random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from npujax.torch import to_jax
from tests.to_jax.helpers import (
    Module,
    array,
    arrays,
    assert_close,
    assert_trains_alike,
    converted,
    of_function,
    random,
    weight,
)

X = random(3, 4)


@pytest.mark.parametrize(
    ("f", "way_out"),
    [
        (lambda x: x if x.sum() > 0 else -x, "torch.where"),
        (lambda x: x if (x > 0).all() else None, "torch.where"),
        (lambda x: x if x.sum().item() > 0 else -x, "torch.where"),
        (lambda x: x if torch.equal(x, -x) else -x, "torch.where"),
        (lambda x: x * float(x.sum()), ".item()"),
        (lambda x: x.numpy(), ".item()"),
        (lambda x: np.asarray(x), ".item()"),
        (lambda x: x[x > 0], "fixed shapes"),
        (lambda x: x.unique(), "fixed shapes"),
        (lambda x: x[: x.argmax()], "fixed shapes"),
        (lambda x: torch.zeros(x.argmax().item()), "fixed shapes"),
        (lambda x: x if torch.rand(()) < 0.1 else -x, "torch.where"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]), "no JAX form of cond"),
        (lambda x: x * pythons_random.random(), "torch.rand"),
        (lambda x: x * np.random.uniform(), "torch.rand"),
        (lambda x: torch.rand(2, generator=torch.Generator()), "apply's key"),
    ],
)
def test_what_cannot_be_traced_is_an_error_with_the_line_and_the_way_out(f, way_out):
    with pytest.raises(RuntimeError) as raised:
        converted(f, X)
    message = str(raised.value)
    assert f'"{__file__}", line {f.__code__.co_firstlineno}' in message and way_out in message


def test_a_refusal_that_the_module_catches_is_still_an_error():
    def f(x):
        with contextlib.suppress(Exception):
            x = x * float(x.sum())
        return x

    with pytest.raises(RuntimeError, match=r"float\(x.sum"):
        converted(f, X)


def test_a_collective_is_refused():
    with pytest.raises(NotImplementedError, match="shard it with JAX"):
        converted(lambda x: torch.ops._c10d_functional.all_reduce(x, "sum", "none"), X)


def test_one_error_names_all_the_operators_that_are_missing():
    def f(x):
        torch.special.airy_ai(x)  # Nothing reads it.
        return torch.special.bessel_y0(x) + x.mode(0).values

    with pytest.raises(NotImplementedError) as raised:
        converted(f, X)
    headline, details = str(raised.value).split("\n", 1)
    assert headline.endswith("aten.mode.default, aten.special_bessel_y0.default")
    assert "x.mode(0)" in details


def test_a_custom_operator_is_not_taken_for_its_namesake():
    @torch.library.custom_op("custom::transpose", mutates_args=())
    def transpose(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    transpose.register_fake(torch.empty_like)
    with pytest.raises(NotImplementedError, match=r"no JAX form of custom\.transpose"):
        converted(transpose, X)


def test_a_constant_may_be_read():
    def f(x):
        places = torch.arange(3)
        assert places.tolist() == [0, 1, 2] and places.numpy().sum() == 3
        is_dropped = torch.rand([]) < 0.0  # As Whisper asks of each layer.
        chosen = x[places > 0].repeat_interleave(places[1:], 0)
        return x if is_dropped or not places.any() else chosen * int(places.sum())

    assert_close(converted(f, X), f(X))


def test_an_item_stays_traced():
    def f(x, n):
        first, second = n.tolist()
        scale = (x.sum().item() + 1) / second**0.5
        return x[first - 1] * scale + torch.tensor([first // 2, second % 3]).sum(), first * second

    apply, *state = to_jax(of_function(f))
    jitted = jax.jit(apply)
    for n in torch.tensor([[1, 4], [3, 5]]):
        assert_close(jitted(*state, *arrays((X, n)))[0], f(X, n))
    assert jitted._cache_size() == 1


def test_a_failed_assertion_gives_nan():
    def f(x, n):
        torch._check(n.item() > 0)
        torch._assert_async((x < 100).all())
        return x * 2

    assert_close(converted(f, X, torch.tensor(1)), X * 2)
    assert np.isnan(converted(f, X, torch.tensor(0))).all()
    assert np.isnan(converted(f, X + 200, torch.tensor(1))).all()


def test_a_distribution_checks_its_arguments_so_too():
    def f(x, scale):
        return torch.distributions.Normal(x, scale, validate_args=True).log_prob(-x)

    assert_close(converted(f, X, X.abs()), f(X, X.abs()))
    assert np.isnan(converted(f, X, X)).all()


READS = {
    "index": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "cross_entropy": lambda x, i: F.cross_entropy(x.T[:2], i, reduction="none"),
    "nll_loss": lambda x, i: F.nll_loss(x.T[:2], i, reduction="none"),
    "one_hot": lambda x, i: F.one_hot(i, 3) * x[0, 0],
    "number": lambda x, i: torch.stack([x[i[0]], x[i[1]]]),
}
WRITES = {
    "index_put": lambda x, i: x.index_put([i], torch.tensor(1.0)),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
}


@pytest.mark.parametrize("name", READS | WRITES)
def test_an_index_out_of_range_gives_nan(name):
    apply, *state = to_jax(of_function((READS | WRITES)[name]))
    for bad in (3, -4):
        result, _ = apply(*state, array(X), np.array([1, bad]))
        if name in READS:
            assert np.isnan(result[1]).all()
        assert np.isnan(result).any()
    assert not np.isnan(apply(*state, array(X), np.array([1, 2]))[0]).any()


def test_int64_keeps_its_64_bits_inside():
    def f(n):
        return (n * n).float(), n * n % 1009, (n << 20).cumsum(0) >> 25, (n.double() + 1e12) - 1e12

    n = torch.tensor([70000, -3])
    assert_close(converted(f, n), f(n), tolerance=0)


def test_an_integer_that_cannot_come_in_or_out_is_an_error_that_names_x64():
    apply, *state = to_jax(of_function(lambda n: n * n))
    assert apply(*state, np.array(7))[0] == 49
    with pytest.raises(OverflowError, match="x64"):
        apply(*state, np.array(70000))
    with pytest.raises(jax.errors.JaxRuntimeError, match="x64"):
        jax.block_until_ready(jax.jit(jax.vmap(lambda n: apply(*state, n)))(np.array([1, 70000])))
    with pytest.raises(OverflowError, match=r"an input holds 4294967296.*x64"):
        apply(*state, np.array(2**32))
    with pytest.raises(OverflowError, match=r"primes holds.*x64"):
        to_jax(Module(None, primes=torch.tensor([2**61 - 1])))
    with pytest.raises(TypeError, match=r"weight is float64.*x64"):
        to_jax(nn.Linear(1, 1).double())
    with jax.enable_x64():
        assert apply(*state, np.array(70000))[0] == 70000**2


def test_plain_indices_and_counters_are_not_checked_as_the_program_runs():
    module = Module(lambda self, x: self.norm(x).topk(2).indices[:, 0], norm=nn.BatchNorm1d(4))
    apply, *state = to_jax(module)
    assert "callback" not in jax.jit(apply).lower(*state, array(X)).as_text()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(x, x)
        return y, x @ x.T, F.cross_entropy(y, torch.arange(3)), y + x[:, :3]


PROMOTIONS = {
    "a 0-dimensional float": lambda x: x.bfloat16() * x[0, 0].half().float().round(),
    "integers": lambda x: (
        x.int() / 2,
        x.int() * 0.5,
        x.to(torch.uint8) + x.long()[0, 0],
        (x > 0).sum(),
    ),
    "a comparison": lambda x: (x * 0 + 0.1).bfloat16() == 0.1,
    "each operator rounds": lambda x: (x.bfloat16() * x.bfloat16() + 1).float(),
    "a long sum": lambda x: torch.ones(1000, dtype=torch.bfloat16).sum() + x.bfloat16(),
    "a large product": lambda x: (x.half() * 1e5).isinf(),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", PROMOTIONS)
def test_dtypes_and_roundings_are_pytorchs(name):
    x = X.abs()
    assert_close(converted(PROMOTIONS[name], x), PROMOTIONS[name](x), tolerance=1e-6)


def test_autocast_around_apply_holds_inside():
    model = nn.Linear(4, 4)
    apply, params, buffers = to_jax(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(apply(params, buffers, array(X))[0], model(X), tolerance=2**-8)
    assert apply(params, buffers, array(X))[0].dtype == jnp.float32


def test_an_embeddings_gradient_does_not_stall_in_bfloat16():
    apply, params, buffers = to_jax(nn.Embedding(2, 1).bfloat16())
    gradient = jax.grad(lambda p: apply(p, buffers, np.zeros(1024, int))[0].sum())(params)
    assert gradient["weight"].ravel().tolist() == [1024, 0]


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    unit: str
    count: int
    missing: None = None


def test_jit_returns_the_modules_structure_and_takes_it_back():
    def f(x, earlier=None):
        x = x if earlier is None else earlier.value + earlier.count
        return (
            {"pair": Pair(x, None), "largest": x.max(0), "result": Result(x, "m", 2)},
            "done",
            x.shape,
        )

    apply, *state = to_jax(of_function(f))
    (parts, word, shape), _ = jax.jit(apply)(*state, array(X))
    assert (word, shape, parts["pair"].second) == ("done", (3, 4), None)
    assert (parts["result"].unit, parts["result"].count) == ("m", 2)
    assert_close(parts["largest"].indices, X.argmax(0))
    (parts, *_), _ = jax.jit(apply)(*state, array(X), earlier=parts["result"])
    assert_close(parts["pair"].first, X + 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, bidirectional=True),
        lambda: nn.GRU(4, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
        lambda: nn.Sequential(nn.ConvTranspose1d(3, 6, 3, 2, groups=3), nn.GroupNorm(2, 6)),
        lambda: nn.Conv1d(3, 6, 2, stride=2, padding=3, dilation=2, groups=3),
        lambda: nn.Sequential(nn.Conv2d(2, 4, 1), nn.Conv2d(4, 6, 2, groups=2)),
    ],
    ids=[
        "LSTM",
        "GRU",
        "transformer",
        "weight_norm",
        "spectral_norm",
        "transposed",
        "depthwise",
        "groups",
    ],
)
@pytest.mark.slow
def test_pytorchs_own_layers(make):
    torch.manual_seed(0)

    def loss(output):
        return ((output[0] if isinstance(output, tuple) else output) ** 3).sum()

    assert_trains_alike(make(), random(2, 3, 4), loss=loss, tolerance=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda apply, p: to_jax(torch.sin), TypeError, "must be a torch.nn.Module"),
        (lambda apply, p: to_jax(nn.LazyLinear(2)), ValueError, "call the lazy module once"),
        (lambda apply, p: to_jax(nn.Linear(1, 1, device="meta")), ValueError, "meta device"),
        (lambda apply, p: apply({}, {}, X), ValueError, "params lacks 'w'"),
        (lambda apply, p: apply(p, X), TypeError, "buffers must be a dictionary"),
        (lambda apply, p: apply({"w": X}, {}, X), ValueError, r"w must have the module's shape"),
        (lambda apply, p: apply(p, {}, X, key=0), TypeError, "key must be one JAX random key"),
        (lambda apply, p: apply(p, {}, X.T), RuntimeError, "broadcast|size of tensor"),
    ],
)
def test_bad_input(call, error, message):
    apply, params, _ = to_jax(Module(lambda self, x: x * self.w, w=weight(4)))
    with pytest.raises(error, match=message):
        call(apply, params)
