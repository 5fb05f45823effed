"""How scales are stored: float16 per group, times a float32 power of two per channel.

That holds float16 checkpoints' scales exactly, and weights of any magnitude, in 16 bits a group.
In ternary, a channel whose groups share a scale that float16 cannot hold keeps it in float32.
"""

import jax
import jax.numpy as jnp

from jaxq._src.formats.layout import PER_CHANNEL, TileFormat

# A channel's largest group scale is raised to 2^14 or more, which leaves the most range below it.
_PEAK_EXPONENT = 15
_HALF_MAX = 65504
# Stored scales times this, times any code less its zero, fit float16. See cc/problem.h.
HALF_HEADROOM = 2.0**-9


def split_scales(
    scales: jax.Array, zeros: jax.Array | None, codec: TileFormat, group_size: int
) -> tuple[jax.Array, jax.Array | None]:
    """float32 [..., groups, N] -> (float32 [..., N], float16 [..., groups, N] or None)."""
    if group_size == PER_CHANNEL:
        return scales[..., 0, :], None
    reach = jnp.abs(scales)
    if zeros is not None:
        reach *= jnp.maximum(1, jnp.abs(zeros.astype(jnp.float32)) / 128)
    peak = reach.max(axis=-2)
    exponent = jnp.clip(jnp.frexp(peak)[1] - _PEAK_EXPONENT, -126, 126)
    # Halving scales that already fit float16 would round its subnormal ones.
    exponent = jnp.where(peak <= _HALF_MAX, jnp.minimum(exponent, 0), exponent)
    group_scales = scales * _power_of_two(-exponent)[..., None, :]
    channel_scales, halves = _power_of_two(exponent), round_to_half(group_scales)
    if not codec.keeps_shared_scales:
        return channel_scales, halves

    shared = ((reach == peak[..., None, :]) | (reach == 0)).all(axis=-2)
    moves = shared & (halves.astype(jnp.float32) != group_scales).any(axis=-2)
    # The groups keep a power of two, as large as leaves the channel's scale a normal number.
    shift = jnp.clip(jnp.frexp(peak)[1] + 125, 0, _PEAK_EXPONENT - 1)
    signs = (jnp.sign(scales) * _power_of_two(shift)[..., None, :]).astype(jnp.float16)
    return (
        jnp.where(moves, peak * _power_of_two(-shift), channel_scales),
        jnp.where(moves[..., None, :], signs, halves),
    )


def join_scales(channel_scales: jax.Array, group_scales: jax.Array | None) -> jax.Array:
    """The inverse of `split_scales`."""
    scales = channel_scales[..., None, :]
    return scales if group_scales is None else scales * group_scales.astype(jnp.float32)


def round_to_half(values: jax.Array) -> jax.Array:
    # Without the barrier XLA may drop a round trip through float16 as "excess precision".
    rounded: jax.Array = jax.lax.optimization_barrier(values.astype(jnp.float16))
    return rounded


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return ((exponent.astype(jnp.int32) + 127) << 23).view(jnp.float32)
