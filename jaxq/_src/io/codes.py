"""What every importer decodes its layout into: the codes and scales of a run of channels."""

from typing import NamedTuple

import numpy as np

from jaxq._src.formats.layout import TileFormat
from jaxq._src.formats.levels import E4M3, LookedUp
from jaxq._src.formats.scales import E8M0_SCALES
from jaxq._src.io.columns import pad_to

ROUNDED_BLOCK = 32  # The group size of weights that no format holds, which become int8.
HALF_MAX = 65504
E8M0_BIAS = 127

_E8M0 = np.append(np.ldexp(np.float32(1), np.arange(255) - E8M0_BIAS), np.float32(np.nan))


class Codes(NamedTuple):
    """Weights `(level(codes) - zeros) * scales * factor`."""

    codes: np.ndarray  # [K, n]: int8, or as uint8 the bits of an fp8 or the index of a level.
    scales: np.ndarray  # [blocks, n]: floats, or as uint8 the bits of mxfp4's or nvfp4's.
    zeros: np.ndarray | None = None
    factor: float = 1  # The whole matrix's scale, which keeps float32's precision.


def from_e8m0(data: np.ndarray) -> np.ndarray:
    powers: np.ndarray = _E8M0.take(data.view(np.uint8))
    return powers


def holds_nan(e4m3: np.ndarray) -> bool:
    """For bytes, without a copy of them."""
    return bool(e4m3.max() == 255 or e4m3.view(np.int8).max() == 127)


def affine(codes: np.ndarray, bits: int, scales: np.ndarray, offsets: np.ndarray) -> Codes:
    """`codes * scales + offsets`, for unsigned codes and float32 scales. It overwrites both."""
    negated_middles = np.float32(-(2 ** (bits - 1))) * scales
    negated_middles -= offsets
    zeros = negated_middles / scales
    codes -= np.uint8(2 ** (bits - 1))
    signed = codes.view(np.int8).reshape(*scales.shape[:-1], -1, scales.shape[-1])
    # Where the zero does not fit float16, the group is constant to float16's precision.
    if not (fits := np.abs(zeros) <= HALF_MAX).all():
        signed *= fits.view(np.int8)[..., None, :]
        flat = np.flatnonzero(~fits)
        scales.put(flat, negated_middles.take(flat))
        zeros.put(flat, 1)
    return Codes(signed.reshape(codes.shape), scales, zeros)


def to_floats(
    run: Codes, codec: TileFormat, table: np.ndarray | None, blocks: np.ndarray
) -> np.ndarray:
    """float32 [K, n]. `blocks` gives each input's row of the scales."""
    if isinstance(codec.levels, LookedUp):
        weights = (codec.levels.values if table is None else table)[run.codes]
    else:
        weights = run.codes.view(codec.code_dtype).astype(np.float32)
    scales = run.scales
    if scales.dtype == np.uint8:
        scales = from_e8m0(scales) if codec.scale_type is E8M0_SCALES else scales.view(E4M3.dtype)
    if run.zeros is not None:
        weights -= run.zeros[blocks]
    weights *= (scales.astype(np.float32) * np.float32(run.factor))[blocks]
    return np.asarray(weights)


def round_to_int8(weights: np.ndarray) -> Codes:
    """float32 [K, n] -> int8 in blocks of ROUNDED_BLOCK."""
    k, n = weights.shape
    blocks = pad_to(weights, ROUNDED_BLOCK, 1).reshape(-1, ROUNDED_BLOCK, n)
    scales = np.abs(blocks).max(axis=1) / 127
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[:, None]).clip(-127, 127)
    return Codes(codes.astype(np.int8).reshape(-1, n)[:k], scales)
