"""A converted module beside PyTorch's own run of it."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from npujax.torch import to_jax


class Module(nn.Module):
    """`forward(self, *inputs)` is given, and so are the attributes. A plain tensor is a buffer."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        for name, value in attributes.items():
            is_a_buffer = type(value) is torch.Tensor
            self.register_buffer(name, value) if is_a_buffer else setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def of_function(f):
    return Module(lambda self, *args, **kwargs: f(*args, **kwargs))


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def weight(*shape, seed=1):
    return nn.Parameter(random(*shape, seed=seed))


def array(tensor):
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    is_numpys = tensor.dtype.itemsize > 2 or not tensor.is_floating_point()
    return (tensor if is_numpys else tensor.float()).detach().cpu().numpy().astype(dtype)


def arrays(tree):
    return jax.tree.map(lambda x: array(x) if torch.is_tensor(x) else x, tree)


def converted(f, *inputs, **options):
    """What a function of tensors gives, jitted."""
    apply, params, buffers = to_jax(f if isinstance(f, nn.Module) else of_function(f))
    return jax.jit(apply)(params, buffers, *arrays(inputs), **options)[0]


def assert_close(got, expected, tolerance=1e-5):
    """Each array, to that share of its largest value."""
    got, expected = jax.tree.leaves(got), jax.tree.leaves(arrays(expected))
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (
            theirs.shape,
            jax.dtypes.canonicalize_dtype(theirs.dtype),
        )
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = (x.astype(np.promote_types(np.float64, _numpys(x))) for x in (ours, theirs))
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * largest)


def _numpys(x):
    return x.dtype if x.dtype.kind == "c" else np.float64


def gradients_of(module):
    named = module.named_parameters()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}


def assert_trains_alike(module, *inputs, loss=lambda output: output, tolerance=1e-5, **named):
    """The loss, the new buffers and the gradients are PyTorch's. The module is left as it is."""
    apply, params, buffers = to_jax(module)

    def objective(params, inputs, named):
        output, new_buffers = apply(params, buffers, *inputs, **named)
        return loss(output), new_buffers

    step = jax.jit(jax.value_and_grad(objective, has_aux=True))
    (value, new_buffers), gradients = step(params, *arrays((inputs, named)))
    eager = copy.deepcopy(module)
    expected = loss(eager(*inputs, **named))
    expected.backward()
    assert_close((value, new_buffers), (expected, dict(eager.named_buffers())), tolerance)
    # A gradient that should be zero is rounding alone, so all are measured against the largest.
    theirs = arrays(gradients_of(eager))
    assert_close(*(_joined(each) for each in (gradients, theirs)), tolerance)
    return gradients


def _joined(by_name):
    return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves(by_name)])
