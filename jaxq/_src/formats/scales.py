"""How scales are stored: a narrow number for each group, times a float32 for each channel.

The channel's is a power of two unless noted, so weights of any magnitude lose nothing to it.
"""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.floats import exponent_of, power_of_two, round_mantissa, round_to_half
from jaxq._src.formats.levels import E4M3

# A channel's largest group scale is raised to 2^14 or more, which leaves the most range below it.
_PEAK_EXPONENT = 15
_HALF_MAX = 65504
# Stored scales times this, times any code less its zero, fit float16. See cc/problem.h.
HALF_HEADROOM = 2.0**-9


class ScaleType(abc.ABC):
    dtype: ClassVar[np.dtype]  # Of a QArray's group scales.

    @abc.abstractmethod
    def split(self, scales: jax.Array, zeros: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """float32 [..., groups, N] -> float32 [..., N], and the stored [..., groups, N]."""

    @abc.abstractmethod
    def decode(self, stored: jax.Array) -> jax.Array:
        """Group scales as float32."""


@dataclasses.dataclass(frozen=True)
class HalfScales(ScaleType):
    """float16, which holds the scales of float16 and bfloat16 checkpoints exactly."""

    # Whether a scale that all of a channel's groups share keeps its full float32 precision.
    keeps_shared: bool = False

    dtype = np.dtype(np.float16)

    def split(self, scales: jax.Array, zeros: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        reach = jnp.abs(scales)
        if zeros is not None:
            reach *= jnp.maximum(1, jnp.abs(zeros.astype(jnp.float32)) / 128)
        peak = reach.max(axis=-2)
        exponent = jnp.clip(jnp.frexp(peak)[1] - _PEAK_EXPONENT, -126, 126)
        # Halving scales that already fit float16 would round its subnormal ones.
        exponent = jnp.where(peak <= _HALF_MAX, jnp.minimum(exponent, 0), exponent)
        group_scales = scales * power_of_two(-exponent)[..., None, :]
        channel_scales, halves = power_of_two(exponent), round_to_half(group_scales)
        if not self.keeps_shared:
            return channel_scales, halves

        shared = ((reach == peak[..., None, :]) | (reach == 0)).all(axis=-2)
        moves = shared & (halves.astype(jnp.float32) != group_scales).any(axis=-2)
        # The groups keep a power of two, as large as leaves the channel's scale a normal number.
        shift = jnp.clip(jnp.frexp(peak)[1] + 125, 0, _PEAK_EXPONENT - 1)
        signs = (jnp.sign(scales) * power_of_two(shift)[..., None, :]).astype(jnp.float16)
        return (
            jnp.where(moves, peak * power_of_two(-shift), channel_scales),
            jnp.where(moves[..., None, :], signs, halves),
        )

    def decode(self, stored: jax.Array) -> jax.Array:
        return stored.astype(jnp.float32)


class ByteScales(ScaleType):
    """A float of 8 bits, of which only the size is kept: its sign must go into the codes.

    A channel's largest is raised as far as it can go without passing 448.
    """

    dtype = np.dtype(np.uint8)
    mantissa_bits: ClassVar[int]

    def round(self, scales: jax.Array) -> jax.Array:
        """As `split` rounds those that are not far below their channel's largest."""
        return round_mantissa(scales, self.mantissa_bits, self.mantissa_bits - 126)

    def split(self, scales: jax.Array, zeros: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        is_finite = jnp.isfinite(scales)
        sizes = jnp.where(is_finite, jnp.abs(scales), 0)
        peak = self.round(sizes.max(axis=-2))
        exponent = jnp.maximum(exponent_of(peak) - 8, -126)
        exponent += (peak * power_of_two(-exponent) > E4M3.high).astype(jnp.int32)
        stored = self._encode(sizes * power_of_two(-exponent)[..., None, :])
        # No byte stands for NaN, so it spoils the channel.
        return jnp.where(is_finite.all(axis=-2), power_of_two(exponent), jnp.nan), stored

    @abc.abstractmethod
    def _encode(self, sizes: jax.Array) -> jax.Array: ...


class _E8m0Scales(ByteScales):
    """The byte b is 2^(b - 127), but for 0, which is 0."""

    mantissa_bits = 0

    def _encode(self, sizes: jax.Array) -> jax.Array:
        return (exponent_of(self.round(sizes)) + 127).astype(jnp.uint8)

    def decode(self, stored: jax.Array) -> jax.Array:
        return power_of_two(stored.astype(jnp.int32) - 127)


class _E4m3Scales(ByteScales):
    """The channel's scale may be any float: that of a checkpoint's tensor."""

    mantissa_bits = 3

    def _encode(self, sizes: jax.Array) -> jax.Array:
        return E4M3.encode(E4M3.round(sizes, None), None).view(jnp.uint8)

    def decode(self, stored: jax.Array) -> jax.Array:
        return stored.view(E4M3.dtype).astype(jnp.float32)


E8M0_SCALES, E4M3_SCALES = _E8m0Scales(), _E4m3Scales()
