"""`npujax.kernels`, `NPUJAX_KERNELS` and `python -m npujax`."""

import re

import jax
import numpy as np
import pytest

import npujax
from npujax._cpu import native
from tests.helpers import kernels_in, run_python
from tests.ops.table import OPERATORS

pytestmark = pytest.mark.usefixtures("default_choice")


def test_one_jitted_function_follows_the_switch():
    op = OPERATORS["mhc_post"]
    f = jax.jit(op.__call__)

    def instruction_sets_used():
        return re.findall(r"custom_call @npujax_(\w+)", f.lower(*op.arrays()).as_text())

    for instruction_set in native.instruction_sets():
        with npujax.kernels(instruction_set):
            assert instruction_sets_used() == [instruction_set]
            with npujax.kernels(False):
                assert instruction_sets_used() == []
            assert instruction_sets_used() == [instruction_set]
    with npujax.kernels(True):
        assert len(instruction_sets_used()) == 1


@pytest.mark.parametrize(("value", "error"), [("sse9", ValueError), ([True], TypeError)])
def test_a_bad_choice_is_refused(value, error):
    with pytest.raises(error, match="enabled must be"):
        npujax.kernels(value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ("", "{widest} ("),
        ("1", "{widest} ("),
        ("baseline", "baseline ("),
        ("mosaic", "{widest} ("),
        ("0", "off, because"),
    ],
)
def test_the_report_follows_the_environment(setting, line):
    done = run_python("-m", "npujax", NPUJAX_KERNELS=setting)
    assert f"jax: {jax.__version__}\n" in done.stdout, done.stderr
    assert "kernels: " + line.format(widest=native.instruction_sets()[-1]) in done.stdout


@pytest.mark.slow
def test_a_bad_environment_gets_one_line():
    done = run_python("-m", "npujax", NPUJAX_KERNELS="fast")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and re.match("error: NPUJAX_KERNELS must be .* got 'fast'", line)


@pytest.mark.usefixtures("default_choice")
def test_required_kernels():
    x = np.ones((2, 4), np.float32)
    with npujax.kernels(require=True):
        assert kernels_in(npujax.geglu, x) == {"activation_forward"}
        assert npujax.geglu(x[:0]).shape == (0, 2)
        assert npujax.moe_gate(x, 1)[0][0] == 0.25  # It has no kernel to require.
        with pytest.raises(RuntimeError, match=r"kernels are required.*has no exact GELU"):
            npujax.geglu(x, approximate=False)
        assert npujax.explain(npujax.geglu, x, approximate=False)[0].form == "formula"
    with pytest.raises(ValueError, match="require=True needs the kernels"):
        npujax.kernels(False, require=True)
