"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size, uneven_lengths
from npujax._ops.recurrent.conv import causal_conv1d
from npujax._ops.recurrent.delta import gated_delta_rule

_TAPS = 4


def calls(size: Size) -> list[Call]:
    packed = {"lengths": uneven_lengths(size.groups)}

    def delta_rule(*tokens: int | str) -> dict[str, tuple[int | str, ...]]:
        keys, gates = (*tokens, size.key_heads, size.head_width), (*tokens, size.heads)
        values = *gates, size.value_width
        return {"query": keys, "key": keys, "value": values, "log_decay": gates, "beta": gates}

    # With larger keys or gates, a state would grow from token to token.
    stable = {"key": size.head_width**-0.5 / 2, "log_decay": 1 / 64, "beta": 1 / 2}
    state = {"initial_state": (1, size.heads, size.head_width, size.value_width)}
    taps = {"weight": (_TAPS, size.width), "bias": (size.width,)}
    history = {"initial_state": (1, _TAPS - 1, size.width)}
    return [
        Call(
            gated_delta_rule,
            delta_rule(TOKENS),
            {"scale": 0.5},
            per_token=packed,
            scales=stable,
            positive=["beta"],
        ),
        Call(
            gated_delta_rule,
            delta_rule(1, TOKENS) | state,
            scales=stable,
            positive=["beta"],
            in_float32=["log_decay", "initial_state"],
            variant="delta rule, from a state",
        ),
        Call(causal_conv1d, {"x": (TOKENS, size.width)} | taps, per_token=packed),
        Call(
            causal_conv1d,
            {"x": (1, TOKENS, size.width)} | taps | history,
            variant="convolution, from a state",
        ),
    ]
