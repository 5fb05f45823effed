"""Tiles as the plain bytes that jaxq's files hold: a column for each channel, running along K.

A column is a stream of codes, lowest bit first. Ternary's holds five base-3 digits to a byte.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats import TERNARY
from jaxq._src.formats.layout import TILE_N, TileFormat, ceil_div, pad_axis
from jaxq._src.formats.ternary import DIGITS_PER_BYTE
from jaxq._src.io.columns import centre, stream
from jaxq._src.io.tiles import empty_tiles, for_each_run, put_tiles

_BYTES_AT_ONCE = 2**23  # Of a matrix's tiles. Converting them takes several copies.
_POWERS = 3 ** np.arange(DIGITS_PER_BYTE, dtype=np.uint8)


def count_bytes(codec: TileFormat, k: int) -> int:
    """In a column."""
    return ceil_div(k, DIGITS_PER_BYTE) if codec is TERNARY else ceil_div(k * codec.packing.bits, 8)


def to_tiles(data: np.ndarray, codec: TileFormat, k: int) -> np.ndarray:
    *stack, _, n = data.shape
    matrices = data.reshape(-1, *data.shape[-2:])
    tiles = empty_tiles(codec, len(matrices), k, n)

    def put(index: int, channels: slice) -> None:
        run = np.array(matrices[index, :, channels])
        if codec is TERNARY:
            quotients = [run // power for power in _POWERS]
            digits = np.stack([q - q // 3 * 3 for q in quotients], axis=1)
            codes = centre(digits.reshape(-1, run.shape[1])[:k], 1)
        else:
            codes = stream(run, codec.packing.bits, k)
        put_tiles(codec.packing, codes, tiles[index], channels)

    for_each_run(len(matrices), k, n, put)
    return tiles.reshape(*stack, *tiles.shape[1:])


def to_bytes(tiles: np.ndarray, codec: TileFormat, k: int, n: int) -> np.ndarray:
    stack, count = tiles.shape[:-3], tiles.shape[-2]
    step = ceil_div(count, ceil_div(tiles.nbytes // math.prod(stack), _BYTES_AT_ONCE))
    data = np.empty((*stack, count_bytes(codec, k), n), np.uint8)
    for index in np.ndindex(stack):
        for first in range(0, count, step):
            run = data[index][:, first * TILE_N : (first + step) * TILE_N]
            run[...] = _to_bytes(tiles[index][:, first : first + step], codec, k, run.shape[-1])
    return data


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _to_bytes(tiles: jax.Array, codec: TileFormat, k: int, n: int) -> jax.Array:
    codes, bits = codec.packing.unpack(tiles)[:k, :n].view(jnp.uint8), codec.packing.bits
    if codec is TERNARY:
        digits = pad_axis(codes + 1, 0, DIGITS_PER_BYTE).reshape(-1, DIGITS_PER_BYTE, n)
        return (digits * _POWERS.reshape(1, -1, 1)).sum(axis=1, dtype=jnp.uint8)
    period = math.lcm(bits, 8)
    codes = pad_axis(codes & (2**bits - 1), 0, period // bits).reshape(-1, period // bits, n)
    data = [jnp.zeros_like(codes[:, 0])] * (period // 8)
    for index in range(period // bits):
        byte, shift = divmod(index * bits, 8)
        data[byte] |= codes[:, index] << shift
        if shift + bits > 8:
            data[byte + 1] |= codes[:, index] >> (8 - shift)
    return jnp.stack(data, axis=1).reshape(-1, n)[: count_bytes(codec, k)]
