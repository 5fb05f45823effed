"""The search for each group's scale and zero.

Functions take `groups`, float32 [groups, group size, N], and give values [groups, N]. Under
shard_map, the devices along `split_over` hold the matrix's other channels.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import TileFormat
from jaxq._src.runtime.meshes import MeshAxes

Grid = tuple[jax.Array, jax.Array | None]  # Scales, and zeros if there are any.

# A row's mean square is mostly noise in a matrix of fewer channels than this.
_NOISY_CHANNELS = 32
# Keeps a dead input, whose row is nearly zero, from outweighing the rest of its group.
_ENERGY_FLOOR = 1 / 16


def nearest_codes(
    groups: jax.Array, scales: jax.Array, zeros: jax.Array | None, codec: TileFormat
) -> jax.Array:
    """The codes, as floats, whose values lie nearest to the weights."""
    steps = _in_units(groups, scales[:, None])
    if zeros is not None:
        steps += zeros[:, None]
    return codec.round(steps)


def search_symmetric(groups: jax.Array, codec: TileFormat, split_over: MeshAxes = ()) -> jax.Array:
    """Scales, signed so that a group's largest weight can use an extra negative code."""
    if codec.max_code == -codec.min_code == 1:
        return _least_squares_ternary(groups)
    low, high = groups.min(axis=1), groups.max(axis=1)
    peak = jnp.where(high > -low, high, low if codec.min_code < -codec.max_code else -low)
    unit = _in_units(groups, peak[:, None])
    importance = _importance(unit, codec, split_over)

    def refit(peak_code: jax.Array) -> Grid:
        codes = nearest_codes(unit, jnp.full_like(peak, 1 / peak_code), None, codec)
        weighted = importance * codes
        return _divide((weighted * unit).sum(axis=1), (weighted * codes).sum(axis=1)), None

    max_abs = jnp.full_like(peak, 1 / codec.max_code), None
    scales, _ = _best_grid(unit, importance, codec, max_abs, refit, codec.peak_codes)
    return scales * peak


def search_asymmetric(
    groups: jax.Array, codec: TileFormat, split_over: MeshAxes = ()
) -> tuple[jax.Array, jax.Array]:
    """Scales and fractional zeros, starting from a range that includes 0."""
    peak = jnp.abs(groups).max(axis=1)
    unit = _in_units(groups, peak[:, None])
    importance = _importance(unit, codec, split_over)
    low, high = jnp.minimum(unit.min(axis=1), 0), jnp.maximum(unit.max(axis=1), 0)
    full_steps = codec.max_code - codec.min_code

    def spanning(steps: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        scales = (high - low) / steps
        return scales, (codec.min_code + codec.max_code - _divide(high + low, scales)) / 2

    def refit(steps: jax.Array) -> Grid:
        scales, zeros = spanning(steps)
        codes = nearest_codes(unit, scales, zeros, codec)
        offsets = codes - zeros[:, None]
        weighted = importance * offsets
        scales = _divide((weighted * unit).sum(axis=1), (weighted * offsets).sum(axis=1))
        drift = importance * (offsets - _divide(unit, scales[:, None]))
        return scales, zeros + _divide(drift.sum(axis=1), importance.sum(axis=1))

    baseline = spanning(full_steps)
    if codec.is_coarse:  # An outlier drags so few levels away from the rest of its group.
        baseline = search_symmetric(unit, codec, split_over), jnp.zeros_like(peak)
    scales, zeros = _best_grid(unit, importance, codec, baseline, refit, codec.range_steps)
    assert zeros is not None
    return scales * peak, zeros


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


def _importance(unit: jax.Array, codec: TileFormat, split_over: MeshAxes = ()) -> jax.Array:
    """A guess, without data, at how much each weight's squared error costs the model.

    Large weights matter more, though a coarse grid cannot afford to follow them. So do rows that
    are small in every channel: in the trained model of docs/accuracy.md, favouring them lowers the
    error of its predictions.
    """
    # A channel that holds NaN must not spoil the others.
    energy = jnp.square(jnp.where(jnp.isfinite(unit), unit, 0)).mean(axis=2, keepdims=True)
    channels = unit.shape[2]
    if split_over:
        energy = jax.lax.pmean(energy, split_over)
        channels *= jax.lax.axis_size(split_over)
    relative = _divide(energy, energy.mean(axis=1, keepdims=True))
    size = jnp.ones_like(unit) if codec.is_coarse else jnp.abs(unit)
    return size / jnp.square(relative + _ENERGY_FLOOR + _NOISY_CHANNELS / channels)


def _best_grid(
    unit: jax.Array,
    importance: jax.Array,
    codec: TileFormat,
    baseline: Grid,
    propose: Callable[[jax.Array], Grid],
    candidates: np.ndarray,
) -> Grid:
    """The grid of least weighted error, among those no worse than `baseline` unweighted."""

    def errors(grid: Grid) -> tuple[jax.Array, jax.Array]:
        scales, zeros = grid
        codes = nearest_codes(unit, scales, zeros, codec)
        offsets = codes if zeros is None else codes - zeros[:, None]
        squared = jnp.square(offsets * scales[:, None] - unit)
        return (squared * importance).sum(axis=1), squared.sum(axis=1)

    least, limit = errors(baseline)

    def keep_better(
        best: tuple[jax.Array, Grid], candidate: jax.Array
    ) -> tuple[tuple[jax.Array, Grid], None]:
        grid = propose(candidate)
        weighted, plain = errors(grid)
        wins = (weighted < best[0]) & (plain <= limit)
        return jax.tree.map(
            lambda new, old: jnp.where(wins, new, old), (weighted, grid), best
        ), None

    (_, grid), _ = jax.lax.scan(keep_better, (least, baseline), jnp.asarray(candidates))
    return grid


def _in_units(values: jax.Array, units: jax.Array) -> jax.Array:
    """values / units, where a unit of 0 counts as 1."""
    # XLA multiplies by the reciprocal, which it flushes to zero for the largest floats.
    shrink = jnp.where(jnp.abs(units) > 2.0**126, np.float32(0.25), np.float32(1))
    return values * shrink / jnp.where(units == 0, 1, units * shrink)


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """a / b, or 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
