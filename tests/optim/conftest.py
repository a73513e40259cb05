import pytest

from npujax import optim


@pytest.fixture(params=[optim.adam, optim.adamw, optim.bert_adam], ids=lambda f: f.__name__)
def make(request):
    return request.param
