"""The levels that each group of a matrix is rounded to, and how to choose them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._src.formats.layout import Format, TileFormat
from jaxq._src.formats.scales import join_scales, round_to_half, split_scales
from jaxq._src.quantize.search import search_symmetric

# Past this, float16 cannot place a zero within a step.
_LARGEST_ZERO = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """The arrays are [groups, 1, N], so that they broadcast over weights [groups, length, N]."""

    codec: Format = dataclasses.field(metadata={"static": True})
    scales: jax.Array
    zeros: jax.Array | None = None
    negative_scales: jax.Array | None = None  # sub1's, for the code -1.

    def __getitem__(self, index: Any) -> "Grid":
        grid: Grid = jax.tree.map(lambda array: array[index], self)
        return grid

    def nearest(self, weights: jax.Array) -> jax.Array:
        """Codes, as floats."""
        if self.negative_scales is not None:
            high = (weights > self.scales / 2) & (self.scales > 0)
            low = (weights < -self.negative_scales / 2) & (self.negative_scales > 0)
            return high.astype(jnp.float32) - low.astype(jnp.float32)
        steps = weights * divide(1, self.scales)
        return self.codec.round(steps if self.zeros is None else steps + self.zeros)

    def values(self, codes: jax.Array) -> jax.Array:
        if self.negative_scales is not None:
            return codes * jnp.where(codes < 0, self.negative_scales, self.scales)
        return (codes if self.zeros is None else codes - self.zeros) * self.scales

    def slopes(self, codes: jax.Array) -> dict[str, jax.Array]:
        """The derivative of `values` by each field. It is linear in one field at a time."""
        if self.negative_scales is not None:
            return {"scales": jnp.maximum(codes, 0), "negative_scales": jnp.minimum(codes, 0)}
        if self.zeros is None:
            return {"scales": codes}
        return {"scales": codes - self.zeros, "zeros": jnp.broadcast_to(-self.scales, codes.shape)}

    def moved(self, field: str, step: jax.Array) -> "Grid":
        value = getattr(self, field) + step
        if field == "zeros":
            value = jnp.clip(value, -_LARGEST_ZERO, _LARGEST_ZERO)
        changes: dict[str, Any] = {field: value}
        return dataclasses.replace(self, **changes)

    def as_stored(self, units: jax.Array, group_size: int) -> "Grid":
        """Rounded as a QArray will round it, once its scales are multiplied by `units` [1, N]."""
        if not isinstance(self.codec, TileFormat):
            return self
        zeros = None if self.zeros is None else round_to_half(self.zeros[:, 0]).astype(jnp.float32)
        parts = split_scales(self.scales[:, 0] * units, zeros, self.codec, group_size)
        return Grid(self.codec, join_scales(*parts) / units, zeros)[:, None]


def search_grid(groups: jax.Array, importance: jax.Array, codec: Format, symmetric: bool) -> Grid:
    """For weights [groups, length, N], whose squared errors cost `importance` each."""
    low = groups.min(axis=1, keepdims=True, initial=0)
    high = groups.max(axis=1, keepdims=True, initial=0)
    if not isinstance(codec, TileFormat):  # QMoE's grid, which keeps most weights at zero.
        return Grid(codec, high, negative_scales=-low)
    if codec.max_code == -codec.min_code == 1:
        return Grid(codec, search_symmetric(groups, codec)[:, None])

    def propose(candidate: jax.Array) -> Grid:
        if symmetric:
            # The sign lets the largest weight use the spare negative code.
            return Grid(codec, jnp.where(high > -low, high, low) / candidate)
        scales = (high - low) / candidate
        middle = (codec.min_code + codec.max_code - divide(high + low, scales)) / 2
        return Grid(codec, scales, middle)

    def total(terms: jax.Array) -> jax.Array:
        return (terms * importance).sum(axis=1, keepdims=True)

    def keep_better(
        best: tuple[jax.Array, Grid], candidate: jax.Array
    ) -> tuple[tuple[jax.Array, Grid], None]:
        grid = propose(candidate)
        codes = grid.nearest(groups)
        for field in grid.slopes(codes):
            slope, errors = grid.slopes(codes)[field], groups - grid.values(codes)
            grid = grid.moved(field, divide(total(slope * errors), total(slope * slope)))
        cost = total(jnp.square(groups - grid.values(codes)))
        wins = cost < best[0]
        return jax.tree.map(lambda new, old: jnp.where(wins, new, old), (cost, grid), best), None

    candidates = jnp.asarray(codec.peak_codes if symmetric else codec.range_steps)
    start = jnp.full_like(high, jnp.inf), propose(candidates[0])
    (_, grid), _ = jax.lax.scan(keep_better, start, candidates)
    return grid


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """a / b, or 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))
