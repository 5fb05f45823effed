"""Packing for formats whose codes are bit fields of a word. cc/formats/bitfields.h mirrors it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import TILE_N, Packing


@dataclasses.dataclass(frozen=True)
class BitFields(Packing):
    """Codes in the order of an mma A fragment.

    A tile's words are [vector][g: 8][t: 4][c: 2][r: 2]. Each holds channel 2g + r alone, in
    chunk 2 * vector + c of the tile's inputs: pair i, half h is input 8i + 2t + h of the chunk.
    """

    bits: int
    tile_k: int

    def pack(self, fields: jax.Array) -> jax.Array:
        *stack, k, n = fields.shape
        k_tiles, n_tiles = k // self.tile_k, n // TILE_N
        fields = fields.astype(jnp.uint32) & np.uint32(2**self.bits - 1)
        # [matrix and K tile, vector, c, i, t, h, N tile, g, r]
        fields = fields.reshape(-1, self._vectors, 2, self._pairs, 4, 2, n_tiles, 8, 2)
        shifts = self._shifts.reshape(1, 1, 1, self._pairs, 1, 2, 1, 1, 1)
        words = (fields << shifts).sum(axis=(3, 5), dtype=jnp.uint32)
        return words.transpose(0, 4, 1, 5, 3, 2, 6).reshape(*stack, k_tiles, n_tiles, -1)

    def unpack(self, words: jax.Array) -> jax.Array:
        *stack, k_tiles, n_tiles, _ = words.shape
        words = words.reshape(-1, k_tiles, n_tiles, self._vectors, 8, 4, 2, 2)
        codes = self.unpack_rows(words.transpose(0, 2, 4, 7, 1, 3, 5, 6))
        return codes.reshape(*stack, n_tiles * TILE_N, -1).swapaxes(-1, -2)

    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        words = words.reshape(*words.shape[:2], self._vectors, 8, 4, 2, 2)
        tile, g, r = channels // TILE_N, channels % TILE_N // 2, channels % 2
        return self.unpack_rows(words[:, tile, :, g, :, :, r])

    @property
    def _vectors(self) -> int:
        """The 16-byte loads that each of a warp's lanes makes to read a tile."""
        return self.tile_words // 128

    @property
    def _pairs(self) -> int:
        return 16 // self.bits

    @property
    def _shifts(self) -> np.ndarray:
        """The lowest bit of each field, [i, h]."""
        i, h = np.ogrid[: self._pairs, :2]
        return np.asarray(16 * h + 8 * (i % 2) + self.bits * (i // 2), np.uint32)

    def unpack_rows(self, words: jax.Array) -> jax.Array:
        """[..., K tile, vector, t, c] -> int8 [..., K]."""
        *channels, k_tiles, _, _, _ = words.shape
        words = words.swapaxes(-1, -2)[..., None, :, None]
        to_top = (32 - self.bits - self._shifts)[:, None, :]
        codes = (words << jax.lax.broadcast_to_rank(to_top, words.ndim)).view(jnp.int32)
        codes >>= 32 - self.bits
        return codes.astype(jnp.int8).reshape(*channels, k_tiles * self.tile_k)


class PairBytes(BitFields):
    """Nibbles, with each pair in one byte, by which a kernel looks up both levels at once."""

    @property
    def _shifts(self) -> np.ndarray:
        i, h = np.ogrid[: self._pairs, :2]
        return np.asarray(8 * i + 4 * h, np.uint32)
