"""Rounds float weights to a format."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq.array import QArray
from jaxq.checks import as_float_array, check_matrix, is_finite_float32, require
from jaxq.codes import pack
from jaxq.formats import get_format
from jaxq.layout import GROUP_SIZES, PER_CHANNEL, Format, pad_axis
from jaxq.scales import join_scales, round_to_half, split_scales
from jaxq.search import nearest_codes, search_asymmetric, search_symmetric


def quantize(
    w: ArrayLike, format: str, *, group_size: int | None = None, symmetric: bool = True
) -> QArray:
    """Quantizes a matrix, or a stack of them.

    Args:
        w: floats [..., K, N], as Flax stores a kernel. NaN and Inf are refused. Under `jit`,
            where they cannot be seen, they make their channel's outputs NaN.
        format: "int8", "int4" or "fp8".
        group_size: how many inputs share a scale: 32, 64, 128, or -1 for all of them. The
            default is -1 for 8-bit formats and 128 for the others.
        symmetric: if False, each group also gets a zero point. Not for fp8.
    """
    codec = get_format(format)
    group_size = resolve_group_size(codec, group_size)
    check_symmetric(codec, symmetric)
    w = as_float_array(w, "w")
    check_matrix(w, "w")
    require(w, is_finite_float32, "w holds NaN or Inf, or values too large for float32")
    qw: QArray = _quantize_stack(w, codec, group_size, bool(symmetric))
    return qw


def resolve_group_size(codec: Format, group_size: int | None) -> int:
    if group_size is None:
        return codec.default_group_size
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64, 128 or -1 (per channel); got {group_size!r}")
    return int(group_size)


def check_symmetric(codec: Format, symmetric: bool) -> None:
    if not symmetric and not codec.allows_zeros:
        raise ValueError(f"symmetric must be True for {codec.name}, which has no zero points")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize_stack(w: jax.Array, codec: Format, group_size: int, symmetric: bool) -> QArray:
    if w.ndim == 2:
        return _quantize_matrix(jax.lax.stop_gradient(w), codec, group_size, symmetric)
    # One matrix at a time, so that the search's temporaries stay small.
    qw: QArray = jax.lax.map(lambda inner: _quantize_stack(inner, codec, group_size, symmetric), w)
    return qw


def _quantize_matrix(w: jax.Array, codec: Format, group_size: int, symmetric: bool) -> QArray:
    k, n = w.shape
    length = k if group_size == PER_CHANNEL else group_size
    groups = pad_axis(w, 0, length).reshape(-1, length, n).astype(jnp.float32)

    if symmetric:
        scales, zeros = search_symmetric(groups, codec), None
    else:
        scales, zeros = search_asymmetric(groups, codec)
        zeros = round_to_half(zeros).astype(jnp.float32)
    scales = jnp.where(jnp.isfinite(groups).all(axis=1), scales, jnp.nan)

    # Choose the codes for the scales as they will be stored.
    scales = join_scales(*split_scales(scales, zeros, group_size))
    codes = nearest_codes(groups, scales, zeros, codec).reshape(-1, n)[:k]
    qw: QArray = pack(codes, scales, zeros, codec, group_size)
    return qw
