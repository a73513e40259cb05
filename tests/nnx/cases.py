"""Each layer, built and called once. The expected values take only its parameters from it."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from npujax import nnx as layers
from npujax import reference
from tests.case import Case
from tests.helpers import f64, normal


def case(kind, input_for, formula, **options):
    def f(**arguments):
        layer = kind(**arguments, rngs=nnx.Rngs(0))
        return layer(input_for(layer))

    def exact(**arguments):
        flags = dict.fromkeys(arguments.keys() & {"use_bias", "use_scale"}, True)
        layer = kind(**arguments | flags, rngs=nnx.Rngs(0))
        parameters = {name: f64(p[...]) for name, p in nnx.state(layer, nnx.Param).items()}
        return formula(input_for(layer), parameters, **arguments)

    return Case(f, exact, {}, options=options)


def linear(x, parameters, in_features, out_features, use_bias, **_):
    assert parameters["weight"].shape == (out_features, in_features)
    return reference.linear(x, parameters["weight"], parameters["bias"] if use_bias else None)


def embed(ids, parameters, num_embeddings, features, max_norm, norm_type, padding_idx, **_):
    table = parameters["weight"]
    assert padding_idx is None or not table[int(padding_idx)].any()
    assert table.shape == (num_embeddings, features)
    limit = np.inf if max_norm is None else max_norm
    return reference.embedding_renorm(table, ids, limit, norm_type)[ids]


def connection(x, parameters, sublayer, features, num_streams, num_iters):
    assert x.shape == (num_streams, features)
    h_in, h_post, logits = reference.mhc_pre(x, **parameters)
    h_res = reference.mhc_sinkhorn(logits, num_iters=num_iters)
    return reference.mhc_post(x, h_res, np.sin(h_in), h_post)


def head(x, parameters, features, num_streams):
    assert x.shape == (num_streams, features)
    return reference.mhc_head(x, **parameters)


def norm(x, parameters, num_features, epsilon, use_scale, **_):
    assert parameters["scale"].shape == (num_features,)
    return reference.rms_norm(x, parameters["scale"], epsilon=epsilon)


def attention(query, key, value, bias, mask, is_causal, **_):
    shown = None if mask is None else np.asarray(mask) != 0
    return reference.attention(query, key, value, bias, shown, is_causal=is_causal)


def streams(layer):
    return normal(0, (layer.num_streams, layer.features))


def expanded(x, num_streams):
    return np.stack([f64(x)] * num_streams, axis=-2)


LAYERS = {
    "Linear": case(
        layers.Linear,
        lambda layer: normal(0, layer.in_features),
        linear,
        in_features=3,
        out_features=4,
    ),
    "Embed": case(layers.Embed, lambda _: [0], embed, num_embeddings=3, features=4, max_norm=0.25),
    "HyperConnection": case(
        layers.HyperConnection, streams, connection, sublayer=jnp.sin, features=3, num_streams=2
    ),
    "HyperHead": case(layers.HyperHead, streams, head, features=3, num_streams=2),
    "RMSNorm": case(
        layers.RMSNorm, lambda layer: normal(0, layer.num_features), norm, num_features=3
    ),
    "dot_product_attention": Case(
        layers.dot_product_attention,
        attention,
        {"query": "t,4,2,3", "key": "t,5,2,3", "value": "t,5,2,3", "bias": "2,4,5"},
    ),
    "expand_streams": Case(layers.expand_streams, expanded, {"x": "t,5"}, {}, {"num_streams": 2}),
}
