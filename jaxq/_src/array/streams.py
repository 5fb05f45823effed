"""The QArray of sub1, which holds a stream of codes in place of tiles."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import Codes, Leaves, QArray, register
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import sub1
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.runtime.meshes import mesh_axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StreamArray(QArray):
    """A weight is 0, its channel's low level, or its high level, which is `channel_scales`."""

    codes: jax.Array  # uint16 [..., L]
    lows: jax.Array  # float32 [..., N]
    starts: jax.Array  # int32 [..., N]
    k: int
    # The stream is made of parts of one length, each for this many channels: by default, all.
    part_channels: int = 0

    transform: InputTransform | None = None
    group_scales: None = None
    zeros: None = None
    codec: Any = sub1.SUB1
    group_size: int = PER_CHANNEL
    k_padding: int = 0
    n_padding: int = 0

    _MATRIX_AXES = 1
    _dequantizes_to_half = False

    def __post_init__(self) -> None:
        if not self.part_channels and (shape := getattr(self.starts, "shape", ())):
            object.__setattr__(self, "part_channels", shape[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.k, *np.shape(self.starts)[-1:])

    def _handler_operands(self) -> tuple[jax.Array, ...]:
        return self.codes, self.channel_scales, self.lows, self.starts

    def _expected_leaves(self) -> Leaves:
        *stack, length = self.codes.shape
        per_channel = (*stack, self.shape[-1])
        if self.part_channels and self.shape[-1] % self.part_channels:
            raise ValueError(
                f"{self!r} was sliced from a stream that holds {self.part_channels} channels in "
                "one piece; jaxq.shard lays sub1 out for a split along N"
            )
        return {
            "codes": (jnp.uint16, (*stack, max(length, 1))),
            "starts": (jnp.int32, per_channel),
            "channel_scales": (jnp.float32, per_channel),
            "lows": (jnp.float32, per_channel),
        }

    def _unpack(self) -> Codes:
        decode = jnp.vectorize(functools.partial(sub1.decode, k=self.k), signature="(l),(n)->(n,k)")
        return decode(self.codes, self.starts).mT, self._sizes, None

    def _unpack_channels(self, channels: jax.Array) -> Codes:
        codes = sub1.decode_channels(self.codes, self.starts, self.k, channels)
        return codes.T, self._sizes[:, channels], None

    def _scale(self, codes: jax.Array, scales: jax.Array, zeros: jax.Array | None) -> jax.Array:
        negative, positive = jnp.split(scales, 2, axis=-2)
        return codes.astype(jnp.float32) * jnp.where(codes < 0, negative, positive)

    def _padded_to_stack_with(self, others: Sequence[QArray]) -> Self:
        *stack, length = self.codes.shape
        _, parts = self._blocks
        missing = (max(other.codes.shape[-1] for other in others) - length) // parts
        if not missing:
            return self
        widths = [(0, 0)] * (len(stack) + 1) + [(0, missing)]
        codes = jnp.pad(self.codes.reshape(*stack, parts, -1), widths).reshape(*stack, -1)
        moves = np.arange(self.shape[-1], dtype=np.int32) // self.part_channels * missing
        starts = self.starts + np.broadcast_to(moves, self.starts.shape)
        return dataclasses.replace(self, codes=codes, starts=starts)

    @property
    def _blocks(self) -> tuple[int, int]:
        return 1, self.shape[-1] // self.part_channels if self.part_channels else 1

    def _leaf_specs(self, *axes: Any) -> Self:
        *stack, _, n = axes
        specs: dict[str, Any] = dict.fromkeys(self._expected_leaves(), jax.P(*stack, n))
        transform = jax.tree.map(lambda _: jax.P(*stack, None), self.transform)
        return dataclasses.replace(self, transform=transform, **specs)

    def _logical_spec(self, of_codes: jax.P) -> jax.P:
        *stack, n = mesh_axes(of_codes, self.ndim - 1)
        return jax.P(*stack, None, n)

    @property
    def _sizes(self) -> jax.Array:
        """[..., 2, N]: what the codes -1 and 1 are multiplied by."""
        return jnp.stack([-self.lows, self.channel_scales], axis=-2)


register(
    StreamArray, ("codes", "channel_scales", "lows", "starts", "transform"), ("k", "part_channels")
)


def pack_streams(codes: jax.Array, scales: jax.Array) -> StreamArray:
    """Concrete codes [..., K, N] in -1..1, and the sizes [..., 1 or 2, N] of the levels."""
    require_concrete(codes, "codes")
    *stack, k, n = codes.shape
    with jax.ensure_compile_time_eval():
        channels = np.asarray(codes.astype(jnp.int8).mT).reshape(-1, n, k)
        streams, offsets = zip(*map(sub1.encode, channels), strict=True)
        longest = max(map(len, streams))
        padded = np.stack([np.pad(stream, (0, longest - len(stream))) for stream in streams])
        # Only a single device can be followed: the leaves have other axes than the codes.
        device = codes.device if codes.committed and len(codes.devices()) == 1 else None
        scales = scales.astype(jnp.float32)
        return StreamArray(
            codes=jax.device_put(padded.reshape(*stack, longest), device),
            channel_scales=scales[..., -1, :],
            lows=-scales[..., 0, :],
            starts=jax.device_put(np.stack(offsets)[:, :-1].reshape(*stack, n), device),
            k=k,
        )


def split_stream(qw: StreamArray, shards: int) -> StreamArray:
    """The same weights, in a stream whose equal slices hold the channels of each shard."""
    if qw._blocks[1] % shards == 0 or isinstance(qw.codes, jax.core.Tracer | jax.ShapeDtypeStruct):
        return qw
    *stack, k, n = qw.shape
    streams = np.asarray(qw.codes).reshape(-1, qw.codes.shape[-1])
    starts = np.asarray(qw.starts).reshape(-1, n)
    codes, starts = sub1.split(streams, starts, k, shards)
    leaves: dict[str, Any] = {
        "codes": codes.reshape(*stack, -1),
        "starts": starts.reshape(*stack, n),
    }
    return dataclasses.replace(qw, part_channels=n // shards, **leaves)


def require_concrete(array: jax.Array, name: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"sub1 needs concrete {name}, because its size depends on their values; pack them "
            "outside jit, vmap, grad and eval_shape, and pass the QArray in"
        )
