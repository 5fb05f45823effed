"""Turns another program's codes and scales into a QArray.

Decoding is NumPy's work, so that XLA compiles only `pack`, once for each shape and format.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxq._src.array.packing import pack
from jaxq._src.array.qarray import QArray
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import GROUP_SIZES, PER_CHANNEL, TileFormat, ceil_div
from jaxq._src.io.errors import BadFileError, printable

ROUNDED_BLOCK = 32  # The group size of weights that no format holds, which become int8.


class Rows(NamedTuple):
    """Weights `(codes - zeros) * scales` with a row for each channel, as files store them."""

    codes: np.ndarray  # [N, K]
    scales: np.ndarray  # [N, blocks]
    zeros: np.ndarray | None = None


def group_size_for(block: int, k: int) -> int | None:
    """The group size that can hold scales which each serve `block` inputs, if there is one."""
    if block in GROUP_SIZES:
        return block
    if block >= k:
        return PER_CHANNEL
    return max((size for size in GROUP_SIZES if size > 0 and block % size == 0), default=None)


def integer_format(bits: int) -> str:
    return "int2" if bits <= 2 else "int4" if bits <= 4 else "int8"


def repack(rows: Rows, format: str, block: int) -> QArray:
    """`block` must have a group size, and the codes must be within the format's range."""
    codec, k = get_format(format), rows.codes.shape[-1]
    group_size = group_size_for(block, k)
    assert isinstance(codec, TileFormat)
    assert group_size is not None

    def per_group(values: np.ndarray) -> np.ndarray:
        if group_size != PER_CHANNEL:
            values = values[:, np.arange(ceil_div(k, group_size)) * group_size // block]
        values = values.T.astype(np.float32, order="C")
        if not np.isfinite(values).all():
            raise ValueError("a scale is NaN or Inf")
        return values

    zeros = None if rows.zeros is None else per_group(rows.zeros)
    qw: QArray = pack(rows.codes.T, per_group(rows.scales), zeros, codec, group_size)
    qw.codes.block_until_ready()  # The codes may be a view of the file.
    return qw


def round_to_int8(weights: np.ndarray) -> Rows:
    """Float32 [N, K] -> int8 in blocks of ROUNDED_BLOCK."""
    n, k = weights.shape
    blocks = np.pad(weights, ((0, 0), (0, -k % ROUNDED_BLOCK))).reshape(n, -1, ROUNDED_BLOCK)
    scales = np.abs(blocks).max(axis=-1) / 127
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)[..., None]).clip(-127, 127)
    return Rows(codes.astype(np.int8).reshape(n, -1)[:, :k], scales)


@contextlib.contextmanager
def decoding(path: Path, name: str) -> Iterator[None]:
    """Names the file and tensor in a ValueError. NaN and Inf are left for `repack` to refuse."""
    try:
        with np.errstate(all="ignore"):
            yield
    except BadFileError:
        raise
    except ValueError as error:
        raise BadFileError(path, f"tensor '{printable(name)}': {error}") from None


def notice(path: Path, message: str) -> Callable[[], None]:
    """A function that warns the first time it is called."""
    return functools.cache(lambda: warnings.warn(f"{printable(path)}: {message}", stacklevel=2))
