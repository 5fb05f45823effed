"""Rounds a matrix of any size in runs of channels, so that the search's temporaries stay small.

A traced matrix and one on the host are cut alike, and so give the same QArray.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.packing import pack
from jaxq._src.array.qarray import QArray
from jaxq._src.formats.floats import round_to_half
from jaxq._src.formats.layout import TILE_N, TileFormat, ceil_div
from jaxq._src.quantize import survey
from jaxq._src.quantize.search import nearest_codes, search_grid
from jaxq._src.runtime.meshes import MeshAxes

# The search takes a few float32 copies of a piece, of 34 MB each.
PIECE_WEIGHTS = 2**23


def channel_runs(k: int, n: int) -> list[slice]:
    """Runs of one width, of about PIECE_WEIGHTS at most. The last may reach past N."""
    width = TILE_N * ceil_div(n, TILE_N * ceil_div(k * n, PIECE_WEIGHTS))
    return [slice(start, start + min(width, n)) for start in range(0, n, width)]


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Rounds matrices [K, N] to a tiled format."""

    codec: TileFormat
    group_size: int
    symmetric: bool

    def table_for(self, w: jax.Array) -> jax.Array | None:
        """The levels [..., 16] of each matrix in `w`, if the format fits them."""
        if not self.codec.levels.has_own_table:
            return None
        table: jax.Array = self._fit(w[..., :: survey.sample_stride(*w.shape[-2:])])
        return table

    def on_device(
        self,
        w: jax.Array,
        table: jax.Array | None,
        gains: jax.Array | None = None,
        split_over: MeshAxes = (),
    ) -> QArray:
        """Under jit. Under shard_map, the devices along `split_over` hold the other channels."""
        k, n = w.shape
        runs = channel_runs(k, n)
        width, starts = runs[0].stop, np.array([run.start for run in runs], np.int32)

        def piece(start: jax.Array) -> jax.Array:
            overhang = jnp.maximum(start + width - n, 0)
            # XLA on a CPU would otherwise widen all of a 16-bit matrix before the loop.
            held, first = jax.lax.optimization_barrier((w, start - overhang))
            run = jax.lax.dynamic_slice_in_dim(held, first, width, axis=1)
            is_inside = jnp.arange(width)[None] < width - overhang
            return jnp.where(is_inside, jnp.roll(run, -overhang, axis=1), 0)

        if len(runs) == 1:
            energy = self._energy(w)
        else:
            energy = _add_up(jax.lax.map(lambda start: self._energy(piece(start)), starts))
        channels = n
        if split_over:
            energy, channels = jax.lax.psum((energy, n), split_over)
        found = survey.Survey(survey.discounts_from(energy, channels, gains), table)
        if len(runs) == 1:
            qw: QArray = self._round(w, found)
            return qw
        return _join(jax.lax.map(lambda start: self._round(piece(start), found), starts), n)

    def from_host(self, w: Any, fetch: Callable[[Any], jax.Array], gains: Any = None) -> QArray:
        """With NumPy leaves. Only the pieces that `fetch` puts there are ever on a device."""
        k, n = w.shape
        runs = channel_runs(k, n)

        def piece(run: slice) -> jax.Array:
            return jnp.pad(fetch(w[:, run]), ((0, 0), (0, max(run.stop - n, 0))))

        table = None
        if self.codec.levels.has_own_table:
            table = self._fit(fetch(w[:, :: survey.sample_stride(k, n)]))
        # Waiting for each result keeps the host from queueing every piece at once.
        energies = np.stack([jax.device_get(self._energy(piece(run))) for run in runs])
        found = survey.Survey(_discounts(energies, n, gains), table)
        pieces = [jax.device_get(self._round(piece(run), found)) for run in runs]
        return _join(join_matrices(pieces, (len(runs),)), n)

    @functools.partial(jax.jit, static_argnums=0)
    def _fit(self, samples: jax.Array) -> jax.Array:
        if samples.ndim > 2:
            tables: jax.Array = jax.lax.map(self._fit, samples)
            return tables
        return survey.fit_table(survey.as_groups(samples, self.group_size), self.codec)

    @functools.partial(jax.jit, static_argnums=0)
    def _energy(self, piece: jax.Array) -> jax.Array:
        return survey.sum_energy(survey.as_groups(piece, self.group_size), self.codec)

    @functools.partial(jax.jit, static_argnums=0)
    def _round(self, piece: jax.Array, found: survey.Survey) -> QArray:
        (k, n), codec = piece.shape, self.codec
        groups = survey.as_groups(piece, self.group_size)
        weigh = functools.partial(found.importance, codec=codec)
        scales, zeros = search_grid(groups, codec, self.symmetric, weigh, found.table)
        if zeros is not None:
            zeros = round_to_half(zeros).astype(jnp.float32)
        scales = jnp.where(jnp.isfinite(groups).all(axis=1), scales, jnp.nan)

        # Choose the codes for the scales as they will be stored.
        scales = codec.stored_scales(scales, zeros, self.group_size)
        codes = nearest_codes(groups, (scales, zeros), codec, found.table).reshape(-1, n)[:k]
        qw: QArray = pack(codes, scales, zeros, codec, self.group_size, found.table)
        return qw


def join_matrices(matrices: Sequence[QArray], stack_shape: tuple[int, ...]) -> QArray:
    """`jaxq.stack` for NumPy leaves, which stay on the host."""

    def stack(*leaves: Any) -> Any:
        shape = max(leaf.shape for leaf in leaves)  # sub1's streams differ in length.
        stacked = np.zeros((len(leaves), *shape), leaves[0].dtype)
        for row, leaf in zip(stacked, leaves, strict=True):
            row[..., : leaf.shape[-1]] = leaf
        return stacked.reshape(stack_shape + shape)

    joined: QArray = jax.tree.map(stack, *matrices)
    return joined


def _add_up(energies: jax.Array) -> jax.Array:
    """In a fixed order, which a sum over an axis does not promise."""
    return functools.reduce(jnp.add, jnp.unstack(energies))


@functools.partial(jax.jit, static_argnums=1)
def _discounts(energies: jax.Array, channels: int, gains: jax.Array | None) -> jax.Array:
    return survey.discounts_from(_add_up(energies), channels, gains)


def _join(pieces: QArray, n: int) -> QArray:
    """A stack of runs of channels -> one matrix of the first `n`. The leaves keep their kind."""
    tiles = ceil_div(n, TILE_N)

    def side_by_side(leaf: Any, count: int) -> Any:
        """[run, row, channel or tile, ...] -> [row, channel or tile, ...]"""
        return leaf.swapaxes(0, 1).reshape(leaf.shape[1], -1, *leaf.shape[3:])[:, :count]

    group_scales, zeros = jax.tree.map(
        lambda leaf: side_by_side(leaf, tiles * TILE_N), (pieces.group_scales, pieces.zeros)
    )
    return dataclasses.replace(
        pieces,
        codes=side_by_side(pieces.codes, tiles),
        channel_scales=pieces.channel_scales.reshape(-1)[:n],
        group_scales=group_scales,
        zeros=zeros,
        levels=None if pieces.levels is None else pieces.levels[0],
        n_padding=-n % TILE_N,
    )
