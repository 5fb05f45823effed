"""Packed weights whose scales and levels can be differentiated, while their codes stay fixed.

A QArray's own scales cannot serve: they are float16 near the top of its range, where a gradient
would round to zero.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat, count_groups, pad_axis
from jaxq._src.formats.scales import E8M0_SCALES, HalfScales

# A level moves every sixteenth weight of a matrix at once, so it takes smaller steps than a scale.
_LEVEL_UNIT = 1 / 16


class Changes(NamedTuple):
    """float32 arrays, where zero changes nothing. Those that a format cannot store are None."""

    channels: jax.Array | None  # [..., N]: the logarithm of a factor.
    groups: jax.Array | None  # [..., groups, N]: likewise.
    levels: jax.Array | None  # [..., 16]: what is added, in _LEVEL_UNIT.

    @classmethod
    def none_for(cls, qw: QArray) -> Self:
        *stack, k, n = qw.shape
        scale_type = qw.codec.scale_type if isinstance(qw.codec, TileFormat) else None
        has_groups = qw.group_size != PER_CHANNEL and isinstance(scale_type, HalfScales)
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        return cls(
            None if scale_type is E8M0_SCALES else zeros((*stack, n)),
            zeros((*stack, count_groups(k, qw.group_size), n)) if has_groups else None,
            None if qw.levels is None else zeros(qw.levels.shape),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rescaled:
    """Stands for a QArray in `matmul` and under `accelerate`."""

    base: QArray
    changes: Changes

    # `jaxq.matmul`. Its module imports this one, and so sets it.
    _matmul: ClassVar[Callable[..., jax.Array]]
    __array_ufunc__: ClassVar[None] = None  # So that NumPy leaves `x @ self` to this class.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        return Rescaled._matmul(x, self)

    def after_transform(self) -> jax.Array:
        """float32 [..., K, N]: the weights that multiply an input once it is transformed."""
        qw = self._with_levels(jax.lax.stop_gradient(self.base))
        codes, scales, zeros = qw.storage.unpack(qw)
        return qw.storage.weights(qw, (codes, self._scaled(scales), zeros))

    def dequantize(self) -> jax.Array:
        weights, transform = self.after_transform(), jax.lax.stop_gradient(self.base.transform)
        return weights if transform is None else transform.undo(weights.mT).mT

    def rows(self, ids: jax.Array) -> jax.Array:
        """`dequantize().T[ids]`, reading only those channels of one matrix."""
        flat = jnp.clip(ids.reshape(-1).astype(jnp.int32), 0, self.shape[-1] - 1)
        channels, groups, levels = self.changes
        channels, groups = jax.tree.map(lambda part: part[..., flat], (channels, groups))
        weights = Rescaled(self.base[..., flat], Changes(channels, groups, levels)).dequantize()
        return weights.T.reshape(*ids.shape, self.shape[0])

    @jax.jit
    def merged(self) -> QArray:
        """With the changes rounded into the scales."""
        qw, codec = self._with_levels(self.base), self.base.codec
        if self.changes.groups is not None and isinstance(codec, TileFormat):
            _, scales, zeros = qw.storage.unpack(qw)
            channel_scales, halves = codec.scale_type.split(self._scaled(scales), zeros)
            group_scales = pad_axis(halves, -1, TILE_N)
            return dataclasses.replace(qw, channel_scales=channel_scales, group_scales=group_scales)
        if self.changes.channels is None:
            return qw
        factors = jnp.exp(self.changes.channels)
        lows = None if qw.lows is None else qw.lows * factors
        return dataclasses.replace(qw, channel_scales=qw.channel_scales * factors, lows=lows)

    def _with_levels(self, qw: QArray) -> QArray:
        if qw.levels is None or self.changes.levels is None:
            return qw
        unit = _LEVEL_UNIT * jnp.abs(qw.levels).max(axis=-1, keepdims=True)
        return dataclasses.replace(qw, levels=qw.levels + unit * self.changes.levels)

    def _scaled(self, scales: jax.Array) -> jax.Array:
        channels, groups, _ = self.changes
        if channels is None:
            return scales
        return scales * jnp.exp(channels[..., None, :] + (0 if groups is None else groups))
