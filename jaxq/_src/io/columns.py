"""Bit fields of bytes, in arrays whose last axis is the channel.

Files interleave a channel's codes in many ways. With the channels last, any such order is a
matter of which rows to take, and NumPy's inner loops are long and contiguous.
"""

import math

import numpy as np

from jaxq._src.formats.layout import ceil_div

_CACHE_LINE = 64


def columns(rows: np.ndarray) -> np.ndarray:
    """uint8 [n, bytes] -> [bytes, n], several times faster than a plain transpose."""
    n, width = rows.shape
    # Rows that lie an odd number of lines apart do not evict each other from the cache.
    spaced = np.empty((n, (ceil_div(width, _CACHE_LINE) | 1) * _CACHE_LINE), np.uint8)
    spaced[:, :width] = rows
    return np.ascontiguousarray(spaced[:, :width].T)


def bytes_of(words: np.ndarray) -> np.ndarray:
    """Integers [count, n] -> uint8 [count * itemsize, n], each word's lowest byte first."""
    rest = np.array(words.view(f"u{words.itemsize}"), order="C")
    data = np.empty((len(words), words.itemsize, words.shape[1]), np.uint8)
    for index in range(words.itemsize):
        data[:, index] = rest >> 8 * index if index else rest
    return data.reshape(-1, words.shape[1])


def fields(data: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """uint8 [..., bytes, n] -> [..., fields, n], for fields of 1, 2 or 4 bits.

    Each run of bytes gives the lowest fields of all its bytes, then the next ones.
    """
    *outer, _, n = data.shape
    runs = np.ascontiguousarray(data).reshape(*outer, -1, run * n)
    result = np.empty((*runs.shape[:-1], 8 // bits, run * n), np.uint8)
    for index in range(8 // bits):
        field, shift = result[..., index, :], index * bits
        if shift + bits == 8:
            np.right_shift(runs, shift, out=field)
        else:
            np.bitwise_and(shifted(runs, -shift), 2**bits - 1, out=field)
    return result.reshape(*outer, -1, n)


def stream(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """uint8 [bytes, n] -> [count, n]. Value i of a column starts at its bit `bits * i`."""
    if 8 % bits == 0:
        return (data if bits == 8 else fields(data, bits))[:count]
    period = math.lcm(bits, 8)
    nbytes, n = period // 8, data.shape[1]
    periods = pad_to(data, nbytes, 1).reshape(-1, nbytes, n)
    result = np.empty((len(periods), period // bits, n), np.uint8)
    for index in range(period // bits):
        byte, shift = divmod(index * bits, 8)
        value = periods[:, byte] >> shift
        if shift + bits > 8:
            value |= shifted(periods[:, byte + 1], 8 - shift)
        np.bitwise_and(value, 2**bits - 1, out=result[:, index])
    return result.reshape(-1, n)[:count]


def nibbles_high_first(data: np.ndarray) -> np.ndarray:
    """As `stream` with 4 bits, for writers that put the even value in the high nibble."""
    return np.stack([data >> 4, data & 15], axis=1).reshape(-1, data.shape[1])


def centre(values: np.ndarray, bits: int) -> np.ndarray:
    """Offset binary in uint8 -> int8."""
    signed: np.ndarray = (values - np.uint8(2 ** (bits - 1))).view(np.int8)
    return signed


def shifted(data: np.ndarray, places: int) -> np.ndarray:
    """Bytes shifted up, or down by negative `places`. NumPy multiplies faster than it shifts."""
    if places == 0:
        return data
    moved: np.ndarray = data * np.uint8(2**places) if places > 0 else data >> -places
    return moved


def pad_to(array: np.ndarray, rows: int, channels: int) -> np.ndarray:
    """Appends zeros to a matrix, until its sizes are multiples of these."""
    extra = -len(array) % rows, -array.shape[1] % channels
    return np.pad(array, [(0, size) for size in extra]) if any(extra) else array
