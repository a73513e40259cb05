"""What `help`, completion and `repr` show."""

import importlib
import inspect
import pydoc

import jax.numpy as jnp
import optax
import pytest

import npujax
from npujax import optim
from tests.test_api import MODULES as SUFFIXES

MODULES = [importlib.import_module(f"npujax{suffix}") for suffix in SUFFIXES]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_signatures_name_their_types_as_the_source_does(module):
    for name in module.__all__:
        f = getattr(module, name)
        if inspect.isclass(f):
            f = f.__new__ if issubclass(f, tuple) else f.__init__
        if inspect.isfunction(f):
            shown = str(inspect.signature(f))
            assert not any(part in shown for part in ("jax.jaxlib", "._", "Annotated")), name


def test_help_says_array():
    assert "var: 'Array'," in pydoc.plaintext.document(npujax.bert_apply_adam)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_completion_offers_only_public_names(module):
    offered = {name for name in dir(module) if not name.startswith(("_", "pytest_"))}
    submodules = {other.__name__.removeprefix(f"{module.__name__}.") for other in MODULES}
    assert offered <= {*module.__all__, *submodules} and set(module.__all__) <= set(dir(module))


def test_an_optimizer_shows_its_name_and_settings():
    assert repr(optim.adam(0.001, 0.5, nesterov=True, moment_dtype=jnp.bfloat16)) == (
        "adam(learning_rate=0.001, b1=0.5, b2=0.999, eps=1e-08, nesterov=True,"
        " moment_dtype=bfloat16, compensated=False, eps_root=0.0, lr_scale=None)"
    )
    scheduled = optim.bert_adam(optax.cosine_decay_schedule(1, 9), mask={"bias": False})
    assert repr(scheduled).startswith("bert_adam(learning_rate=<function cosine_decay_schedule>,")
    assert "max_grad_norm=1.0, correct_bias=False, mask={'bias': False}," in repr(scheduled)
    assert "update=<built-in function abs>" in repr(scheduled._replace(update=abs))
