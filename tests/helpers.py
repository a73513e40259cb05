"""Inputs, and the one place where tolerances come from."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

ROOT = Path(__file__).parent.parent


class _TorchWhenUsed:
    """Most tests' processes are spared its import, and `make gpu-check` does not install it."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest and doctest look for such names in whatever they collect.
            raise AttributeError(name)
        return getattr(pytest.importorskip("torch"), name)


torch = _TorchWhenUsed()

# Hypothesis draws these, and so the values, where a new shape would need a compilation.
SEEDS = st.integers(0, 2**32 - 1)


def normal(seed, shape, dtype=np.float32, scale=1.0):
    return np.asarray(scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def f64(value):
    return np.asarray(value).astype(np.float64)


def bits(value):
    return np.asarray(value).view(f"uint{8 * value.dtype.itemsize}")


def assert_rounded_once(got, exact, terms=None, extra=0.0):
    """Every element is `exact` rounded once to its dtype, after arithmetic in at least float32.

    That allows half a unit in the last place, and four units of the wide dtype on `terms`, the
    summed magnitudes that went into the element (by default the element's own).
    """
    info = jnp.finfo(got.dtype)
    wide = np.finfo(np.float64 if info.bits == 64 else np.float32)
    assert got.shape == np.shape(exact)
    size = np.maximum(np.abs(exact), float(info.tiny))
    half_unit = 2.0 ** np.floor(np.log2(size)) * float(info.eps) / 2
    allowed = half_unit + 4 * float(wide.eps) * (size if terms is None else terms) + extra
    error = np.abs(f64(got) - exact)
    assert np.all(error <= allowed), f"off by {np.max(error / allowed):.3g} times the tolerance"


def assert_same(got, expected):
    """Two float32 routes to one result, which may order or fuse their arithmetic differently."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        if jnp.issubdtype(a.dtype, jnp.integer):
            np.testing.assert_array_equal(a, b)
        else:
            assert not np.isnan(f64(b)).any()
            assert_near(a, f64(b))


def differences(f, x, grad, token_axes):
    """The float64 gradient of `sum(grad * f(x))` by central differences, and a bound on its error.

    `f` keeps the first `token_axes` axes apart, so every token is moved at once.
    """
    x, step, lead = f64(x), 1e-3, x.shape[:token_axes]

    def total(index, steps):
        moved = x.copy()
        moved[(..., *index)] += steps * step
        pairs = zip(jax.tree.leaves(grad), jax.tree.leaves(f(moved)), strict=True)
        return sum((f64(g) * f64(y)).sum(tuple(range(len(lead), g.ndim))) for g, y in pairs)

    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape[token_axes:]):
        near, far = (total(index, k) - total(index, -k) for k in (1, 2))
        gradient[(..., *index)] = (8 * near - far) / (12 * step)
    return gradient, 1e-9 * np.abs(gradient).max(initial=1)


def both_ways(f, count=None):
    """A function that gives `(f(*arrays), *gradients)`, for the first `count` arrays or all floats.

    Its keyword `grad` is the gradient of the float results. By default it is those results.
    """

    def results_and_gradients(*arrays, grad=None):
        moving = arrays[: sum(bool(floats_of(a)) for a in arrays) if count is None else count]

        def floats_and_all(*moving):
            results = f(*moving, *arrays[len(moving) :])
            return floats_of(results), results

        floats, pull, results = jax.vjp(floats_and_all, *moving, has_aux=True)
        return results, *pull(floats if grad is None else floats_of(grad))

    return results_and_gradients


def with_gradients(f, grad, *arrays):
    """`both_ways`, in one program."""
    return jax.jit(both_ways(f, len(arrays)))(*arrays, grad=grad)


def in_pytorch(f, grad, *arrays):
    """`with_gradients` for a function of PyTorch's, in float64."""
    tensors = [torch.tensor(f64(a), requires_grad=True) for a in arrays]
    y, grads = f(*tensors), [torch.tensor(f64(g)) for g in jax.tree.leaves(grad)]
    gradients = torch.autograd.grad(y, tensors, grads, allow_unused=True, materialize_grads=True)
    return jax.tree.map(lambda tensor: tensor.detach().numpy(), (y, *gradients))


def assert_near(got, exact, terms=1, rounded_inside=False):
    """Each array is `exact` rounded once, where each element may sum `terms` times the largest.

    With `rounded_inside`, the computation also read a result that was rounded to the dtype.
    """
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(exact), strict=True):
        is_finite = np.isfinite(b)
        np.testing.assert_array_equal(f64(a)[~is_finite], b[~is_finite])
        largest = np.abs(b[is_finite]).max(initial=0)
        extra = float(jnp.finfo(a.dtype).eps) * largest if rounded_inside else 0
        assert_rounded_once(np.asarray(a)[is_finite], b[is_finite], terms * largest, extra)


def by_update(optimizer, grads, state, params):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def by_step(optimizer, grads, state, params):
    return optimizer.step(grads, state, params)


def temporaries(f, *args, **options):
    """The compiled function's temporary memory, as a share of its arguments."""
    memory = jax.jit(f, **options).lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes / memory.argument_size_in_bytes


def signatures(module):
    """Each public callable as `name(arguments)`, without annotations."""

    def spelled(name, f):
        if inspect.isclass(f) and issubclass(f, Warning):
            return name
        is_layer = inspect.isclass(f) and not issubclass(f, tuple)
        parameters = inspect.signature(partial(f.__init__, None) if is_layer else f).parameters
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters.values()])
        return name + str(bare).replace(str(jnp.float32), "float32")

    public = {name: getattr(module, name) for name in module.__all__}
    return {spelled(name, f) for name, f in public.items() if callable(f)}


def run_python(*args, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        check=False,
    )


def kernels_in(f, *args, **options):
    """The names of the C++ kernels that the compiled `f(*args)` would call."""
    text = jax.jit(f, **options).lower(*args).as_text()
    return set(re.findall(r'kernel = "(\w+)"', text))


def quick_and_slow(values, *quick):
    """Parameters, of which `make test` takes only the `quick` ones."""

    def param(value):
        arguments = value if isinstance(value, tuple) else (value,)
        return pytest.param(*arguments, marks=() if value in quick else pytest.mark.slow)

    return [param(value) for value in values]


def around(*boundaries):
    return sorted({size + step for size in boundaries for step in (-1, 0, 1)})


# Around one, two and four vectors of each instruction set.
VECTOR_SIZES = [1, *around(4, 8, 16, 32, 64)]
NATIVE_DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


def floats_of(results):
    arrays = [leaf for leaf in jax.tree.leaves(results) if hasattr(leaf, "dtype")]
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def in_each_family(folder, name):
    """The module with this name, from each family in that folder of the tests that has one."""
    paths = sorted((ROOT / "tests" / folder).glob(f"*/{name}.py"))
    return [importlib.import_module(f"tests.{folder}.{path.parent.name}.{name}") for path in paths]
