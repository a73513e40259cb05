"""With any one argument spoiled, a call gives the reference's answer or an error that names it."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import npujax
from npujax import compat, optim, reference
from npujax import nnx as layers
from tests.helpers import bits, f64, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Valid arguments by name. A tuple is the shape of an array.
NUMBERS = dict.fromkeys(["lr", "learning_rate", "weight_decay", "step_size", "max_norm"], 0.25)
NUMBERS |= dict.fromkeys(["beta1", "beta2", "b1", "b2", "beta1_power", "beta2_power"], 0.5)
NUMBERS |= dict.fromkeys(["epsilon", "eps", "norm_eps", "hc_eps"], 0.125)
NUMBERS |= {"global_grad_norm": 2.0, "max_grad_norm": 1.0, "norm_type": 2.0}
VALID = NUMBERS | {
    **dict.fromkeys(["var", "m", "v", "grad", "weight", "input", "h_out", "grad_h_in"], (3, 3)),
    **dict.fromkeys(["x", "grad_y", "grad_x_post"], (3, 2, 3)),
    **dict.fromkeys(["h_res", "grad_h_res"], (3, 2, 2)),
    **dict.fromkeys(["h_post", "h_pre", "grad_h_post"], (3, 2)),
    **dict.fromkeys(["use_nesterov", "use_locking", "maximize", "amsgrad", "nesterov"], False),
    **dict.fromkeys(["correct_bias", "compensated", "use_bias", "out_flag", "inner_precise"], True),
    **dict.fromkeys(["in_features", "out_features", "features", "num_embeddings"], 3),
    **{"phi": (8, 6), "alpha": (3,), "bias": (8,), "gamma": (2, 3), "inv_rms": (3,)},
    **{"h_mix": (3, 8), "indices": [0, -1], "adam_mode": 0, "num_iters": 3, "num_streams": 2},
    "sublayer": jnp.sin,
}
EXCEPT = {
    "apply_adam_w": {"max_grad_norm": (3, 3)},
    "linear": {"bias": (3,)},
    "mhc_sinkhorn": {"x": (3, 2, 2)},
    "mhc_head": {"phi": (2, 6), "alpha": (1,), "bias": (2,)},
}
FUNCTIONS = {
    name: getattr(module, name)
    for module in (npujax, compat, optim, layers)
    for name in module.__all__
    if callable(getattr(module, name)) and name != "CompensatedState"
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
        changed.flat[0] = extreme
        return changed

    kinds = [int, bool, complex, object, str, np.float16, np.longdouble, jnp.float8_e5m2, ">f4"]
    shaped = [value[None], value[0], value[:0], value[..., :0], value[..., :1], value.T]
    others = [value.tolist(), jax.random.key(0), np.ma.masked_less(value, 1)]
    return st.sampled_from(
        [*JUNK, *map(with_one, EXTREMES), *map(value.astype, kinds), *shaped, *others]
    )


def valid_arguments(name):
    f = FUNCTIONS[name]
    known = VALID | EXCEPT.get(name.removeprefix("npu_"), {})
    arguments = {}
    for i, (key, p) in enumerate(
        inspect.signature(f.__init__ if inspect.isclass(f) else f).parameters.items()
    ):
        value = known.get(key, p.default)
        if value is not inspect.Parameter.empty:
            arguments[key] = abs(normal(i, value)) + 0.5 if isinstance(value, tuple) else value
    return arguments


def use(name, arguments, out):
    """Calls it and, if that builds a transform or a layer, uses what was built."""
    f = FUNCTIONS[name]
    if inspect.isclass(f):
        layer = f(**arguments, rngs=nnx.Rngs(0))
        if name == "Embed":
            return layer([0])
        width = layer.in_features if name == "Linear" else layer.features
        return layer(np.ones((getattr(layer, "num_streams", 1), width), np.float32))
    if name in optim.__all__:
        optimizer, params = f(**arguments), jnp.ones(2)
        return optimizer.update(params, optimizer.init(params), params)
    return f(**arguments, **({"out": out} if "out" in inspect.signature(f).parameters else {}))


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=40)
@given(data=st.data())
def test_one_spoiled_argument(name, data):
    arguments = valid_arguments(name)
    key = data.draw(st.sampled_from(list(arguments)))
    arguments[key] = data.draw(changes(arguments[key]))
    check(name, arguments, key)


def check(name, arguments, key):
    out = [np.ones((3, 3), np.float32) for _ in range(3)]
    written = [*out, *(a for k, a in arguments.items() if k == "input" != key)]
    before = [a.copy() for a in written]
    try:
        result = jax.block_until_ready(use(name, arguments, out))
    except (TypeError, ValueError, IndexError) as error:
        named = "indices" if isinstance(error, IndexError) else key
        assert re.search(rf"\b{named}\b", str(error), re.IGNORECASE), repr(error)
        assert all((bits(a) == bits(b)).all() for a, b in zip(written, before, strict=True))
        return
    if hasattr(reference, name):
        static = {k: int(np.asarray(a).item()) for k, a in arguments.items() if k == "num_iters"}
        numbers = static | {
            k: np.asarray(a).item() for k, a in arguments.items() if k in NUMBERS and a is not None
        }
        exact = getattr(reference, name)(
            **{k: a for k, a in (arguments | numbers).items() if k != "precision"}
        )
        for got, expected in zip(*map(jax.tree.leaves, (result, exact)), strict=True):
            # Where the formula is not finite, another order of its operations may give NaN for inf.
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(np.isfinite(f64(got)), finite)
            unit = 16 * float(jnp.finfo(got.dtype).eps) * np.abs(expected[finite]).max(initial=1)
            np.testing.assert_allclose(f64(got)[finite], expected[finite], rtol=0, atol=unit)


@pytest.mark.parametrize("name", reference.__all__)
def test_a_huge_array_of_the_wrong_shape_is_refused_before_it_is_copied(name):
    arguments = valid_arguments(name)
    key = next(iter(arguments))
    huge = np.broadcast_to(np.float32(1), (10**6, 10**6, 7))
    with pytest.raises(ValueError, match=rf"\b{key}\b"):
        FUNCTIONS[name](**{**arguments, key: huge})


@given(n=st.sampled_from([17, 64, 300]), tokens=st.sampled_from([0, 1, 10**9 + 7]))
def test_huge_sizes_do_not_unroll(n, tokens):
    def loss(x, *parameters):
        h_in, h_post, logits = npujax.mhc_pre(x, *parameters)
        h_res = npujax.mhc_sinkhorn(logits, num_iters=100_000)
        return npujax.mhc_post(x, h_res, h_in, h_post).sum()

    shapes = [(n * (n + 2), n * 8), (3,), (n * (n + 2),)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    x = jax.ShapeDtypeStruct((tokens, n, 8), jnp.bfloat16)
    assert jax.jit(jax.grad(loss)).lower(x, *arrays).as_text().count("\n") < 1500
