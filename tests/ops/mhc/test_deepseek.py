"""Values and gradients against the DeepSeek-V4 modules of Hugging Face transformers."""

import jax
import numpy as np
import pytest
from flax import nnx

import npujax
import npujax.nnx
from npujax import reference
from tests.helpers import normal

torch = pytest.importorskip("torch")
deepseek = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

WIDTH = 24
EPS = {"norm_eps": 0.02, "hc_eps": 0.01}


def build(kind, n, norm_eps=1e-6, hc_eps=1e-6):
    """The module with random weights, and those as `(phi, alpha, bias)`."""
    config = deepseek.DeepseekV4Config(
        hidden_size=WIDTH, hc_mult=n, hc_sinkhorn_iters=7, rms_norm_eps=norm_eps, hc_eps=hc_eps
    )
    module = kind(config)
    named = {name.removeprefix("hc_"): p for name, p in module.named_parameters()}
    weights = [named[name] for name in ("fn", "scale", "base")]
    for seed, weight in enumerate(weights):
        weight.data = torch.from_numpy(normal(seed, weight.shape, scale=1 if seed else 0.1))
    return module, weights


def assert_close(got, tensor):
    """Their modules compute in float32 whatever they are given."""
    expected = tensor.detach().numpy()
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def compare(theirs, weights, ours, n):
    x = torch.from_numpy(normal(9, (2, 5, n, WIDTH))).requires_grad_()
    arrays = [tensor.detach().numpy() for tensor in (x, *weights)]
    expected = theirs(x)
    results, pull = jax.vjp(lambda *a: ours(npujax, *a), *arrays)
    grads = [normal(i, result.shape) for i, result in enumerate(results)]
    gradients = torch.autograd.grad(expected, [x, *weights], [*map(torch.from_numpy, grads)])
    for got, tensor in zip((*results, *pull(grads)), (*expected, *gradients), strict=True):
        assert_close(got, tensor)
    for got, tensor in zip(ours(reference, *arrays), expected, strict=True):
        assert_close(got, tensor)


@pytest.mark.parametrize("n", [2, 4, 8])
def test_the_hyper_connection(n):
    def ours(module, *arrays):
        h_in, h_post, logits = module.mhc_pre(*arrays, **EPS)
        return [h_post, module.mhc_sinkhorn(logits, eps=EPS["hc_eps"], num_iters=7), h_in]

    compare(*build(deepseek.DeepseekV4HyperConnection, n, **EPS), ours, n)


@pytest.mark.parametrize("n", [2, 4, 8])
def test_the_head(n):
    head, weights = build(deepseek.DeepseekV4HyperHead, n, **EPS)
    compare(lambda x: [head(x)], weights, lambda module, *a: [module.mhc_head(*a, **EPS)], n)


@pytest.mark.parametrize("n", [2, 4, 8])
@pytest.mark.slow
def test_our_layers_give_a_whole_decoder_layer(n):
    """Their own layer, with simple sublayers, shows which way round `h_res` is applied."""

    class Attention(torch.nn.Module):
        def forward(self, hidden_states, *args, **kwargs):
            return hidden_states.sin(), None

    class Mlp(torch.nn.Module):
        def forward(self, hidden_states, *args, **kwargs):
            return hidden_states.cos()

    theirs = deepseek.DeepseekV4DecoderLayer.__new__(deepseek.DeepseekV4DecoderLayer)
    torch.nn.Module.__init__(theirs)
    theirs.self_attn, theirs.mlp = Attention(), Mlp()
    theirs.input_layernorm = theirs.post_attention_layernorm = torch.nn.Identity()
    theirs.attn_hc, weights = build(deepseek.DeepseekV4HyperConnection, n)
    theirs.ffn_hc = theirs.attn_hc

    x = y = normal(9, (2, 5, n, WIDTH))
    for sublayer in (jax.numpy.sin, jax.numpy.cos):
        layer = npujax.nnx.HyperConnection(
            sublayer, WIDTH, num_streams=n, num_iters=7, rngs=nnx.Rngs(0)
        )
        layer.phi[...], layer.alpha[...], layer.bias[...] = (w.detach().numpy() for w in weights)
        y = layer(y)
    assert_close(y, theirs(torch.from_numpy(x)))
