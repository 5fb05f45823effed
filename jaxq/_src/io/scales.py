"""Splits a checkpoint's scales into a QArray's two kinds, as `formats/scales.py` does in JAX."""

import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL, TileFormat
from jaxq._src.formats.scales import E4M3_SCALES, E8M0_SCALES
from jaxq._src.io.codes import E8M0_BIAS, HALF_MAX, Codes

_HALF_PEAK, _E8M0_PEAK = 15, 8  # The exponents that a channel's largest scale is moved to.


def split_scales(
    run: Codes, codec: TileFormat, group_size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """float32 channel scales [n], and group scales [groups, n] as stored. Refuses NaN and Inf."""
    if codec.scale_type is E4M3_SCALES:
        groups = run.scales & 127  # The sign goes into the codes.
        channels = np.where(groups.max(axis=0) == 127, np.nan, 1)
    elif codec.scale_type is E8M0_SCALES:
        channels, groups = _split_powers(run.scales)
    elif group_size == PER_CHANNEL:
        channels, groups = run.scales[0], None
    else:
        channels, groups = _split_floats(run.scales.astype(np.float32, copy=False), run.zeros)
    channels = channels.astype(np.float32) * np.float32(run.factor)
    if not np.isfinite(channels).all():
        raise ValueError("a scale is NaN or Inf")
    return channels, groups


def to_half(values: np.ndarray) -> np.ndarray:
    """The nearest float16 to values in its range, in a third of the time of NumPy's cast."""
    # This product has float16's exponent, also where that is subnormal.
    bits = (values.astype(np.float32, copy=False) * np.float32(2.0**-112)).view(np.int32)
    signs = (bits < 0).view(np.uint8) * np.uint16(0x8000)
    bits += 1 << 12
    bits >>= 13
    halves: np.ndarray = bits.astype(np.uint16)
    halves |= signs
    return halves.view(np.float16)


def _split_powers(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    peak = data.max(axis=0).astype(np.int16)
    exponent = np.maximum(peak - E8M0_BIAS - _E8M0_PEAK, -126)
    channels = np.where(peak == 255, np.nan, np.ldexp(np.float32(1), exponent))
    return channels, np.maximum(data - exponent, 0).astype(np.uint8)


def _split_floats(scales: np.ndarray, zeros: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    peak = _peaks(scales)
    if zeros is not None:
        peak = np.maximum(peak, _peaks(scales * zeros) / 128)
    exponent = np.clip(np.frexp(peak)[1] - _HALF_PEAK, -126, 126)
    # Halving scales that already fit float16 would round its subnormal ones.
    exponent = np.where(peak <= HALF_MAX, np.minimum(exponent, 0), exponent)
    channels = np.where(np.isfinite(peak), np.ldexp(np.float32(1), exponent), np.float32(np.nan))
    return channels, to_half(scales / channels)


def _peaks(values: np.ndarray) -> np.ndarray:
    """Each column's largest magnitude, without a copy of the values."""
    peaks: np.ndarray = np.maximum(values.max(axis=0), -values.min(axis=0))
    return peaks
