"""Holds `to_jax` to PyTorch's own samples of its operators, in values and in gradients.

`make test-opinfo` runs every sample, and prints the share that passes. `ARGS` may name operators.
"""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

from npujax.torch import to_jax

PASSED, REFUSED, WRONG = "passed", "refused", "wrong"
# What `to_jax` says when it will not trace a call.
_REFUSALS = (
    "no JAX form",
    "depends on the values",
    "needs the value",
    "JAX has no",
    "not implemented",
)
# These give what was in memory, or what they drew. Only their shapes and dtypes are compared.
_WITHOUT_VALUES = "empty", "new_empty", "resize_"
# The signs of their vectors are arbitrary.
_UP_TO_SIGNS = "svd", "linalg.svd", "linalg.eigh"


class Outcome(NamedTuple):
    kind: str
    message: str = ""


@cache
def operators():
    with torch.random.fork_rng():  # The import sets the seed.
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.supported_dtypes("cpu")}


def dtype_for(op):
    supported = op.supported_dtypes("cpu")
    return next((d for d in (torch.float32, torch.int64, torch.complex64) if d in supported), None)


def samples_of(op, dtype, count=None):
    """With a `count`, a seeded choice of that many."""
    torch.manual_seed(0)
    has_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    if count is None or count >= len(samples):
        return samples
    return random.Random(op.full_name).sample(samples, count)


class _Call(torch.nn.Module):
    """The operator on a sample's arguments, whose tensors are the module's inputs."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        self.tensors = lambda: [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

        def forward(*tensors):
            given = (tensor.clone() for tensor in tensors)
            filled = [
                next(given) if is_one else x for x, is_one in zip(leaves, is_tensor, strict=True)
            ]
            first, args, kwargs = tree.unflatten(filled)
            results = pytree.tree_leaves(op(first, *args, **kwargs))
            if op.name in _UP_TO_SIGNS:
                rank = min(first.shape[-2:])  # Any vectors past it are arbitrary altogether.
                results = [
                    (r[..., :rank, :rank] if r.ndim == first.ndim else r).abs() for r in results
                ]
            return [result for result in results if isinstance(result, torch.Tensor)], results

        self.forward = forward


def _array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _draws(call, inputs):
    """OpInfo seeds an operator that draws, so its code tells, and not two calls."""

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        found = False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            before = torch.get_rng_state()
            result = op(*args, **(kwargs or {}))
            self.found |= not torch.equal(before, torch.get_rng_state())
            return result

    with Watch() as watch:
        call(*inputs)
    return watch.found


def outcome_of(op, sample):
    """None if PyTorch itself cannot run the sample on a CPU, with tensors that own their memory."""
    call = _Call(op, sample)
    if any(tensor.layout != torch.strided for tensor in call.tensors()):
        return Outcome(REFUSED, "JAX has no sparse tensors")
    inputs = [
        t.detach().contiguous().clone().requires_grad_(t.requires_grad) for t in call.tensors()
    ]
    with warnings.catch_warnings(action="ignore"):
        try:
            tensors, _ = call(*inputs)
        except Exception:
            return None
        if any(t.layout != torch.strided or t.dtype == torch.complex32 for t in tensors):
            return Outcome(REFUSED, "JAX has no such result")
        try:
            _compare(op, call, inputs, tensors)
        except Exception as error:
            message = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            is_refusal = isinstance(error, RuntimeError) and any(
                map(message.__contains__, _REFUSALS)
            )
            return Outcome(REFUSED if is_refusal else WRONG, message)
    return Outcome(PASSED)


def _in_pytorch(call, inputs, used, moving, cotangents):
    tensors, results = call(*inputs)
    if not moving:
        return results
    arguments = [tensors[i] for i in used], [inputs[i] for i in moving], cotangents
    return [*results, *torch.autograd.grad(*arguments, materialize_grads=True)]


def _in_float64(tensors):
    wider = {torch.complex64: torch.complex128}
    return [
        t.double() if t.is_floating_point() else t.to(wider.get(t.dtype, t.dtype)) for t in tensors
    ]


def _compare(op, call, inputs, tensors):
    used = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    moving = [i for i, tensor in enumerate(inputs) if tensor.requires_grad and used]
    cotangents = [torch.randn_like(tensors[i]) for i in used]
    try:
        expected = _in_pytorch(call, inputs, used, moving, cotangents)
    except RuntimeError:  # PyTorch has no gradient for this sample.
        moving, expected = [], call(*inputs)[1]
    apply, _, _ = to_jax(call)

    def results_and_gradients(arrays, cotangents):
        def of_moving(*moved):
            by_place = dict(zip(moving, moved, strict=True))
            given = [by_place.get(i, array) for i, array in enumerate(arrays)]
            (tensors, results), _ = apply({}, {}, *given, key=jax.random.key(0))
            return [tensors[i] for i in used], results

        if not moving:
            return of_moving()[1]
        _, pull, results = jax.vjp(of_moving, *(arrays[i] for i in moving), has_aux=True)
        return [*results, *(g.conj() for g in pull([c.conj() for c in cotangents]))]

    def as_arrays(tensors):
        return [_array(t).astype(str(t.dtype).removeprefix("torch.")) for t in tensors]

    # PyTorch's own dtypes, such as int32 beside int64, need x64.
    with jax.enable_x64():
        got = jax.jit(results_and_gradients)(as_arrays(inputs), as_arrays(cotangents))
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            described = ours.shape, ours.dtype.name
            assert described == (theirs.shape, str(theirs.dtype).removeprefix("torch.")), described
    if op.name.startswith(_WITHOUT_VALUES) or _draws(call, inputs):
        return
    for place, ours in enumerate(got):
        try:
            _assert_near(ours, expected[place], place)
        except AssertionError as error:  # The rounding error may be PyTorch's.
            try:
                exact = _in_pytorch(
                    call, _in_float64(inputs), used, moving, _in_float64(cotangents)
                )
                _assert_near(ours, exact[place], place)
            except (AssertionError, RuntimeError):
                raise error from None


def _assert_near(ours, theirs, place):
    theirs = _array(theirs) if isinstance(theirs, torch.Tensor) else np.asarray(theirs)
    dtype_name, ours = np.asarray(ours).dtype.name, np.asarray(ours).astype(theirs.dtype)
    if theirs.dtype.kind in "biu":
        return np.testing.assert_array_equal(ours, theirs, f"result {place}")
    tolerance = {"bfloat16": 2**-6, "float16": 2**-9}.get(dtype_name, 1e-4)
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    absolute = tolerance * np.clip(largest, 0.1, 100)
    return np.testing.assert_allclose(ours, theirs, tolerance, absolute, err_msg=f"result {place}")


def outcomes_of(name, count=None, dtype=None):
    op = operators()[name]
    dtype = dtype or dtype_for(op)
    if dtype not in op.supported_dtypes("cpu"):
        return []
    outcomes = [outcome_of(op, sample) for sample in samples_of(op, dtype, count)]
    jax.clear_caches()
    return list(filter(None, outcomes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as nn.functional.conv2d; by default all")
    parser.add_argument("--samples", type=int, help="how many of each operator; by default all")
    parser.add_argument("--dtype", type=partial(getattr, torch), help="by default float32")
    options = parser.parse_args()
    names = options.names or list(operators())
    run = partial(outcomes_of, count=options.samples, dtype=options.dtype)
    samples, whole = collections.Counter(), collections.Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count(), 4), context, torch.set_num_threads, (1,)) as pool:
        for name, outcomes in zip(tqdm(names, disable=None), pool.map(run, names), strict=True):
            samples.update(outcome.kind for outcome in outcomes)
            whole[all(outcome.kind == PASSED for outcome in outcomes)] += bool(outcomes)
            for kind in (REFUSED, WRONG):
                if messages := [outcome.message for outcome in outcomes if outcome.kind == kind]:
                    tqdm.write(f"{name}: {len(messages)} of {len(outcomes)} {kind}. {messages[0]}")
    shares = (
        f"{samples[k]} {k} ({samples[k] / samples.total():.1%})" for k in (PASSED, REFUSED, WRONG)
    )
    print(f"Of {samples.total()} samples: {', '.join(shares)}.")
    print(f"Of {whole.total()} operators, {whole[True]} pass all their samples.")
    sys.exit(samples[WRONG] > 0)


if __name__ == "__main__":
    main()
