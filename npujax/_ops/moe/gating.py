"""`moe_gate`, in plain JAX."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.spoiling import spoiled
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.passes import Pass

_FEW = 16  # Up to so many are picked one by one, which is far faster than XLA's sort.


class Rule(NamedTuple):
    """The static arguments of `moe_gate`."""

    k: int
    score: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_score: str = "max"
    normalize: bool = False


@takes_wrapped_arrays
def moe_gate(
    logits: Array,
    k: int,
    *,
    score: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "max",
    normalize: bool = False,
    scale: Number = 1.0,
    eps: Number = 1e-20,
) -> tuple[jax.Array, jax.Array]:
    """Chooses `k` experts for each token, and weighs them.

        p       = softmax(logits) or sigmoid(logits)
        ids     = the k largest of p + bias, within the top_groups best groups
        weights = scale * p[ids], divided by (sum(p[ids]) + eps) if normalize

    The largest comes first, and a tie goes to the lower index. An expert whose logit or bias is
    NaN comes before all, with a weight of NaN.

    Args:
        logits: `[T, E]`, for `E` experts.
        k: It is static.
        score: "softmax" or "sigmoid".
        bias: `[E]`. It changes the choice but not the weights, and so has no gradient.
        groups: A divisor of `E`. A group is `E / groups` neighbouring experts.
        top_groups: How many groups a token may choose from.
        group_score: "max" ranks a group by its best expert, and "top2" by the sum of its best two.
        normalize: Whether a token's weights sum to `scale`.
        scale: The weights' factor.
        eps: What is added to their sum.

    Returns:
        `(weights, ids)`, both `[T, k]`: in the dtype of `logits`, and in int32.

    Raises:
        ValueError: A shape or an option is wrong, or the chosen groups have under `k` experts.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*moe_gate(jnp.log(jnp.array([[1.0, 1.0, 2.0]])), 2))
        [[0.5  0.25]] [[2 0]]
    """
    rule = Rule(
        checks.count("k", k),
        checks.choice("score", score, "softmax", "sigmoid"),
        checks.count("groups", groups),
        checks.count("top_groups", top_groups),
        checks.choice("group_score", group_score, "max", "top2"),
        checks.flag("normalize", normalize),
    )
    check_gate("logits", logits, bias, rule, "groups", "top_groups")
    numbers = checks.number("scale", scale), checks.number("eps", eps)
    weights, ids, _ = jitted_gate(
        logits, bias, checks.pack(numbers, checks.compute_dtype(logits, bias)), rule
    )
    return weights, ids


def check_gate(
    name: str, logits: Any, bias: Any, rule: Rule, groups_name: str, top_groups_name: str
) -> None:
    """The names are the caller's."""
    checks.floats(**{name: logits})
    checks.rank(name, logits, "T", "E")
    experts = logits.shape[1]
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, (experts,), "[E]", **{name: logits})
    if experts % rule.groups != 0:
        raise ValueError(
            f"{groups_name} must divide the {experts} experts of {name}, got {rule.groups}"
        )
    if rule.top_groups > rule.groups:
        raise ValueError(
            f"{top_groups_name} must be at most {groups_name}, {rule.groups}, got {rule.top_groups}"
        )
    choices = experts // rule.groups * rule.top_groups
    if rule.k > choices:
        raise ValueError(
            f"k must be at most the {choices} experts of {name} that {top_groups_name} of the"
            f" {groups_name} hold, got {rule.k}"
        )


def gate(logits: jax.Array, bias: jax.Array | None, numbers: jax.Array, *, rule: Rule) -> Any:
    """`(weights, ids, p)`"""
    scale, eps = numbers
    wide = logits.astype(numbers.dtype)
    p = jax.nn.softmax(wide) if rule.score == "softmax" else jax.nn.sigmoid(wide)
    biased = p if bias is None else p + bias.astype(p.dtype)[None, :]
    merit = _above_minus_infinity(lax.stop_gradient(biased))
    if rule.top_groups < rule.groups:
        merit = _within_the_best_groups(merit, rule)
    ids = _best(merit, rule.k)
    weights = jnp.take_along_axis(p, ids, axis=1, mode="promise_in_bounds")
    if bias is not None:
        weights = spoiled(weights, jnp.isnan(bias)[ids])
    if rule.normalize:
        weights /= weights.sum(1, keepdims=True) + eps
    return (scale * weights).astype(logits.dtype), ids, p


def _above_minus_infinity(merit: jax.Array) -> jax.Array:
    """That marks what may not be chosen. A NaN is chosen first, so that it shows."""
    return jnp.where(jnp.isnan(merit), jnp.inf, jnp.maximum(merit, jnp.finfo(merit.dtype).min))


def _best(merit: jax.Array, count: int) -> jax.Array:
    """The indices of the largest in each row. XLA would gather split rows for `lax.top_k`."""
    index = lax.broadcasted_iota(jnp.int32, merit.shape, merit.ndim - 1)
    if count > _FEW:
        return lax.sort((-merit, index), is_stable=True)[1][..., :count]
    taken = []
    for _ in range(count):
        taken.append(lax.argmax(merit, merit.ndim - 1, jnp.int32)[..., None])
        merit = jnp.where(index == taken[-1], -jnp.inf, merit)
    return jnp.concatenate(taken, -1)


def _within_the_best_groups(merit: jax.Array, rule: Rule) -> jax.Array:
    tokens, experts = merit.shape
    by_group = merit.reshape(tokens, rule.groups, experts // rule.groups)
    counted = min(2, by_group.shape[2]) if rule.group_score == "top2" else 1
    best = jnp.take_along_axis(by_group, _best(by_group, counted), 2, mode="promise_in_bounds")
    group_merit = best.sum(-1)
    chosen = _best(_above_minus_infinity(group_merit), rule.top_groups)
    group = jnp.arange(rule.groups, dtype=jnp.int32)
    is_chosen = (chosen[:, :, None] == group[None, None, :]).any(1)
    return jnp.where(is_chosen[..., None], by_group, -jnp.inf).reshape(tokens, experts)


_gate = Pass(gate, name="moe_gate")


@partial(jax.jit, static_argnums=3)
def jitted_gate(logits: jax.Array, bias: jax.Array | None, numbers: jax.Array, rule: Rule) -> Any:
    specs = (PartitionSpec(spec_of(logits)[0]),) * 3
    arguments = vary_alike((logits, bias, numbers))
    return automatically_sharded(partial(_gate, rule=rule), specs, *arguments)
