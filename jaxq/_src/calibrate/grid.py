"""The levels that each group of a matrix is rounded to, and how to choose them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxq._src.formats.floats import round_to_half
from jaxq._src.formats.layout import Format, TileFormat
from jaxq._src.formats.levels import TABLE_SIZE
from jaxq._src.formats.scales import ByteScales
from jaxq._src.quantize import search, survey
from jaxq._src.quantize.search import divide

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
    tables: jax.Array | None = None  # lut4's one table, repeated so that it is indexed alike.

    @property
    def table(self) -> jax.Array | None:
        return None if self.tables is None else self.tables.reshape(-1, TABLE_SIZE)[0]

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
        return self.codec.round(steps if self.zeros is None else steps + self.zeros, self.table)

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
        elif isinstance(scale_type := getattr(self.codec, "scale_type", None), ByteScales):
            value = scale_type.round(jnp.maximum(value, 0))  # So that later groups make up for it.
        changes: dict[str, Any] = {field: value}
        return dataclasses.replace(self, **changes)

    def as_stored(self, units: jax.Array, group_size: int) -> "Grid":
        """Rounded as a QArray will round it, once its scales are multiplied by `units` [1, N]."""
        if not isinstance(self.codec, TileFormat):
            return self
        zeros = None if self.zeros is None else round_to_half(self.zeros[:, 0]).astype(jnp.float32)
        scales = self.codec.stored_scales(self.scales[:, 0] * units, zeros, group_size) / units
        stored = Grid(self.codec, scales, zeros)[:, None]
        return dataclasses.replace(stored, tables=self.tables)


def search_grid(
    groups: jax.Array,
    importance: jax.Array,
    codec: Format,
    symmetric: bool,
    table: jax.Array | None,
) -> Grid:
    """For weights [groups, length, N], whose squared errors cost `importance` each.

    lut4's `table` is fitted to them, unless it is given.
    """
    if not isinstance(codec, TileFormat):  # QMoE's grid, which keeps most weights at zero.
        low = groups.min(axis=1, keepdims=True, initial=0)
        return Grid(codec, groups.max(axis=1, keepdims=True, initial=0), negative_scales=-low)
    count, length, n = groups.shape
    if codec.levels.has_own_table and table is None:
        table = survey.fit_table(groups[..., :: survey.sample_stride(count * length, n)], codec)
    tables = None if table is None else jnp.broadcast_to(table, (count, len(table)))
    found = search.search_grid(
        groups, codec, symmetric, lambda _: importance, table, is_guess=False
    )
    return Grid(codec, *found, tables=tables)[:, None]
