"""Each family's `worked.py` in `compat`. `test_npu_inference.py` runs them on the stand-in."""

import inspect
import re

import jax
import numpy as np
import pytest

from npujax import compat
from npujax._ascend.common.out import written_names
from tests.helpers import bits
from tests.ops.table import WORKED

each_row = pytest.mark.parametrize("row", WORKED, ids=lambda row: row.name)
ONE_OF_EACH = {row.name: row for row in reversed(WORKED)}
WITHOUT_EFFECT = {"inner_precise", "padding_mask", "workspace", "expert_capacity", "tuning_config"}
WITHOUT_EFFECT |= {"restore_shape", "inner_k_tiles", "dequant_dtype"}
IGNORED_BY_THE_CONVOLUTION = {"initial_state_mode", "bias", "activation", "run_mode"}
IGNORED_BY_THE_CONVOLUTION |= {"max_query_len", "block_size"}


def arrays_of(arguments):
    def holds_arrays(value):
        return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(value) or [None])

    return {name: value for name, value in arguments.items() if holds_arrays(value)}


@each_row
def test_on_numpy_arrays_of_which_only_the_written_ones_change(row):
    f, arguments = getattr(compat, row.name), row.arguments()
    results = f(**arguments)
    row.assert_results(results)
    written = written_names(f)
    assert all(arguments[n] is r for n, r in zip(written, jax.tree.leaves(results), strict=False))
    for name in arrays_of(arguments).keys() - written:
        np.testing.assert_array_equal(*(bits(np.array(a[name])) for a in (arguments, row.given)))


@each_row
@pytest.mark.slow
def test_with_every_array_traced(row):
    f, arguments = getattr(compat, row.name), row.arguments()
    with jax.enable_x64():
        row.assert_results(jax.jit(lambda arrays: f(**arguments | arrays))(arrays_of(arguments)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in ONE_OF_EACH if written_names(getattr(compat, name))]
)
def test_refs_are_written(name):
    f, row = getattr(compat, name), ONE_OF_EACH[name]
    refs = {key: jax.new_ref(jax.numpy.array(row.given[key])) for key in written_names(f)}
    results = jax.tree.leaves(f(**row.arguments() | refs))
    assert all(ref is result for ref, result in zip(refs.values(), results, strict=False))
    row.assert_results([result[...] for result in results])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_spoiled_argument_is_named_and_nothing_is_written(name):
    f, row = getattr(compat, name), ONE_OF_EACH[name]
    ignored = IGNORED_BY_THE_CONVOLUTION if name == "npu_fused_causal_conv1d" else WITHOUT_EFFECT
    for key in inspect.signature(f).parameters.keys() - ignored:
        for junk in ("junk", np.ones((2, 1, 1, 1, 1, 3), np.complex64), {"a": 1}):
            arguments = row.arguments() | {key: junk}
            with pytest.raises((TypeError, ValueError, NotImplementedError)) as caught:
                f(**arguments)
            assert re.search(rf"\b{key}\b", str(caught.value)), (key, junk)
            for written in set(written_names(f)) - {key}:
                np.testing.assert_array_equal(bits(arguments[written]), bits(row.given[written]))
