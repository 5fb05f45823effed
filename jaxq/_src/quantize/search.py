"""The search for each group's scale and zero, which plain rounding and calibration share.

Functions take `groups`, float32 [groups, group size, N], and give values [groups, N].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import TileFormat
from jaxq._src.formats.scales import ByteScales

Grid = tuple[jax.Array, jax.Array | None]  # Scales, and zeros if there are any.
Weigh = Callable[[jax.Array], jax.Array]  # The cost of each squared error, from `in_peaks(groups)`.
_Best = tuple[jax.Array, Grid]  # The least error so far, and its grid.


def nearest_codes(
    groups: jax.Array, grid: Grid, codec: TileFormat, table: jax.Array | None = None
) -> jax.Array:
    """The codes, as floats, whose values lie nearest to the weights."""
    scales, zeros = grid
    steps = _in_units(groups, scales[:, None])
    if zeros is not None:
        steps += zeros[:, None]
    return codec.round(steps, table)


def in_peaks(groups: jax.Array, codec: TileFormat) -> tuple[jax.Array, jax.Array]:
    """Each group over its largest weight, and that weight. It has a sign if scales should."""
    low, high = groups.min(axis=1), groups.max(axis=1)
    peak = jnp.where(high > -low, high, low if codec.levels.is_lopsided else -low)
    return _in_units(groups, peak[:, None]), peak


def search_grid(
    groups: jax.Array,
    codec: TileFormat,
    symmetric: bool,
    weigh: Weigh,
    table: jax.Array | None = None,
    is_guess: bool = True,
) -> Grid:
    """The grid of least weighted error, among the format's candidates.

    If the weighting `is_guess`, the plain error may not exceed that of the usual grid.
    """
    if codec.levels.count == 3:
        return _least_squares_ternary(groups), None
    unit, peak = in_peaks(groups, codec)
    if not symmetric:
        unit, peak = unit * jnp.sign(peak)[:, None], jnp.abs(peak)
    search = _Search(unit, peak, weigh(unit), codec, table, is_guess)
    scales, zeros = search.symmetric() if symmetric else search.with_zeros()
    return scales * peak, zeros


class _Search(NamedTuple):
    unit: jax.Array  # The groups over their peaks, which keeps every square in range.
    peak: jax.Array
    importance: jax.Array
    codec: TileFormat
    table: jax.Array | None
    is_guess: bool

    def symmetric(self) -> Grid:
        def refit(peak_code: jax.Array) -> Grid:
            codes = self._nearest((jnp.full_like(self.peak, 1 / peak_code), None))
            return self._storable(self._best_scales(codes)), None

        usual = self._storable(jnp.full_like(self.peak, 1 / self.codec.search.usual_peak))
        return self._best((usual, None), refit, self.codec.search.peaks)

    def with_zeros(self) -> Grid:
        """Fractional zeros, starting from a range that includes 0."""
        unit, codec = self.unit, self.codec
        low, high = jnp.minimum(unit.min(axis=1), 0), jnp.maximum(unit.max(axis=1), 0)

        def spanning(steps: jax.Array | float) -> tuple[jax.Array, jax.Array]:
            scales = (high - low) / steps
            return scales, (codec.min_code + codec.max_code - divide(high + low, scales)) / 2

        def refit(steps: jax.Array) -> Grid:
            scales, zeros = spanning(steps)
            offsets = self._nearest((scales, zeros)) - zeros[:, None]
            scales = self._best_scales(offsets)
            drift = self.importance * (offsets - divide(unit, scales[:, None]))
            return scales, zeros + divide(drift.sum(axis=1), self.importance.sum(axis=1))

        usual = spanning(codec.max_code - codec.min_code)
        if codec.is_coarse:  # An outlier drags so few levels away from the rest of its group.
            signed, sign = in_peaks(unit, codec)
            usual = self._replace(unit=signed).symmetric()[0] * sign, jnp.zeros_like(self.peak)
        return self._best(usual, refit, codec.search.steps)

    def _nearest(self, grid: Grid) -> jax.Array:
        return nearest_codes(self.unit, grid, self.codec, self.table)

    def _best_scales(self, offsets: jax.Array) -> jax.Array:
        """By weighted least squares, for codes less their zeros."""
        weighted = self.importance * offsets
        return divide((weighted * self.unit).sum(axis=1), (weighted * offsets).sum(axis=1))

    def _storable(self, scales: jax.Array) -> jax.Array:
        """A byte rounds a scale so far that only the rounded one is worth judging."""
        if not isinstance(scale_type := self.codec.scale_type, ByteScales):
            return scales
        return _in_units(scale_type.round(scales * self.peak), self.peak)

    def _errors(self, grid: Grid) -> tuple[jax.Array, jax.Array]:
        (scales, zeros), codes = grid, self._nearest(grid)
        offsets = codes if zeros is None else codes - zeros[:, None]
        squared = jnp.square(offsets * scales[:, None] - self.unit)
        return (squared * self.importance).sum(axis=1), squared.sum(axis=1)

    def _best(
        self, usual: Grid, propose: Callable[[jax.Array], Grid], candidates: tuple[float, ...]
    ) -> Grid:
        least, limit = self._errors(usual)

        def keep_better(best: _Best, candidate: jax.Array) -> tuple[_Best, None]:
            grid = propose(candidate)
            weighted, plain = self._errors(grid)
            wins = (weighted < best[0]) & ((plain <= limit) | (not self.is_guess))
            return jax.tree.map(lambda a, b: jnp.where(wins, a, b), (weighted, grid), best), None

        (_, grid), _ = jax.lax.scan(keep_better, (least, usual), jnp.array(candidates, jnp.float32))
        return grid


def _least_squares_ternary(groups: jax.Array) -> jax.Array:
    """The exact optimum: the mean of the j largest magnitudes, for the j that removes most error.

    That is (their sum)^2 / j. Rounding to the nearest code then keeps just those j.
    """
    magnitudes = jnp.abs(groups).mT
    peak = magnitudes.max(axis=-1, keepdims=True)
    # As integers, magnitudes keep their order and sort faster.
    ordered = jnp.sort(magnitudes.view(jnp.int32), stable=False)[..., ::-1].view(jnp.float32)
    sums = _in_units(ordered, peak).cumsum(axis=-1)
    means = sums / jnp.arange(1, groups.shape[1] + 1, dtype=jnp.float32)[None, None]
    best = jnp.take_along_axis(means, (sums * means).argmax(axis=-1, keepdims=True), axis=-1)
    # A GPU's division is not exact enough to leave a ternary group's scale as it is.
    is_ternary = ((magnitudes == peak) | (magnitudes == 0)).all(axis=-1, keepdims=True)
    return jnp.where(is_ternary, peak, best * peak)[..., 0]


def _in_units(values: jax.Array, units: jax.Array) -> jax.Array:
    """values / units, where a unit of 0 counts as 1."""
    # XLA multiplies by the reciprocal, which it flushes to zero for the largest floats.
    shrink = jnp.where(jnp.abs(units) > 2.0**126, np.float32(0.25), np.float32(1))
    return values * shrink / jnp.where(units == 0, 1, units * shrink)


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """a / b, or 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
