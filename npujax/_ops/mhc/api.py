"""The mHC operators that cross the streams. Their gradient rules are in `gradients.py`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.sharding import broadcast_param_like, spec_of, with_spec
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.parameters import with_shared_parameters
from npujax._ops.mhc import formula, gradients
from npujax._ops.mhc.formula import Gates, PreResults


@takes_wrapped_arrays
def mhc_pre(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    *,
    gamma: Array | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The first third of a hyper-connection: the sublayer's input, and the streams' coefficients.

    With `x` flattened to `[..., n*D]` in the first two lines:

        inv_rms = rsqrt(mean(x * x) + norm_eps)
        h_mix   = (x * gamma) @ phi.T
        p, q, r = split(h_mix * inv_rms, [n, n, n*n])     # bias splits the same way
        h_pre   = sigmoid(alpha[0] * p + bias_p) + hc_eps
        h_post  = 2 * sigmoid(alpha[1] * q + bias_q)
        h_res   = reshape(alpha[2] * r + bias_r, [n, n])
        h_in    = sum_i h_pre[i] * x[i]

    The products are true float32, never a GPU's TF32. An all-zero token has finite values and
    gradients. Where a token's squares sum past float32's 3e38, as from values of 2e17 in 4 streams
    of 2560, `inv_rms` is 0 and the coefficients come from `bias` alone.

    Args:
        x: The streams, `[..., n, D]`.
        phi: `[2n + n*n, n*D]`, or `[2n, n*D]` for no `h_res`. The parameters have any float dtypes.
        alpha: `[3]`, or `[2]` for no `h_res`.
        bias: One number for each row of `phi`.
        gamma: `[n, D]`. None means ones.
        norm_eps: Added to the mean square.
        hc_eps: Added to `h_pre`.

    Returns:
        `(h_in, h_post, h_res)`. `h_in` is `[..., D]` in `x`'s dtype. `h_post` `[..., n]` and
        `h_res` `[..., n, n]` are at least float32. `h_res` holds logits for `mhc_sinkhorn`, or is
        None.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[2.0], [4.0]])
        >>> h_in, h_post, h_res = mhc_pre(x, jnp.zeros((8, 2)), jnp.ones(3), jnp.zeros(8), hc_eps=0)
        >>> print(h_in, h_post, h_res.shape)
        [3.] [1. 1.] (2, 2)
    """
    epsilons = check_pre_types(x, phi, alpha, bias, gamma, norm_eps, hc_eps)
    return _jitted_mhc_pre(x, phi, alpha, bias, gamma, epsilons)


@takes_wrapped_arrays
def mhc_head(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    *,
    gamma: Array | None = None,
    norm_eps: Number = 1e-6,
    hc_eps: Number = 1e-6,
) -> jax.Array:
    """Collapses the streams after the last layer: `mhc_pre`'s `h_in` alone.

    The other arguments are those of `npujax.mhc_pre`.

    Args:
        phi: `[n, n*D]`.
        alpha: `[1]`.
        bias: `[n]`.

    Returns:
        `[..., D]`, in `x`'s dtype.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[2.0], [4.0]])
        >>> print(mhc_head(x, jnp.eye(2), jnp.zeros(1), jnp.zeros(2), hc_eps=0))
        [3.]
    """
    epsilons = check_pre_types(x, phi, alpha, bias, gamma, norm_eps, hc_eps)
    return _jitted_mhc_head(x, phi, alpha, bias, gamma, epsilons)


@takes_wrapped_arrays
def mhc_post(x: Array, h_res: Array | None, h_out: Array, h_post: Array) -> jax.Array:
    """The last third of a hyper-connection: mixes the streams, and adds the sublayer's result.

        y[j] = h_post[j] * h_out + sum_i h_res[i, j] * x[i]

    Args:
        x: The streams, `[..., n, D]`.
        h_res: `[..., n, n]`, or None for the identity. The sum runs over its **first** index, where
            some libraries use the transpose.
        h_out: The sublayer's result, `[..., D]` in `x`'s dtype.
        h_post: `[..., n]`.

    Returns:
        The new streams, in `x`'s shape and dtype.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> x = jnp.array([[1.0], [10.0]])
        >>> first_to_second = jnp.array([[0.0, 1.0], [0.0, 0.0]])
        >>> mhc_post(x, first_to_second, jnp.array([100.0]), jnp.array([1.0, 2.0]))
        Array([[100.],
               [201.]], dtype=float32)
    """
    check_post_types(x, h_res, h_out, h_post)
    return _jitted_mhc_post(x, h_res, h_out, h_post)


def check_post_types(x: Array, h_res: Array | None, h_out: Array, h_post: Array) -> None:
    """The shapes are checked inside `jit`, where that costs nothing after the first call."""
    checks.floats(x=x, h_out=h_out, h_post=h_post)
    if h_res is not None:
        checks.floats(h_res=h_res)
    checks.same_dtype("h_out", h_out, "x", x)


def check_post_shapes(x: Array, h_res: Array | None, h_out: Array, h_post: Array) -> None:
    checks.rank("x", x, "...", "n", "D")
    *lead, n, width = x.shape
    if h_res is not None:
        checks.shape("h_res", h_res, (*lead, n, n), "[..., n, n]", x=x)
    checks.shape("h_out", h_out, (*lead, width), "[..., D]", x=x)
    checks.shape("h_post", h_post, (*lead, n), "[..., n]", x=x)


def check_pre_types(
    x: Array,
    phi: Array,
    alpha: Array,
    bias: Array,
    gamma: Array | None,
    norm_eps: Number,
    hc_eps: Number,
) -> Array:
    """Returns the two epsilons as one array, in the dtype to compute in."""
    checks.floats(x=x, phi=phi, alpha=alpha, bias=bias)
    if gamma is not None:
        checks.floats(gamma=gamma)
    epsilons = checks.number("norm_eps", norm_eps), checks.number("hc_eps", hc_eps)
    return checks.pack(epsilons, checks.compute_dtype(x, phi, alpha, bias, gamma))


def check_pre_shapes(
    x: Array, phi: Array, alpha: Array, gamma: Array | None, allowed_groups: tuple[int, ...]
) -> None:
    """`alpha` has one element for each group of `phi`'s rows: `h_pre`'s, `h_post`'s, `h_res`'s."""
    checks.rank("x", x, "...", "n", "D")
    n, width = x.shape[-2:]
    if alpha.ndim != 1 or alpha.shape[0] not in allowed_groups:
        allowed = " or ".join(f"({groups},)" for groups in allowed_groups)
        raise ValueError(f"alpha must have shape {allowed}, got {alpha.shape}")
    groups = alpha.shape[0]
    layout = {1: "[n, n*D]", 2: "[2n, n*D]", 3: "[2n + n*n, n*D]"}[groups]
    rows = sum(_group_sizes(n, groups))
    checks.shape("phi", phi, (rows, n * width), layout, x=x, alpha=alpha)
    if gamma is not None:
        checks.shape("gamma", gamma, (n, width), "[n, D]", x=x)


def _group_sizes(n: int, groups: int) -> tuple[int, ...]:
    return (n, n, n * n)[:groups]


def fold(
    x: jax.Array, phi: jax.Array, alpha: jax.Array, gamma: jax.Array | None, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """`phi * gamma` as `[k, n, D]`, which spares a pass over the streams, and `alpha` as `[k]`."""
    weight = with_spec(phi, ()).astype(dtype).reshape(len(phi), *x.shape[-2:])
    weight = with_spec(weight, (None, *spec_of(x)[-2:]), x)
    if gamma is not None:
        weight *= broadcast_param_like(gamma.astype(dtype), weight)
    alphas = jnp.unstack(alpha.astype(dtype))
    sizes = _group_sizes(x.shape[-2], len(alphas))
    scale = jnp.concatenate([jnp.broadcast_to(alphas[i], (size,)) for i, size in enumerate(sizes)])
    return weight, scale


def pre_in_full(
    x: jax.Array,
    phi: jax.Array,
    alpha: jax.Array,
    bias: jax.Array,
    gamma: jax.Array | None,
    epsilons: jax.Array,
    allowed_groups: tuple[int, ...] = (3, 2),
    in_hf32: bool = False,
) -> PreResults:
    check_pre_shapes(x, phi, alpha, gamma, allowed_groups)
    checks.shape("bias", bias, phi.shape[:1], "one for each row of phi")
    weight, scale = fold(x, phi, alpha, gamma, epsilons.dtype)
    norm_eps, hc_eps = jnp.unstack(epsilons)
    gates = Gates(weight, scale, bias.astype(epsilons.dtype), norm_eps, hc_eps)
    rough_mix = _mix_in_hf32(x, phi, alpha, gamma, epsilons.dtype) if in_hf32 else None
    groups = len(alpha)

    def of_tokens(tokens: tuple[jax.Array, jax.Array | None], gates: Gates) -> PreResults:
        x, rough_mix = tokens
        return gradients.pre(groups, x, gates, rough_mix)

    return with_shared_parameters(of_tokens, (x, rough_mix), gates)


def _mix_in_hf32(
    x: jax.Array, phi: jax.Array, alpha: jax.Array, gamma: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    def rounded(value: jax.Array) -> jax.Array:
        constant = jax.lax.stop_gradient(value)
        # The difference is 0, and lets a second derivative through.
        return formula.with_ten_mantissa_bits(constant) + (value - constant)

    scaled = x.astype(dtype)
    if gamma is not None:
        scaled *= broadcast_param_like(gamma.astype(dtype), scaled)
    weight, _ = fold(x, phi, alpha, None, dtype)
    return formula.project(rounded(scaled), rounded(weight))


@jax.jit
def _jitted_mhc_pre(
    x: jax.Array,
    phi: jax.Array,
    alpha: jax.Array,
    bias: jax.Array,
    gamma: jax.Array | None,
    epsilons: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    results = pre_in_full(x, phi, alpha, bias, gamma, epsilons)
    return results.h_in, results.h_post, results.h_res


@jax.jit
def _jitted_mhc_head(
    x: jax.Array,
    phi: jax.Array,
    alpha: jax.Array,
    bias: jax.Array,
    gamma: jax.Array | None,
    epsilons: jax.Array,
) -> jax.Array:
    return pre_in_full(x, phi, alpha, bias, gamma, epsilons, allowed_groups=(1,)).h_in


@jax.jit
def _jitted_mhc_post(
    x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> jax.Array:
    check_post_shapes(x, h_res, h_out, h_post)
    dtype = checks.compute_dtype(x, h_res, h_post)
    h_res = None if h_res is None else h_res.astype(dtype)
    return gradients.post(x, h_res, h_out, h_post.astype(dtype))
