"""Packs codes into tiles in NumPy, as `Packing.pack` does in JAX.

XLA would compile for every shape in a checkpoint, and then need many times a matrix's memory.
"""

import gc
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxq._src.formats.bitfields import BitFields, PairBytes
from jaxq._src.formats.dense import Dense
from jaxq._src.formats.layout import TILE_N, Packing, TileFormat, ceil_div
from jaxq._src.formats.ternary import DIGITS_PER_BYTE
from jaxq._src.io.columns import pad_to, shifted

# A run's temporaries should fit the cache, and be small beside the result. But each costs calls.
_MOST_WEIGHTS, _LEAST_WEIGHTS, _USUAL_RUNS = 2**21, 3 * 2**18, 16
_LEAST_CHANNELS = 128  # Of a run. NumPy's inner loops are this long.
_MOST_THREADS = 4
_ALIGNMENT = 64  # At which a CPU device takes an array without copying it.


def for_each_run(count: int, k: int, n: int, work: Callable[[int, slice], None]) -> None:
    """Calls `work(matrix, channels)` for runs of whole tiles that cover `count` matrices [k, n]."""
    weights = min(max(count * k * n // _USUAL_RUNS, _LEAST_WEIGHTS), _MOST_WEIGHTS)
    step = max(round(n / ceil_div(k * n, weights) / _LEAST_CHANNELS), 1) * _LEAST_CHANNELS
    runs = [(i, slice(c, min(c + step, n))) for i in range(count) for c in range(0, n, step)]

    def run(index: int, channels: slice) -> None:
        with np.errstate(all="ignore"):  # NaN and Inf are refused by name, further on.
            work(index, channels)

    if count * k * n <= _LEAST_WEIGHTS:
        for index, channels in runs:
            run(index, channels)
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(run, *zip(*runs, strict=True)))


def empty_tiles(codec: TileFormat, count: int, k: int, n: int) -> np.ndarray:
    """uint32 [count, K tiles, N tiles, words]."""
    gc.collect(0)  # Only then does JAX let go of the tiles of a QArray that has been dropped.
    shape = count, ceil_div(k, codec.tile_k), ceil_div(n, TILE_N), codec.tile_words
    return aligned_zeros(shape, np.dtype(np.uint32))


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    data = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % _ALIGNMENT :][:nbytes].view(dtype).reshape(shape)


def put_tiles(packing: Packing, codes: np.ndarray, tiles: np.ndarray, channels: slice) -> None:
    """Writes the fields [K, n] of a run of channels into their matrix's tiles."""
    codes = pad_to(codes.view(np.uint8), packing.tile_k, TILE_N)
    out = tiles[:, channels.start // TILE_N : ceil_div(channels.stop, TILE_N)]
    if isinstance(packing, BitFields):
        _put_bit_fields(packing, codes, out)
    elif isinstance(packing, Dense):
        _put_dense(packing, codes, out)
    else:
        _put_digits(codes, out)


def _put_bit_fields(packing: BitFields, codes: np.ndarray, out: np.ndarray) -> None:
    # The words of channels 2g and 2g + 1 are neighbours, and move as one.
    pairs = _words(packing, codes, packing.bits).view(np.uint64)
    k_tiles, n_tiles, _ = out.shape
    # [K tile, vector, (t, c), N tile, g]
    pairs = pairs.reshape(k_tiles, -1, 8, n_tiles, 8)
    out.view(np.uint64).reshape(k_tiles, n_tiles, -1, 8, 8)[...] = pairs.transpose(0, 3, 1, 4, 2)


def _put_dense(packing: Dense, codes: np.ndarray, out: np.ndarray) -> None:
    wide = _words(packing.wide, codes, packing.bits)
    k_tiles, vectors, _, _, n = wide.shape
    words = np.empty((vectors, 2, 2, k_tiles, n // 2, 4), np.uint32)
    for t in range(4):
        words[..., t] = wide[:, :, t].reshape(k_tiles, vectors, 2, -1, 2).transpose(1, 2, 4, 0, 3)
    words = words.reshape(4 * vectors, k_tiles, -1, 32)
    moved = np.empty_like(words[0])
    for carrier, place, word, bit in packing.moves():
        np.left_shift(words[word], place - bit, out=moved)
        moved &= packing.ones << place
        words[carrier] |= moved
    out.reshape(k_tiles, -1, packing.bits, 32)[...] = words[: packing.bits].transpose(1, 2, 0, 3)


def _words(packing: BitFields, codes: np.ndarray, bits: int) -> np.ndarray:
    """uint32 [K tile, vector, t, c, channel], of which each field keeps its low `bits`."""
    k, n = codes.shape
    if isinstance(packing, PairBytes):  # Byte i holds both halves of pair i.
        planes = _join(codes.reshape(-1, 2, n), 4, bits).reshape(-1, 2, 4, 4, n)
        by_byte = [planes[:, :, i] for i in range(4)]
    else:  # Byte 2h + p holds half h of the pairs p, p + 2, and so on.
        planes = _join(codes.reshape(-1, 8 // packing.bits, 16 * n), packing.bits, bits)
        by_byte = [planes.reshape(-1, 2, 2, 4, 2, n)[:, :, p, :, h] for h in (0, 1) for p in (0, 1)]
    data = np.empty((len(by_byte[0]), 4, 2, n, 4), np.uint8)
    for byte, plane in enumerate(by_byte):
        data[..., byte] = plane.swapaxes(1, 2)
    return data.view(np.uint32).reshape(k // packing.tile_k, -1, 4, 2, n)


def _join(fields: np.ndarray, width: int, bits: int) -> np.ndarray:
    """[rows, the fields of a byte, columns] -> bytes [rows, columns]."""
    if bits == 8:
        return fields[:, 0]
    data: np.ndarray = fields[:, -1] & (2**bits - 1)
    field = np.empty_like(data)
    for index in reversed(range(fields.shape[1] - 1)):
        data *= 2**width
        data |= np.bitwise_and(fields[:, index], 2**bits - 1, out=field)
    return data


def _put_digits(codes: np.ndarray, out: np.ndarray) -> None:
    k_tiles, n_tiles, _ = out.shape
    # [K tile, chunk, i, t, h, (N tile, g), r] -> [(chunk, r), K tile, t, (h, i), (N tile, g)]
    both = (codes + np.uint8(1)).view(np.uint16).reshape(k_tiles, 8, 2, 4, 2, -1)
    both = both.transpose(1, 0, 3, 4, 2, 5)
    quads = [half.astype(np.uint8, order="C") for pair in both for half in (pair, pair >> 8)]
    quads = [quad.reshape(k_tiles, 4, 4, -1) for quad in quads]
    data = out.view(np.uint8)
    dense = data[..., :-32].view(np.uint32).reshape(k_tiles, n_tiles, 3, 8, 4)
    for word in range(3):
        first, *others = quads[DIGITS_PER_BYTE * word :][:DIGITS_PER_BYTE]
        for digit in others:
            first = first * np.uint8(3) + digit
        fractions = ((first * np.uint16(256) + np.uint16(242)) // np.uint16(243)).astype(np.uint8)
        words = np.stack([fractions[:, :, place] for place in range(4)], -1).view(np.uint32)
        dense[:, :, word] = words.reshape(k_tiles, 4, n_tiles, 8).transpose(0, 2, 3, 1)
    last = sum(shifted(quads[-1][:, :, place], 2 * place) for place in range(4))
    lanes = np.reshape(last, (k_tiles, 4, n_tiles, 8)).transpose(0, 2, 3, 1)
    data[..., -32:] = lanes.reshape(k_tiles, n_tiles, 32)
