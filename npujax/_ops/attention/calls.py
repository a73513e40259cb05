"""The family's rows of the table of example calls."""

from functools import partial
from typing import Any

import jax
import numpy as np

from npujax._core.calls import TOKENS, Call, Size, uneven_lengths
from npujax._ops.attention.api import attention, packed_attention
from npujax._ops.attention.softmax import scaled_masked_softmax


def calls(size: Size) -> list[Call]:
    sink, scale = {"sink": (size.heads,)}, {"scale": 0.5}
    # The batch stands for the tokens in `attention`: it is what can be split.
    batched = _heads(size, (TOKENS, 4), (TOKENS, 5)) | sink | {"bias": (size.heads, 4, 5)}
    return [
        Call(attention, batched, scale, {"is_causal": True, "return_residual": True}),
        Call(
            packed_attention,
            _heads(size, (TOKENS,), (TOKENS,)) | sink,
            scale,
            per_token={"query_lengths": uneven_lengths(size.groups)},
            # In a sequence of two, one large weight would leave the gradients only a few digits.
            scales={"query": 0.5, "key": 0.5},
        ),
        Call(
            scaled_masked_softmax,
            {"x": (TOKENS, 4, size.outputs)},
            scale,
            {"mask": np.arange(size.outputs) != 1},
        ),
        *_on_long_sequences(size),
        *_hard_for_libraries(),
    ]


def _heads(
    size: Size, queries: tuple[Any, ...], keys: tuple[Any, ...]
) -> dict[str, tuple[Any, ...]]:
    """`queries` and `keys` are the axes before the heads."""
    return {
        "query": (*queries, size.heads, size.head_width),
        "key": (*keys, size.key_heads, size.head_width),
        "value": (*keys, size.key_heads, size.value_width),
    }


def _on_long_sequences(size: Size) -> list[Call]:
    length = max(size.tokens // 4 * 2, 2)
    even, any_length = (_heads(size, (2, n), (2, n)) for n in (length, (size.tokens + 1) // 2))
    causal = {"is_causal": True}

    def mask(tokens: np.ndarray) -> np.ndarray:
        """Some queries are masked whole."""
        random = np.random.default_rng(0)
        return (random.random((length, length)) > 1 / 8) & (random.random((length, 1)) > 1 / 8)

    with_padding = {"query_lengths": uneven_lengths(size.groups, most=size.tokens - 3)}
    return [
        Call(attention, any_length, options=causal, variant="attention, causal"),
        Call(attention, even, per_token={"mask": mask}, variant="attention, masked"),
        Call(
            attention,
            even | {"sink": (size.heads,)},
            options=causal | {"local_window_size": (100, 0)},
            variant="attention, sliding",
        ),
        Call(
            packed_attention,
            _heads(size, (TOKENS,), (TOKENS,)),
            options=causal,
            per_token=with_padding,
            variant="packed_attention, causal",
        ),
        Call(
            scaled_masked_softmax,
            {"x": (size.heads, TOKENS, TOKENS)},
            options=causal,
            variant="scaled_masked_softmax, causal",
        ),
    ]


def _hard_for_libraries() -> list[Call]:
    """Calls that a GPU's library gets wrong, unless npujax pads or declines them."""

    def row(name: str, f: Any, *shape: int, **options: Any) -> Call:
        shapes = dict.fromkeys(["query", "key", "value"], shape)
        return Call(f, shapes, options=options, is_for_gpus=True, variant=f"attention, {name}")

    def low_logits(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """One feature takes 128 from every logit."""
        query, key = query.at[..., 0].set(32), key.at[..., 0].set(-32)
        return attention(query, key, value, mask=np.tri(192, dtype=bool))

    shared_mask = np.random.default_rng(0).random((2, 2, 128, 128)) > 1 / 8
    return [
        row("72 long", attention, 1, 72, 2, 64, local_window_size=20),
        row("no keys", attention, 1, 512, 2, 64, local_window_size=(-200, 0)),
        row("low lse", low_logits, 1, 192, 2, 64),
        row("wide", attention, 1, 128, 2, 256),
        row("batch", jax.vmap(attention), 2, 2**15, 2, 1, 8),
        row("vmap", jax.vmap(partial(attention, mask=shared_mask)), 3, 2, 128, 2, 64),
    ]
