"""Packing for codes of 3, 5 and 6 bits, with no bit wasted."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.bitfields import BitFields
from jaxq._src.formats.layout import TILE_N, Packing


@dataclasses.dataclass(frozen=True)
class Dense(Packing):
    """`wide`'s words, of which each lane stores only the first `bits`.

    Their fields have spare top bits, which carry the lane's other words, so that a kernel gets
    those back with shifts and masks of whole words. A tile is [word][lane: 32].
    """

    bits: int
    wide: BitFields
    tile_k: int = 64

    def pack(self, fields: jax.Array) -> jax.Array:
        tiles = self.wide.pack(fields.astype(jnp.int32) & (2**self.bits - 1))
        shape = tiles.shape[:-1]
        by_lane = tiles.reshape(*shape, self.wide.bits // 4, 32, 4)
        words = [by_lane[..., v // 4, :, v % 4] for v in range(self.wide.bits)]
        for carrier, place, word, bit in self.moves():
            words[carrier] |= (words[word] >> bit & self.ones) << place
        return jnp.concatenate(words[: self.bits], axis=-1)

    def unpack(self, words: jax.Array) -> jax.Array:
        shape = words.shape[:-1]
        wide = self._widen(words.reshape(*shape, self.bits, 32))
        tiles = wide.reshape(*shape, self.wide.bits // 4, 4, 32).swapaxes(-1, -2)
        return self._extend_sign(self.wide.unpack(tiles.reshape(*shape, self.wide.tile_words)))

    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        tile, g, r = channels // TILE_N, channels % TILE_N // 2, channels % 2
        lanes = words.reshape(*words.shape[:2], self.bits, 8, 4)[:, tile, :, g]
        # [channel, K tile, vector, c, r, t]
        wide = self._widen(lanes).reshape(*lanes.shape[:2], self.wide.bits // 4, 2, 2, 4)
        own = jnp.where(r[:, None, None, None, None] == 0, wide[..., 0, :], wide[..., 1, :])
        return self._extend_sign(self.wide.unpack_rows(own.swapaxes(-1, -2)))

    @property
    def ones(self) -> np.uint32:
        """The lowest bit of every field."""
        return np.uint32((2**32 - 1) // (2**self.wide.bits - 1))

    def moves(self) -> Iterator[tuple[int, int, int, int]]:
        """For each spare bit: its word and place in a field, and those of the bit it carries."""
        spare = self.wide.bits - self.bits
        for j in range(self.bits * spare):
            yield j // spare, self.bits + j % spare, self.bits + j // self.bits, j % self.bits

    def _widen(self, stored: jax.Array) -> jax.Array:
        """[..., stored word, lane] -> [..., word, lane]. The spare bits stay as they are."""
        words = list(jnp.unstack(stored, axis=-2))
        words += [jnp.zeros_like(words[0])] * (self.wide.bits - self.bits)
        for carrier, place, word, bit in self.moves():
            words[word] |= (words[carrier] >> place & self.ones) << bit
        return jnp.stack(words, axis=-2)

    def _extend_sign(self, fields: jax.Array) -> jax.Array:
        return fields << (8 - self.bits) >> (8 - self.bits)
