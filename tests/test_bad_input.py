"""With any one argument spoiled, a call gives the reference's answer or an error that names it."""

import copy
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npujax
from npujax import compat, nnx, optim, reference
from tests.helpers import bits, f64, normal, quick_and_slow
from tests.nnx.cases import LAYERS
from tests.ops.table import ASCEND, NOT_OPERATORS, OPERATORS, WORKED
from tests.optim.cases import TRANSFORMS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CASES = ASCEND | OPERATORS | TRANSFORMS | LAYERS
PUBLIC = {
    name: getattr(module, name)
    for module in (compat, npujax, optim, nnx)
    for name in module.__all__
    if callable(getattr(module, name))
    and name not in NOT_OPERATORS
    and not name.endswith(("State", "Optimizer"))
}

JUNK = [None, "1", b"1", 1j, {}, object(), [1.0, 2.0], [[1], []], (), True, 2, -1, 0.5, 10**400]
EXTREMES = [np.nan, np.inf, -np.inf]


def changes(value):
    """Ways to spoil a valid value."""
    if not isinstance(value, np.ndarray):
        arrays = [np.ones(2), np.ones(0), np.ones((1, 1)), np.array(["a"]), jax.random.key(0)]
        return st.sampled_from([*JUNK, *EXTREMES, *arrays, 0, 10**12])

    def with_one(extreme):
        changed = value.copy()
        changed.flat[0] = (
            extreme if value.dtype.kind == "f" else np.clip(np.nan_to_num(extreme), -9, 9)
        )
        return changed

    kinds = [int, bool, complex, object, str, np.float16, np.longdouble, jnp.float8_e5m2, ">f4"]
    shaped = [value[None], value[0], value[:0], value[..., :0], value[..., :1], value.T]
    others = [value.tolist(), jax.random.key(0), np.ma.masked_less(value, 1)]
    return st.sampled_from(
        [*JUNK, *map(with_one, EXTREMES), *map(value.astype, kinds), *shaped, *others]
    )


def valid_arguments(name):
    """Every argument but `out` and `rngs`: the case's, or else the default."""
    f, case = PUBLIC[name], CASES[name]
    parameters = inspect.signature(f.__init__ if inspect.isclass(f) else f).parameters
    defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    return defaults | case.arguments([np.array(a) for a in case.arrays()])


def for_reference(name, key, value):
    """An accepted argument as the reference takes it."""
    if key in (*CASES[name].shapes, *CASES[name].per_token, "indices", "out"):
        return copy.deepcopy(value)  # It may be written.
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    is_whole = re.fullmatch("num_.*|.*features|axis|dim", key) and isinstance(value, float | bool)
    return int(value) if is_whole and float(value).is_integer() else value


def check(name, arguments, key=None):
    """`key` names the spoiled argument, if there is one."""
    if "out" in inspect.signature(PUBLIC[name]).parameters:
        arguments["out"] = [abs(normal(seed, (3, 5))) for seed in range(3)]
    written = arguments.get("out", [a for k, a in arguments.items() if k == "input" != key])
    before = {k: for_reference(name, k, value) for k, value in arguments.items()}
    unwritten = [a.copy() for a in written]
    try:
        result = jax.block_until_ready(CASES[name].f(**arguments))
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        named = "indices" if isinstance(error, IndexError) and "indices" in arguments else key
        assert re.search(rf"\b{named}\b", str(error), re.IGNORECASE), repr(error)
        assert all((bits(a) == bits(b)).all() for a, b in zip(written, unwritten, strict=True))
        return
    exact = CASES[name].exact(**before)
    jax.tree.map(assert_close, exact, result, is_leaf=lambda value: value is None)


def assert_close(expected, got):
    if expected is None:
        return
    if jnp.issubdtype(got.dtype, jnp.integer):
        np.testing.assert_array_equal(got, expected)
        return
    # Where the formula is not finite, another order of its operations may give NaN for inf.
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(f64(got)), finite)
    unit = 16 * float(jnp.finfo(got.dtype).eps) * np.abs(expected[finite]).max(initial=1)
    np.testing.assert_allclose(f64(got)[finite], expected[finite], rtol=0, atol=unit)


def test_every_public_callable_has_a_case():
    """`test_worked.py` spoils the arguments of those that have worked values."""
    assert {*CASES, *(row.name for row in WORKED)} == set(PUBLIC)


@pytest.mark.parametrize("name", quick_and_slow(CASES, *OPERATORS, *TRANSFORMS, *LAYERS))
def test_no_spoiled_argument(name):
    check(name, valid_arguments(name))


@pytest.mark.parametrize("name", quick_and_slow(CASES, "linear", "attention", "adamw", "Linear"))
@settings(max_examples=40)
@given(data=st.data())
def test_one_spoiled_argument(name, data):
    arguments = valid_arguments(name)
    key = data.draw(st.sampled_from(list(arguments)))
    arguments[key] = data.draw(changes(arguments[key]))
    check(name, arguments, key)


@pytest.mark.parametrize("name", [n for n in reference.__all__ if not OPERATORS[n].takes_any_shape])
def test_a_huge_array_of_the_wrong_shape_is_refused_before_it_is_copied(name):
    arguments = valid_arguments(name)
    key = next(iter(CASES[name].shapes))
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6, 7))
    with pytest.raises(ValueError, match=rf"\b{key}\b"):
        PUBLIC[name](**{**arguments, key: huge})


@pytest.mark.parametrize(("n", "tokens"), [(17, 10**9 + 7), (64, 0), (300, 1)])
@pytest.mark.usefixtures("formula_or_accelerator")
def test_huge_sizes_do_not_unroll(n, tokens):
    def loss(x, *parameters):
        h_in, h_post, logits = npujax.mhc_pre(x, *parameters)
        h_res = npujax.mhc_sinkhorn(logits, num_iters=100_000)
        return npujax.mhc_post(x, h_res, h_in, h_post).sum()

    shapes = [(n * (n + 2), n * 8), (3,), (n * (n + 2),)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    x = jax.ShapeDtypeStruct((tokens, n, 8), jnp.bfloat16)
    assert jax.jit(jax.grad(loss)).lower(x, *arrays).as_text().count("\n") < 1500
