import pytest

from tests.helpers import run_python


@pytest.mark.slow
def test_on_four_devices():
    command = "-m", "pytest", "-q", "tests/ops/on_four_devices.py"
    done = run_python(*command, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert done.returncode == 0, done.stdout + done.stderr
