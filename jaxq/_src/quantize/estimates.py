"""Estimates what each scheme would cost a matrix, from a sample of its channels.

It is in NumPy, since compiling the real search for every scheme and shape would take far longer.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxq._src.formats import get_tile_format
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat, ceil_div, count_groups
from jaxq._src.formats.levels import OWN_TABLE, TABLE_SIZE
from jaxq._src.quantize.rotation import rotate_weights
from jaxq._src.quantize.rules import Scheme

_SAMPLE_WEIGHTS = 2**14
_FEWEST_CHANNELS = 8
_PEAK_STRIDE = 4  # Of the search's candidates, which are then refitted.
_FITTING_STEPS = 6


class Sensitivity(NamedTuple):
    """A weight's squared error costs the product of its input's entry and its channel's."""

    inputs: np.ndarray  # [matrices, K], each row with a mean of 1, or all zero.
    channels: np.ndarray  # [matrices, N]


def packed_bits(shape: Sequence[int], scheme: Scheme) -> int:
    """The size in memory of matrices [*stack, K, N], with scales and padding."""
    (*stack, k, n), codec = shape, get_tile_format(scheme.format)
    padded_n, groups = ceil_div(n, TILE_N) * TILE_N, count_groups(k, scheme.group_size)
    size = 4 * (ceil_div(k, codec.tile_k) * padded_n // TILE_N * codec.tile_words + n)
    if scheme.group_size != PER_CHANNEL:
        size += groups * padded_n * codec.scale_type.dtype.itemsize
    size += 2 * groups * padded_n * (not scheme.symmetric)
    size += 4 * TABLE_SIZE * codec.levels.has_own_table + k * scheme.rotate
    return 8 * math.prod(stack) * size


def estimate_errors(
    matrices: Callable[[], Iterable[Any]],
    sensitivity: Sensitivity | None,
    schemes: Sequence[Scheme],
) -> tuple[np.ndarray, np.ndarray]:
    """For each scheme: the cost by `sensitivity`, and the sum of the relative squared errors."""
    energies = np.stack([_column_energies(matrix) for matrix in matrices()])
    if not np.isfinite(energies).all():
        raise ValueError("it holds NaN or Inf")
    is_known = sensitivity is not None and (sensitivity.channels * energies).any()
    totals = energies.sum(axis=1, keepdims=True)
    shares = energies / np.where(totals > 0, totals, 1)
    if sensitivity is not None and is_known:
        shares = sensitivity.channels * energies
    if not shares.any():
        return np.zeros(len(schemes)), np.zeros(len(schemes))

    # Each channel is drawn in proportion to its cost, since a few often bear most of it.
    k = len(next(iter(matrices())))
    count = max(_SAMPLE_WEIGHTS // k, _FEWEST_CHANNELS)
    drawn = np.searchsorted(shares.cumsum(), (np.arange(count) + 0.5) / count * shares.sum())
    owners, channels = np.unravel_index(drawn, shares.shape)
    columns = [
        np.asarray(w)[:, channels[owners == i]] for i, w in enumerate(matrices()) if i in owners
    ]
    sample = (np.hstack(columns).astype(np.float64) / np.sqrt(energies[owners, channels])).astype(
        np.float32
    )
    importance = np.ones_like(sample)
    if schemes[0].rotate:
        sample = np.asarray(rotate_weights(sample))
    elif sensitivity is not None:
        importance = sensitivity.inputs[owners].T
    errors = [_squared_errors(sample, scheme) for scheme in schemes]
    weighted = np.array([(squares * importance).sum() for squares in errors], np.float64)
    plain = np.array([squares.sum() for squares in errors], np.float64)
    return weighted * (shares.sum() * is_known / count), plain * (len(energies) / count)


def _column_energies(matrix: Any) -> np.ndarray:
    w = np.asarray(matrix, np.float32)
    energies: np.ndarray = np.einsum("kn,kn->n", w, w, dtype=np.float64)
    return energies


def _squared_errors(w: np.ndarray, scheme: Scheme) -> np.ndarray:
    codec, (k, n) = get_tile_format(scheme.format), w.shape
    length = k if scheme.group_size == PER_CHANNEL else scheme.group_size
    groups = np.pad(w, ((0, -k % length), (0, 0))).reshape(-1, length, n)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1, keepdims=True), axis=1)
    unit = groups / np.where(peaks == 0, 1, peaks)
    nearest = _rounding_for(unit, codec)
    best, least = np.zeros_like(unit), np.full_like(peaks, np.inf)
    for peak in codec.search.peaks[::_PEAK_STRIDE]:
        codes = nearest(unit * peak)
        fit, power = ((codes * other).sum(axis=1, keepdims=True) for other in (unit, codes))
        squares = np.square(codes * (fit / np.where(power == 0, 1, power)) - unit)
        total = squares.sum(axis=1, keepdims=True)
        best, least = np.where(total < least, squares, best), np.minimum(total, least)
    errors: np.ndarray = (best * np.square(peaks)).reshape(-1, n)[:k]
    return errors


def _rounding_for(unit: np.ndarray, codec: TileFormat) -> Callable[[np.ndarray], np.ndarray]:
    if not codec.levels.has_own_table:
        return lambda values: np.clip(np.round(values), codec.min_code, codec.max_code)

    def index(values: np.ndarray, table: np.ndarray) -> np.ndarray:
        found = np.zeros(values.shape, np.uint8)
        for edge in (table[1:] + table[:-1]) / 2:
            found += values > edge
        return found

    table, flat = OWN_TABLE.values, unit.ravel()
    for _ in range(_FITTING_STEPS):
        members = index(flat, table)
        sums, counts = (np.bincount(members, each, TABLE_SIZE) for each in (flat, None))
        table = np.where(counts > 0, sums / np.maximum(counts, 1), table).astype(np.float32)
    return lambda values: table[index(values, table)]
