"""Decoders of GGUF's blocks. Each maps uint8 [blocks, bytes] to the blocks' codes and scales."""

import numpy as np

from jaxq._src.io.repack import Rows

_HALF_MAX = 65504
_POWERS_OF_THREE = 3 ** np.arange(5, dtype=np.uint8)[:, None]


def q8_0(blocks: np.ndarray) -> Rows:
    return Rows(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def q4_0(blocks: np.ndarray) -> Rows:
    return Rows(_fields(blocks[:, 2:], 4, run=16) - 8, _half(blocks, 0))


def q4_1(blocks: np.ndarray) -> Rows:
    return _affine(_fields(blocks[:, 4:], 4, run=16), _half(blocks, 0), _half(blocks, 2), 8)


def q4_k(blocks: np.ndarray) -> Rows:
    return _affine(_fields(blocks[:, 16:], 4, run=32), *_k_scales(blocks), 8)


def q5_0(blocks: np.ndarray) -> Rows:
    codes = _fields(blocks[:, 6:], 4, run=16) | _fields(blocks[:, 2:6], 1) << 4
    return Rows(codes - 16, _half(blocks, 0))


def q5_1(blocks: np.ndarray) -> Rows:
    codes = _fields(blocks[:, 8:], 4, run=16) | _fields(blocks[:, 4:8], 1) << 4
    return _affine(codes, _half(blocks, 0), _half(blocks, 2), 16)


def q5_k(blocks: np.ndarray) -> Rows:
    codes = _fields(blocks[:, 48:], 4, run=32) | _fields(blocks[:, 16:48], 1, run=32) << 4
    return _affine(codes, *_k_scales(blocks), 16)


def iq4_nl(blocks: np.ndarray) -> Rows:
    return Rows(_look_up("IQ4_NL", blocks[:, 2:]), _half(blocks, 0))


def iq4_xs(blocks: np.ndarray) -> Rows:
    steps = (_fields(blocks[:, 4:8], 4) | _fields(blocks[:, 2:4], 2) << 4) - 32
    return Rows(_look_up("IQ4_NL", blocks[:, 8:]), _half(blocks, 0) * steps)


def mxfp4(blocks: np.ndarray) -> Rows:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return Rows(_look_up("MXFP4", blocks[:, 1:]), scales)


def q1_0(blocks: np.ndarray) -> Rows:
    return Rows(2 * _fields(blocks[:, 2:], 1) - 1, _half(blocks, 0))


def q2_0(blocks: np.ndarray) -> Rows:
    """Its levels run from -1 to 2 and int2's from -2 to 1, so codes and scales change sign."""
    return Rows(1 - _fields(blocks[:, 2:], 2), -_half(blocks, 0))


def tq2_0(blocks: np.ndarray) -> Rows:
    return Rows(1 - _fields(blocks[:, :64], 2, run=32), -_half(blocks, 64))


def tq1_0(blocks: np.ndarray) -> Rows:
    return Rows(_trits(blocks[:, :52], [32, 48])[:, :256], _half(blocks, 52))


def ptq1_0(blocks: np.ndarray) -> Rows:
    return Rows(_trits(blocks[:, :26], [16, 24])[:, :128], _half(blocks, 26))


def _half(blocks: np.ndarray, offset: int) -> np.ndarray:
    return blocks[:, offset : offset + 2].copy().view("<f2").astype(np.float32)


def _fields(data: np.ndarray, bits: int, run: int = 1) -> np.ndarray:
    """Each run of bytes gives the lowest fields of all its bytes, then the next ones."""
    runs = data.reshape(len(data), -1, run)
    fields = np.stack([runs >> shift & (2**bits - 1) for shift in range(0, 8, bits)], axis=2)
    return fields.reshape(len(data), -1).view(np.int8)


def _trits(data: np.ndarray, edges: list[int]) -> np.ndarray:
    """As `_fields`, for bytes that are fractions of 256 with five digits in base 3."""
    runs = [run[:, None] * _POWERS_OF_THREE for run in np.split(data, edges, axis=1)]
    fractions = np.concatenate([run.reshape(len(data), -1) for run in runs], axis=1)
    return (3 * fractions.astype(np.int16) >> 8).astype(np.int8) - 1


def _look_up(table: str, data: np.ndarray) -> np.ndarray:
    from gguf import quants  # Optional, and present if these types were found.

    levels: np.ndarray = np.array(getattr(quants, table).kvalues, np.int8)[_fields(data, 4, run=16)]
    return levels


def _k_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scales and offsets [blocks, 8] of Q4_K and Q5_K, from their 6-bit multipliers."""
    first, second, rest = np.split(blocks[:, 4:16], 3, axis=1)
    scales = np.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=1)
    minima = np.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _affine(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, middle: int) -> Rows:
    """`codes * scales + offsets`, for unsigned codes below 2 * middle."""
    centres = offsets + middle * scales
    zeros = np.where(centres == 0, 0, -centres / scales)
    # Where the zero does not fit, the group is constant to float16's precision.
    flat = ~(np.abs(zeros) <= _HALF_MAX)
    signed = codes.reshape(*scales.shape, -1) - middle
    signed[flat] = 1
    return Rows(signed, np.where(flat, centres, scales), np.where(flat, 0, zeros))
