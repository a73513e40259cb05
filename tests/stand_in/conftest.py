import dataclasses
import os

import pytest

from npujax.torch import _settings
from npujax.torch._device import usage


@pytest.fixture
def restored_settings():
    """For a test that calls `install` with options, which nothing public turns off again."""
    before, environment = dataclasses.asdict(_settings.current), os.environ.copy()
    yield
    vars(_settings.current).update(before)
    os.environ.update(environment)
    usage.fractions.clear()
