"""The storage of sub1: a stream of codes for each matrix, whose length depends on the weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.storage import Channels, Codes, Fields, Leaves, Q, Storage
from jaxq._src.formats import sub1
from jaxq._src.formats.layout import Format, ceil_div, pad_axis
from jaxq._src.runtime.meshes import mesh_axes


@dataclasses.dataclass(frozen=True)
class Streams(Storage):
    k: int
    part_channels: int  # A stream is made of parts of one length, each for this many channels.

    matrix_axes = 1
    channel_step = 1
    dequantizes_to_half = False

    def leaf_names(self, codec: Format) -> tuple[str, ...]:
        return "codes", "channel_scales", "lows", "starts", "transform"

    def shape(self, qw: Fields) -> tuple[int, ...]:
        return (*qw.codes.shape[:-1], self.k, *np.shape(starts_of(qw))[-1:])

    def expected_leaves(self, qw: Fields) -> Leaves:
        *stack, length = qw.codes.shape
        per_channel = (*stack, qw.shape[-1])
        if qw.shape[-1] % self.part_channels:
            raise ValueError(
                f"{qw!r} was sliced from a stream that holds {self.part_channels} channels in "
                "one piece; jaxq.shard lays sub1 out for a split along N"
            )
        return {
            "codes": (jnp.uint16, (*stack, max(length, 1))),
            "starts": (jnp.int32, per_channel),
            "channel_scales": (jnp.float32, per_channel),
            "lows": (jnp.float32, per_channel),
        }

    def handler_operands(self, qw: Fields) -> tuple[jax.Array, ...]:
        return qw.codes, qw.channel_scales, lows_of(qw), starts_of(qw)

    def unpack(self, qw: Fields) -> Codes:
        decode = jnp.vectorize(functools.partial(sub1.decode, k=self.k), signature="(l),(n)->(n,k)")
        return decode(qw.codes, qw.starts).mT, _sizes(qw), None

    def unpack_channels(self, qw: Fields, channels: jax.Array) -> Codes:
        codes = sub1.decode_channels(qw.codes, starts_of(qw), self.k, channels)
        return codes.T, _sizes(qw)[:, channels], None

    def weights(self, qw: Fields, unpacked: Codes) -> jax.Array:
        codes, sizes, _ = unpacked
        return sub1.weights(codes, sizes)

    def take_channels(self, qw: Q, channels: Channels) -> Q:
        if isinstance(qw.codes, jax.core.Tracer) or isinstance(channels, jax.core.Tracer):
            codes, starts = self._gather_windows(qw, jnp.asarray(channels))
        else:
            codes, starts = map(jnp.asarray, self._lay_out(qw, np.asarray(channels), parts=1))
        channels = jnp.asarray(channels)
        return dataclasses.replace(
            qw,
            codes=codes,
            starts=starts,
            channel_scales=jnp.asarray(qw.channel_scales)[..., channels],
            lows=jnp.asarray(qw.lows)[..., channels],
            storage=Streams(self.k, len(channels)),
        )

    def join_channels(self, arrays: Sequence[Q]) -> Q:
        lengths = [qw.codes.shape[-1] for qw in arrays]
        starts = [
            starts_of(qw) - starts_of(qw)[..., :1] + sum(lengths[:index])
            for index, qw in enumerate(arrays)
        ]
        leaves: dict[str, Any] = {
            name: jnp.concatenate([getattr(qw, name) for qw in arrays], -1)
            for name in ("codes", "channel_scales", "lows")
        }
        joined = dataclasses.replace(arrays[0], starts=jnp.concatenate(starts, -1), **leaves)
        return self.unsharded(joined)

    def blocks(self, qw: Fields) -> tuple[int, int]:
        return 1, qw.shape[-1] // self.part_channels

    def input_step(self, qw: Fields) -> None:
        return None

    def leaf_specs(self, qw: Fields, *axes: Any) -> dict[str, Any]:
        *stack, _, n = axes
        return dict.fromkeys(self.expected_leaves(qw), jax.P(*stack, n))

    def logical_spec(self, qw: Fields, of_codes: jax.P) -> jax.P:
        *stack, n = mesh_axes(of_codes, len(qw.shape) - 1)
        return jax.P(*stack, None, n)

    def for_shards(self, qw: Q, k_shards: int, n_shards: int) -> Q:
        n = qw.shape[-1]
        is_abstract = isinstance(qw.codes, jax.core.Tracer | jax.ShapeDtypeStruct)
        if n % n_shards or self.blocks(qw)[1] % n_shards == 0 or is_abstract:
            return qw
        codes, starts = self._lay_out(qw, np.arange(n), n_shards)
        storage = Streams(self.k, n // n_shards)
        return dataclasses.replace(qw, codes=codes, starts=starts, storage=storage)

    def unsharded(self, qw: Q) -> Q:
        return dataclasses.replace(qw, storage=Streams(self.k, qw.shape[-1]))

    def stackable(self, arrays: Sequence[Q]) -> list[Q]:
        if any(qw.storage != self for qw in arrays):
            arrays = [self.unsharded(qw) for qw in arrays]
        longest = max(qw.codes.shape[-1] for qw in arrays)
        return [_pad_parts(qw, longest) for qw in arrays]

    def at_common_size(self, qw: Q) -> Q:
        length = 1 << (qw.codes.shape[-1] - 1).bit_length()
        return dataclasses.replace(qw, codes=pad_axis(qw.codes, -1, length))

    def _lay_out(self, qw: Fields, channels: np.ndarray, parts: int) -> tuple[Any, Any]:
        """New `codes` and `starts` for the given channels, made on the host."""
        *stack, k, n = qw.shape
        streams = np.asarray(qw.codes).reshape(-1, qw.codes.shape[-1])
        starts = np.asarray(qw.starts).reshape(-1, n)
        codes, starts = sub1.lay_out(streams, starts, k, channels, parts)
        return codes.reshape(*stack, -1), starts.reshape(*stack, -1)

    def _gather_windows(self, qw: Fields, channels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`_lay_out` where lengths are not known: each channel gets room for the longest."""
        room = min(qw.codes.shape[-1], ceil_div(self.k, 2))  # A code covers two inputs or more.
        begins = (starts_of(qw) - starts_of(qw)[..., :1])[..., channels]
        places = jnp.repeat(begins, room, axis=-1)
        places += jnp.broadcast_to(jnp.tile(jnp.arange(room), len(channels)), places.shape)
        starts = jnp.arange(len(channels), dtype=jnp.int32) * room
        codes = jnp.take_along_axis(qw.codes, places, axis=-1, mode="clip")
        return codes, jnp.broadcast_to(starts, begins.shape)


def lows_of(qw: Fields) -> jax.Array:
    return cast(jax.Array, qw.lows)


def starts_of(qw: Fields) -> jax.Array:
    return cast(jax.Array, qw.starts)


def _sizes(qw: Fields) -> jax.Array:
    """[..., 2, N]: what the codes -1 and 1 are multiplied by."""
    return jnp.stack([-lows_of(qw), qw.channel_scales], axis=-2)


def _pad_parts(qw: Q, length: int) -> Q:
    *stack, own_length = qw.codes.shape
    n, (_, parts) = qw.shape[-1], qw.storage.blocks(qw)
    missing = (length - own_length) // parts
    if not missing:
        return qw
    widths = [(0, 0)] * (len(stack) + 1) + [(0, missing)]
    codes = jnp.pad(qw.codes.reshape(*stack, parts, -1), widths).reshape(*stack, -1)
    moves = np.arange(n, dtype=np.int32) // (n // parts) * missing
    starts = starts_of(qw) + np.broadcast_to(moves, (*stack, n))
    return dataclasses.replace(qw, codes=codes, starts=starts)
