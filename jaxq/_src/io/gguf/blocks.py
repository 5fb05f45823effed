"""Decoders of GGUF's blocks. Each maps uint8 [blocks, bytes, n] to `Codes` with such axes."""

import numpy as np

from jaxq._src.io.codes import Codes, affine
from jaxq._src.io.columns import centre, fields, shifted

IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_POWERS_OF_THREE = 3 ** np.arange(5, dtype=np.uint8)[:, None, None]


def q8_0(blocks: np.ndarray) -> Codes:
    return Codes(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def q4_0(blocks: np.ndarray) -> Codes:
    return Codes(centre(_halves(blocks[:, 2:]), 4), _half(blocks, 0))


def q4_1(blocks: np.ndarray) -> Codes:
    return affine(_halves(blocks[:, 4:]), 4, _half(blocks, 0), _half(blocks, 2))


def q5_0(blocks: np.ndarray) -> Codes:
    codes = _join(_halves(blocks[:, 6:]), fields(blocks[:, 2:6], 1), 4)
    return Codes(centre(codes, 5), _half(blocks, 0))


def q5_1(blocks: np.ndarray) -> Codes:
    codes = _join(_halves(blocks[:, 8:]), fields(blocks[:, 4:8], 1), 4)
    return affine(codes, 5, _half(blocks, 0), _half(blocks, 2))


def q2_k(blocks: np.ndarray) -> Codes:
    steps, codes = blocks[:, :16], fields(blocks[:, 16:80], 2, run=32)
    return affine(codes, 2, _half(blocks, 80) * (steps & 15), -_half(blocks, 82) * (steps >> 4))


def q3_k(blocks: np.ndarray) -> Codes:
    codes = _join(fields(blocks[:, 32:96], 2, run=32), fields(blocks[:, :32], 1, run=32), 2)
    steps = _join(fields(blocks[:, 96:104], 4, run=8), fields(blocks[:, 104:108], 2, run=4), 4)
    return Codes(centre(codes, 3), _half(blocks, 108) * centre(steps, 6))


def q4_k(blocks: np.ndarray) -> Codes:
    return affine(fields(blocks[:, 16:], 4, run=32), 4, *_k_scales(blocks))


def q5_k(blocks: np.ndarray) -> Codes:
    codes = _join(fields(blocks[:, 48:], 4, run=32), fields(blocks[:, 16:48], 1, run=32), 4)
    return affine(codes, 5, *_k_scales(blocks))


def q6_k(blocks: np.ndarray) -> Codes:
    codes = _join(fields(blocks[:, :128], 4, run=64), fields(blocks[:, 128:192], 2, run=32), 4)
    return Codes(centre(codes, 6), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def iq4_nl(blocks: np.ndarray) -> Codes:
    return Codes(_halves(blocks[:, 2:]), _half(blocks, 0))


def iq4_xs(blocks: np.ndarray) -> Codes:
    steps = _join(fields(blocks[:, 4:8], 4), fields(blocks[:, 2:4], 2), 4)
    return Codes(_halves(blocks[:, 8:]), _half(blocks, 0) * centre(steps, 6))


def mxfp4(blocks: np.ndarray) -> Codes:
    return Codes(_halves(blocks[:, 1:]), blocks[:, :1])


def nvfp4(blocks: np.ndarray) -> Codes:
    """Its scales are unsigned: ggml ignores their top bit."""
    return Codes(fields(blocks[:, 4:], 4, run=8), blocks[:, :4] & 127)


def q1_0(blocks: np.ndarray) -> Codes:
    return Codes(centre(shifted(fields(blocks[:, 2:], 1), 1), 1), _half(blocks, 0))


def q2_0(blocks: np.ndarray) -> Codes:
    """Its levels run from -1 to 2 and int2's from -2 to 1, so codes and scales change sign."""
    return Codes(1 - fields(blocks[:, 2:], 2).view(np.int8), -_half(blocks, 0))


def tq2_0(blocks: np.ndarray) -> Codes:
    return Codes(1 - fields(blocks[:, :64], 2, run=32).view(np.int8), -_half(blocks, 64))


def tq1_0(blocks: np.ndarray) -> Codes:
    return Codes(_trits(blocks[:, :52], [32, 48])[:, :256], _half(blocks, 52))


def ptq1_0(blocks: np.ndarray) -> Codes:
    return Codes(_trits(blocks[:, :26], [16, 24])[:, :128], _half(blocks, 26))


def _half(blocks: np.ndarray, offset: int) -> np.ndarray:
    low, high = blocks[:, offset, None], blocks[:, offset + 1, None]
    bits: np.ndarray = high * np.uint16(256) + low
    return bits.view(np.float16).astype(np.float32)


def _halves(data: np.ndarray) -> np.ndarray:
    """Each 16 bytes hold 32 codes, the first 16 in their low nibbles."""
    return fields(data, 4, run=16)


def _join(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    low |= shifted(high, low_bits)
    return low


def _trits(data: np.ndarray, edges: list[int]) -> np.ndarray:
    """As `fields`, for bytes that are fractions of 256 with five digits in base 3."""
    runs = [run[:, None] * _POWERS_OF_THREE for run in np.split(data, edges, axis=1)]
    fractions = np.concatenate([run.reshape(len(data), -1, data.shape[2]) for run in runs], axis=1)
    trits: np.ndarray = (fractions > 170).view(np.int8) - (fractions < 86).view(np.int8)
    return trits


def _k_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 8 scales and offsets of Q4_K and Q5_K, from their 6-bit multipliers."""
    first, second, rest = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.concatenate([first & 63, _join(rest & 15, first >> 6, 4)], axis=1)
    minima = np.concatenate([second & 63, _join(rest >> 4, second >> 6, 4)], axis=1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima
