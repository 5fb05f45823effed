"""The storage of every format but sub1: tiles of codes, with scales and zeros for each group."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.storage import Channels, Codes, Fields, Leaves, Q, Storage
from jaxq._src.formats.layout import (
    PER_CHANNEL,
    TILE_N,
    Format,
    TileFormat,
    count_groups,
    pad_axis,
)
from jaxq._src.formats.levels import NORMAL_FLOAT, TABLE_SIZE
from jaxq._src.runtime.meshes import mesh_axes

_CHANNEL_AXES = {"codes": -2, "channel_scales": -1, "group_scales": -1, "zeros": -1}


@dataclasses.dataclass(frozen=True)
class Tiles(Storage):
    matrix_axes = 3
    channel_step = TILE_N
    dequantizes_to_half = True

    def leaf_names(self, codec: Format) -> tuple[str, ...]:
        names = "codes", "channel_scales", "group_scales", "zeros", "transform"
        return (*names, "levels") if codec.levels.has_own_table else names

    def shape(self, qw: Fields) -> tuple[int, ...]:
        *stack, k_tiles, n_tiles, _ = qw.codes.shape
        return (*stack, k_tiles * _codec(qw).tile_k - qw.k_padding, n_tiles * TILE_N - qw.n_padding)

    def expected_leaves(self, qw: Fields) -> Leaves:
        *stack, k, n = qw.shape
        per_group = (*stack, count_groups(k, qw.group_size), n + qw.n_padding)
        leaves: Leaves = {
            "codes": (jnp.uint32, (*qw.codes.shape[:-1], _codec(qw).tile_words)),
            "channel_scales": (jnp.float32, (*stack, n)),
        }
        if qw.group_size != PER_CHANNEL:
            leaves["group_scales"] = _codec(qw).scale_type.dtype, per_group
        if qw.zeros is not None:
            leaves["zeros"] = jnp.float16, per_group
        if qw.codec.levels.has_own_table:
            leaves["levels"] = jnp.float32, (*stack, TABLE_SIZE)
        return leaves

    def handler_operands(self, qw: Fields) -> tuple[jax.Array, ...]:
        # Formats with a table have no zeros, so it goes in their place.
        table = jnp.asarray(NORMAL_FLOAT.values) if qw.codec.levels is NORMAL_FLOAT else qw.levels
        last = qw.group_scales, qw.zeros if table is None else table
        filled = (jnp.zeros(0, jnp.float16) if leaf is None else leaf for leaf in last)
        return qw.codes, qw.channel_scales, *filled

    def unpack(self, qw: Fields) -> Codes:
        k, n = qw.shape[-2:]
        group_scales = None if qw.group_scales is None else qw.group_scales[..., :n]
        zeros = None if qw.zeros is None else qw.zeros[..., :n].astype(jnp.float32)
        codes = _codec(qw).unpack(qw.codes, qw.levels)[..., :k, :n]
        return codes, _codec(qw).join_scales(qw.channel_scales, group_scales), zeros

    def unpack_channels(self, qw: Fields, channels: jax.Array) -> Codes:
        group_scales, zeros = jax.tree.map(
            lambda per_group: per_group[:, channels], (qw.group_scales, qw.zeros)
        )
        codec = _codec(qw)
        fields = codec.packing.unpack_channels(qw.codes, channels)[:, : qw.shape[0]].T
        codes = codec.levels.decode(fields, qw.levels)
        return codes, codec.join_scales(qw.channel_scales[channels], group_scales), zeros

    def weights(self, qw: Fields, unpacked: Codes) -> jax.Array:
        codes, scales, zeros = unpacked

        def per_input(values: jax.Array) -> jax.Array:
            values = values.astype(jnp.float32)
            if qw.group_size == PER_CHANNEL:
                return values
            return jnp.repeat(values, qw.group_size, axis=-2)[..., : codes.shape[-2], :]

        weights = codes.astype(jnp.float32)
        if zeros is not None:
            weights -= per_input(zeros)
        return weights * per_input(scales)

    def take_channels(self, qw: Q, channels: Channels) -> Q:
        if not _are_whole_tiles(channels, qw.shape[-1]):
            taken: Q = _gather_channels(qw, jnp.asarray(channels))
            return taken
        start, n_padding = int(channels[0]), -len(channels) % TILE_N
        stop = start + len(channels) + n_padding
        leaves: dict[str, Any] = {
            name: leaf[..., start // TILE_N : stop // TILE_N, :]
            if name == "codes"
            else leaf[..., start:stop]
            for name in _CHANNEL_AXES
            if (leaf := getattr(qw, name)) is not None
        }
        return dataclasses.replace(qw, n_padding=n_padding, **leaves)

    def channel_window(self, qw: Q, first: jax.Array, width: int) -> Q:
        leaves: dict[str, Any] = {
            name: jax.lax.dynamic_slice_in_dim(leaf, first // TILE_N, width // TILE_N, axis)
            if name == "codes"
            else jax.lax.dynamic_slice_in_dim(leaf, first, width, axis)
            for name, axis in _CHANNEL_AXES.items()
            if (leaf := getattr(qw, name)) is not None
        }
        return dataclasses.replace(qw, n_padding=0, **leaves)

    def join_channels(self, arrays: Sequence[Q]) -> Q:
        leaves: dict[str, Any] = {
            name: jnp.concatenate([getattr(qw, name) for qw in arrays], axis)
            for name, axis in _CHANNEL_AXES.items()
            if getattr(arrays[0], name) is not None
        }
        joined = dataclasses.replace(arrays[-1], **leaves)
        if not any(qw.n_padding for qw in arrays[:-1]):
            return joined
        # The padding between the arrays counts as channels at first, and is then left out.
        scales = [pad_axis(qw.channel_scales, -1, TILE_N) for qw in arrays]
        is_real = [
            channel < qw.shape[-1]
            for qw in arrays
            for channel in range(qw.shape[-1] + qw.n_padding)
        ]
        joined = dataclasses.replace(
            joined, channel_scales=jnp.concatenate(scales, -1), n_padding=0
        )
        return self.take_channels(joined, np.flatnonzero(is_real))

    def for_shards(self, qw: Q, k_shards: int, n_shards: int) -> Q:
        """A shard of K that ends between two tiles but inside a group gets smaller groups."""
        k, tile_k = qw.shape[-2], _codec(qw).tile_k
        if self.blocks(qw)[0] % k_shards == 0 or k % (k_shards * tile_k):
            return qw

        def repeat(leaf: Any) -> Any:
            shape = (*leaf.shape[:-2], k // tile_k, leaf.shape[-1])
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(shape, leaf.dtype)
            return leaf.repeat(qw.group_size // tile_k, axis=-2)[..., : shape[-2], :]

        group_scales, zeros = jax.tree.map(repeat, (qw.group_scales, qw.zeros))
        return dataclasses.replace(qw, group_scales=group_scales, zeros=zeros, group_size=tile_k)

    def blocks(self, qw: Fields) -> tuple[int, int]:
        (k, n), step = qw.shape[-2:], max(self.input_step(qw), qw.group_size)
        return 1 if k % step else k // step, 1 if n % TILE_N else n // TILE_N

    def input_step(self, qw: Fields) -> int:
        return _codec(qw).tile_k

    def leaf_specs(self, qw: Fields, *axes: Any) -> dict[str, Any]:
        *stack, k, n = axes
        per_group = jax.P(*stack, None if qw.group_size == PER_CHANNEL else k, n)
        return {
            "codes": jax.P(*stack, k, n, None),
            "channel_scales": jax.P(*stack, n),
            "group_scales": None if qw.group_scales is None else per_group,
            "zeros": None if qw.zeros is None else per_group,
            "levels": None if qw.levels is None else jax.P(*stack, None),
        }

    def logical_spec(self, qw: Fields, of_codes: jax.P) -> jax.P:
        rank = len(qw.shape)
        return jax.P(*mesh_axes(of_codes, rank)[:rank])


def _codec(qw: Fields) -> TileFormat:
    return cast(TileFormat, qw.codec)


def _are_whole_tiles(channels: Channels, n: int) -> bool:
    if not isinstance(channels, range) or channels.step != 1:
        return False
    return channels.start % TILE_N == 0 and (channels.stop % TILE_N == 0 or channels.stop == n)


@jax.jit
def _gather_channels(qw: Q, channels: jax.Array) -> Q:
    """Packs the codes anew, and keeps the scales as they are stored."""
    packing = _codec(qw).packing

    @functools.partial(jnp.vectorize, signature="(k,n,w)->(k,c,w)")
    def repack(words: jax.Array) -> jax.Array:
        return packing.pack(pad_axis(packing.unpack_channels(words, channels).T, -1, TILE_N))

    group_scales, zeros = jax.tree.map(
        lambda leaf: pad_axis(leaf[..., channels], -1, TILE_N), (qw.group_scales, qw.zeros)
    )
    return dataclasses.replace(
        qw,
        codes=repack(qw.codes),
        channel_scales=qw.channel_scales[..., channels],
        group_scales=group_scales,
        zeros=zeros,
        n_padding=-len(channels) % TILE_N,
    )
