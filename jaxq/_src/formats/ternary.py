"""ternary: five digits to a byte, in PTQ1_0's code. cc/formats/ternary.h mirrors it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import TILE_N, Packing

DIGITS_PER_BYTE = 5

_POWERS = 3 ** np.arange(DIGITS_PER_BYTE, dtype=np.uint32)
_BYTE_SHIFTS = np.arange(0, 32, 8, dtype=np.uint32)
_FIELD_SHIFTS = np.arange(0, 8, 2, dtype=np.uint32)
_DENSE_WORDS = 96  # Of a tile: three for each lane. A byte for each lane follows them.


def join_digits(digits: jax.Array, axis: int) -> jax.Array:
    """Five digits along `axis`, the most significant first -> a fraction of 256, in uint32."""
    powers = _along(_POWERS[::-1], axis, digits.ndim)
    return (256 * (digits.astype(jnp.uint32) * powers).sum(axis, dtype=jnp.uint32) + 242) // 243


def split_digits(fractions: jax.Array, axis: int) -> jax.Array:
    """The inverse of `join_digits`. Every byte has digits, even those that it never gives."""
    fractions = jnp.expand_dims(fractions.astype(jnp.uint32), axis)
    return 3 * (fractions * _along(_POWERS, axis, fractions.ndim) & 255) >> 8


class Digits(Packing):
    """Lane 4g + t has 16 quads of digits, [chunk: 8][r: 2], each for channel 2g + r alone.

    Place 2h + i of a quad is input 8i + 2t + h of its chunk. Quad 5w + n is digit n of the four
    bytes of the lane's word w, and the last quad is the 2-bit fields of the lane's byte.
    """

    bits = 2
    tile_k = 128
    tile_words = 104

    def pack(self, fields: jax.Array) -> jax.Array:
        *stack, k, n = fields.shape
        # [matrix and K tile, chunk, i, t, h, N tile, g, r]
        digits = (fields + 1).astype(jnp.uint8).reshape(-1, 8, 2, 4, 2, n // TILE_N, 8, 2)
        quads = digits.transpose(0, 5, 1, 7, 6, 3, 4, 2).reshape(-1, 16, 32, 4)
        fractions = join_digits(quads[:, :15].reshape(-1, 3, DIGITS_PER_BYTE, 32, 4), 2)
        last = _join_fields(quads[:, 15], _FIELD_SHIFTS).reshape(-1, 8, 4)
        tiles = jnp.concatenate([fractions.reshape(-1, _DENSE_WORDS, 4), last], axis=1)
        return _join_fields(tiles, _BYTE_SHIFTS).reshape(*stack, k // self.tile_k, n // TILE_N, -1)

    def unpack(self, words: jax.Array) -> jax.Array:
        *stack, k_tiles, n_tiles, _ = words.shape
        dense, last = _by_pair(words.reshape(-1, k_tiles, n_tiles, self.tile_words))
        codes = _unpack_pairs(dense.transpose(0, 2, 4, 1, 3, 5), last.transpose(0, 2, 3, 1))
        return codes.reshape(*stack, n_tiles * TILE_N, -1).swapaxes(-1, -2)

    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        tile, g, r = channels // TILE_N, channels % TILE_N // 2, channels % 2
        first_lanes = np.arange(_DENSE_WORDS, dtype=np.int32).reshape(1, 3, 32)[..., :4]
        dense = first_lanes + 4 * g[:, None, None]
        pairs = _unpack_pairs(
            words[:, tile[:, None, None], dense].swapaxes(0, 1), words[:, tile, _DENSE_WORDS + g].T
        )
        return jnp.where(r[:, None] == 0, pairs[:, 0], pairs[:, 1])


def _by_pair(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Tiles -> their words [..., w, g, t], and the words [..., g] that hold four lanes' bytes."""
    dense, last = jnp.split(words, [_DENSE_WORDS], axis=-1)
    return dense.reshape(*words.shape[:-1], 3, 8, 4), last


def _unpack_pairs(dense: jax.Array, last: jax.Array) -> jax.Array:
    """Words [..., K tile, w, t] and [..., K tile] -> int8 [..., r, K]."""
    *pairs, k_tiles = last.shape
    digits = split_digits(_split_fields(dense, _BYTE_SHIFTS, 255), -3).reshape(-1, 15, 16)
    fields = _split_fields(_split_fields(last, _BYTE_SHIFTS, 255), _FIELD_SHIFTS, 3)
    quads = jnp.concatenate(
        [digits.astype(jnp.int8), fields.astype(jnp.int8).reshape(-1, 1, 16)], 1
    )
    # [pair of channels, K tile, chunk, r, t, h, i]
    codes = quads.reshape(-1, k_tiles, 8, 2, 4, 2, 2) - 1
    return codes.transpose(0, 3, 1, 2, 6, 4, 5).reshape(*pairs, 2, k_tiles * Digits.tile_k)


def _join_fields(fields: jax.Array, shifts: np.ndarray) -> jax.Array:
    return (fields.astype(jnp.uint32) << _along(shifts, -1, fields.ndim)).sum(-1, dtype=jnp.uint32)


def _split_fields(words: jax.Array, shifts: np.ndarray, mask: int) -> jax.Array:
    return words[..., None] >> _along(shifts, -1, words.ndim + 1) & mask


def _along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return values.reshape([-1 if index == axis % rank else 1 for index in range(rank)])
