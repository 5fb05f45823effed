"""The search for each group's scale and zero.

Functions take `groups`, float32 [groups, group size, N], and give values [groups, N].
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.layout import Format

Grid = tuple[jax.Array, jax.Array | None]  # Scales, and zeros if there are any.


def nearest_codes(
    groups: jax.Array, scales: jax.Array, zeros: jax.Array | None, codec: Format
) -> jax.Array:
    """The codes, as floats, whose values lie nearest to the weights."""
    steps = groups / jnp.where(scales == 0, 1, scales)[:, None]
    if zeros is not None:
        steps += zeros[:, None]
    return jnp.clip(jnp.round(steps), codec.min_code, codec.max_code)


def search_symmetric(groups: jax.Array, codec: Format) -> jax.Array:
    """Scales, signed so that a group's largest weight can use the extra negative code."""
    low, high = groups.min(axis=1), groups.max(axis=1)
    peak = jnp.where(high > -low, high, low)
    unit = groups / jnp.where(peak == 0, 1, peak)[:, None]

    def refit(peak_code: jax.Array) -> Grid:
        codes = nearest_codes(unit, jnp.full_like(peak, 1 / peak_code), None, codec)
        weighted = jnp.square(unit) * codes
        return _divide((weighted * unit).sum(axis=1), (weighted * codes).sum(axis=1)), None

    max_abs = jnp.full_like(peak, 1 / codec.max_code), None
    peak_codes = codec.min_code + np.linspace(-1, 1, 17, dtype=np.float32)
    scales, _ = _best_grid(unit, codec, max_abs, refit, peak_codes)
    return scales * peak


def search_asymmetric(groups: jax.Array, codec: Format) -> tuple[jax.Array, jax.Array]:
    """Scales and fractional zeros, starting from a range that includes 0."""
    peak = jnp.abs(groups).max(axis=1)
    unit = groups / jnp.where(peak == 0, 1, peak)[:, None]
    low, high = jnp.minimum(unit.min(axis=1), 0), jnp.maximum(unit.max(axis=1), 0)
    full_steps = codec.max_code - codec.min_code

    def spanning(steps: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        scales = (high - low) / steps
        return scales, (codec.min_code + codec.max_code - _divide(high + low, scales)) / 2

    def refit(steps: jax.Array) -> Grid:
        scales, zeros = spanning(steps)
        codes = nearest_codes(unit, scales, zeros, codec)
        offsets = codes - zeros[:, None]
        scales = _divide((offsets * unit).sum(axis=1), jnp.square(offsets).sum(axis=1))
        drift = (offsets - _divide(unit, scales[:, None])).mean(axis=1)
        return scales, zeros + drift

    steps = full_steps + np.linspace(-0.5, 1.5, 17, dtype=np.float32)
    scales, zeros = _best_grid(unit, codec, spanning(full_steps), refit, steps)
    assert zeros is not None
    return scales * peak, zeros


def _best_grid(
    unit: jax.Array,
    codec: Format,
    baseline: Grid,
    propose: Callable[[jax.Array], Grid],
    candidates: np.ndarray,
) -> Grid:
    """The grid of least error weighted by w^2, among those no worse than `baseline` unweighted."""

    def errors(grid: Grid) -> tuple[jax.Array, jax.Array]:
        scales, zeros = grid
        codes = nearest_codes(unit, scales, zeros, codec)
        offsets = codes if zeros is None else codes - zeros[:, None]
        squared = jnp.square(offsets * scales[:, None] - unit)
        return (squared * jnp.square(unit)).sum(axis=1), squared.sum(axis=1)

    least, limit = errors(baseline)

    def keep_better(
        best: tuple[jax.Array, Grid], candidate: jax.Array
    ) -> tuple[tuple[jax.Array, Grid], None]:
        grid = propose(candidate)
        weighted, plain = errors(grid)
        wins = (weighted < best[0]) & (plain <= limit)
        return jax.tree.map(lambda new, old: jnp.where(wins, new, old), (weighted, grid), best), None

    (_, grid), _ = jax.lax.scan(keep_better, (least, baseline), candidates)
    return grid


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """a / b, or 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
