"""Generated nestings of JAX's transformations, under which every kernel gives its formula's result.

Where forward mode is among them, finite differences in its place give that result too.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import npujax
from npujax import reference
from tests.case import of_call
from tests.helpers import assert_near, f64, normal, quick_and_slow
from tests.ops.table import OPERATORS, RULES

NESTINGS_FOR_EACH_RULE = 4
NESTINGS_WITH_JVP = 2
# As many as a case has tokens, so that a batch axis in the wrong place still fits.
BATCH = 3


class Program(NamedTuple):
    f: Callable  # From the arrays, by position, to a list of float arrays.
    arrays: list
    has_tokens: list  # For each array. The others are parameters.
    text: str


def stacked(array, axis, random):
    """Different arrays with the signs of this one, along a new axis."""
    factors = random.uniform(0.5, 1.5, (BATCH, *array.shape)).astype(array.dtype)
    return np.moveaxis(factors * array, 0, axis)


def some_arrays(program, random):
    """Flags for at least one array. Mostly no parameter is among them, as in a batch of data."""
    takes_parameters = random.random() < 0.25
    allowed = np.logical_or(program.has_tokens, takes_parameters)
    chosen = allowed & (random.random(len(allowed)) < 0.7)
    chosen[random.choice(np.flatnonzero(allowed))] = True
    return chosen.tolist()


def vmap(program, random):
    pairs = zip(program.arrays, some_arrays(program, random), strict=True)
    axes = [int(random.integers(array.ndim + 1)) if chosen else None for array, chosen in pairs]
    pairs = zip(program.arrays, axes, strict=True)
    arrays = [array if axis is None else stacked(array, axis, random) for array, axis in pairs]
    f, text = jax.vmap(program.f, axes), f"vmap({program.text}, {axes})"
    return program._replace(f=f, arrays=arrays, text=text)


def total(results, of=jnp.sin):
    return sum(of(result).sum() for result in results)


def grad(program, random):
    def f(*arrays):
        return jax.grad(lambda arrays: total(program.f(*arrays)))(list(arrays))

    return program._replace(f=f, text=f"grad({program.text})")


def jacrev(program, random):
    def totals(arrays):
        results = program.f(*arrays)
        return jnp.stack([total(results, of) for of in (jnp.sin, jnp.cos, jnp.tanh)])

    def f(*arrays):
        return jax.jacrev(totals)(list(arrays))

    return program._replace(f=f, text=f"jacrev({program.text})")


def direction(array):
    """A small step along it keeps each value's sign."""
    return jnp.sin(3 * array)


def jvp(program, random, differentiate=jax.jvp):
    moving = np.flatnonzero(some_arrays(program, random)).tolist()

    def f(*arrays):
        def of_moving(*values):
            given = dict(zip(moving, values, strict=True))
            return program.f(*(given.get(i, array) for i, array in enumerate(arrays)))

        primals = [jnp.asarray(arrays[i]) for i in moving]
        results, tangents = differentiate(of_moving, primals, list(map(direction, primals)))
        return [*results, *tangents]

    return program._replace(f=f, text=f"jvp({program.text}, {moving})")


def by_differences(f, primals, tangents):
    step = 1e-6
    after, before = (
        f(*(primal + t * tangent for primal, tangent in zip(primals, tangents, strict=True)))
        for t in (step, -step)
    )
    return f(*primals), [(a - b) / (2 * step) for a, b in zip(after, before, strict=True)]


def scan(program, random):
    def f(*arrays):
        return jax.lax.map(lambda arrays: program.f(*arrays), arrays)

    arrays = [stacked(array, 0, random) for array in program.arrays]
    return program._replace(f=f, arrays=arrays, text=f"scan({program.text})")


def checkpoint(program, random):
    return program._replace(f=jax.checkpoint(program.f), text=f"checkpoint({program.text})")


def shard_map(program, random):
    """One device is enough to give the split arrays other types than the shared ones."""

    def on_a_device(*arrays):
        return [result[None] for result in program.f(*arrays)]

    mesh = jax.make_mesh((1,), ("a",), (AxisType.Auto,))
    specs = tuple(P("a") if chosen else P() for chosen in some_arrays(program, random))
    f = jax.shard_map(on_a_device, mesh=mesh, in_specs=specs, out_specs=P("a"))
    return program._replace(f=f, text=f"shard_map({program.text}, {specs})")


def generated(name, case, number, differentiate=None):
    """With `differentiate`, which is `jax.jvp` or does its job, one step is forward mode."""
    random = np.random.default_rng([zlib.crc32(name.encode()), number])
    has_tokens = ["t" in axes for axes in case.shapes.values()]
    arrays = [np.asarray(array) for array in case.arrays()]
    program = Program(case.floats, arrays, has_tokens if any(has_tokens) else [True], name)
    # Drawn without replacement: `shard_map` does not nest in itself, and `vmap` has most to offer.
    choices = [vmap, vmap, vmap, grad, jacrev, scan, checkpoint, shard_map]
    steps = [choices[i] for i in random.permutation(len(choices))[: 2 if number == 0 else 3]]
    if differentiate:
        steps[(number + len(name)) % len(steps)] = partial(jvp, differentiate=differentiate)
    for step in steps:
        program = step(program, random)
    return program


NESTINGS = [(name, number) for name in RULES for number in range(NESTINGS_FOR_EACH_RULE)]


@pytest.mark.parametrize(
    ("name", "number"), quick_and_slow(NESTINGS, ("cross_entropy", 0), ("mhc_post", 0))
)
@pytest.mark.usefixtures("widest_kernel")
def test_a_generated_nesting(name, number):
    assert_as_the_formula(generated(name, OPERATORS[name], number))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(3))
@pytest.mark.usefixtures("widest_kernel")
def test_a_generated_nesting_on_an_int8_cache(number):
    case = of_call("paged_attention, int8", is_tokenwise=False)
    assert_as_the_formula(generated("paged_attention", case, number))


WITH_JVP = [(name, number) for name in RULES for number in range(NESTINGS_WITH_JVP)]
# Their derivatives pass through what they do to the values, and have tests of their own.
NOT_BY_DIFFERENCES = ["embedding_renorm"]


@pytest.mark.parametrize(("name", "number"), quick_and_slow(WITH_JVP, ("mhc_post", 0)))
@pytest.mark.usefixtures("widest_kernel")
def test_a_generated_nesting_with_forward_mode(name, number):
    program = generated(name, OPERATORS[name], number, jax.jvp)
    assert_as_the_formula(program)
    if name not in NOT_BY_DIFFERENCES:
        differenced = generated(name, OPERATORS[name], number, by_differences)
        with jax.enable_x64():
            arrays = list(map(f64, program.arrays))
            got, expected = jax.jit(program.f)(*arrays), jax.jit(differenced.f)(*arrays)
        assert_close(got, expected, 1e-7, program.text)


def assert_as_the_formula(program):
    f = jax.jit(program.f)
    got = f(*program.arrays)
    with npujax.kernels(False):
        expected = f(*program.arrays)
    assert_close(got, expected, 2e-5, program.text)


def assert_close(got, expected, tolerance, text):
    # A derivative may be all cancellation, so errors are measured against the largest result.
    largest = max(np.abs(array).max() for array in expected)
    assert np.isfinite(largest) and largest > 0, text
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, 0, tolerance * largest, err_msg=text, strict=True)


@pytest.mark.usefixtures("formula_or_kernel")
def test_labels_that_only_the_outer_vmap_maps():
    logits, labels = normal(0, (3, 3, 5, 11)), np.arange(15).reshape(3, 5) % 11
    got = jax.vmap(jax.vmap(npujax.cross_entropy, (0, None)))(logits, labels)
    assert_near(got, reference.cross_entropy(logits, labels[:, None].repeat(3, 1)), 2)
