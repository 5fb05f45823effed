"""The QArray of sub1, which holds a stream of codes in place of tiles."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq.array import Codes, Leaves, QArray, register
from jaxq.formats import sub1
from jaxq.layout import PER_CHANNEL
from jaxq.transform import InputTransform


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StreamArray(QArray):
    """A weight is 0, its channel's low level, or its high level, which is `channel_scales`."""

    codes: jax.Array  # uint16 [..., L]
    lows: jax.Array  # float32 [..., N]
    starts: jax.Array  # int32 [..., N]
    k: int

    transform: InputTransform | None = None
    group_scales: None = None
    zeros: None = None
    codec: Any = sub1.SUB1
    group_size: int = PER_CHANNEL
    k_padding: int = 0
    n_padding: int = 0

    _MATRIX_AXES = 1
    _dequantizes_to_half = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.k, *np.shape(self.starts)[-1:])

    def _handler_operands(self) -> tuple[jax.Array, ...]:
        return self.codes, self.channel_scales, self.lows, self.starts

    def _expected_leaves(self) -> Leaves:
        *stack, length = self.codes.shape
        per_channel = (*stack, self.shape[-1])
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
        missing = max(other.codes.shape[-1] for other in others) - self.codes.shape[-1]
        widths = [(0, 0)] * (self.codes.ndim - 1) + [(0, missing)]
        return dataclasses.replace(self, codes=jnp.pad(self.codes, widths))

    @property
    def _sizes(self) -> jax.Array:
        """[..., 2, N]: what the codes -1 and 1 are multiplied by."""
        return jnp.stack([-self.lows, self.channel_scales], axis=-2)


register(StreamArray, ("codes", "channel_scales", "lows", "starts", "transform"), ("k",))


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


def require_concrete(array: jax.Array, name: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"sub1 needs concrete {name}, because its size depends on their values; pack them "
            "outside jit, vmap, grad and eval_shape, and pass the QArray in"
        )
