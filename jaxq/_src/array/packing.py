"""Builds a QArray, in either storage, from arrays that are known to be valid."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.array.streams import Streams
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import sub1
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat, pad_axis
from jaxq._src.formats.scales import split_scales


@functools.partial(jax.jit, static_argnames=("codec", "group_size"))
def pack(
    codes: jax.Array, scales: jax.Array, zeros: jax.Array | None, codec: TileFormat, group_size: int
) -> QArray:
    """`from_codes` for arguments that are known to be valid."""
    k, n = codes.shape[-2:]
    if jnp.issubdtype(codes.dtype, jnp.floating):
        # A traced NaN cannot be refused, and kernels do not decode one. It spoils the scales.
        spoiled = jnp.isnan(codes)
        scales = jnp.where(spoiled.any(axis=-2, keepdims=True), jnp.nan, scales)
        codes = jnp.where(spoiled, 0, codes).astype(codec.code_dtype)
    channel_scales, group_scales = split_scales(
        scales.astype(jnp.float32), zeros, codec, group_size
    )
    return QArray(
        codes=codec.pack(pad_axis(pad_axis(codes, -2, codec.tile_k), -1, TILE_N)),
        channel_scales=channel_scales,
        group_scales=None if group_scales is None else pad_axis(group_scales, -1, TILE_N),
        zeros=None if zeros is None else pad_axis(zeros.astype(jnp.float16), -1, TILE_N),
        transform=None,
        codec=codec,
        group_size=group_size,
        k_padding=-k % codec.tile_k,
        n_padding=-n % TILE_N,
    )


def pack_streams(codes: jax.Array, scales: jax.Array) -> QArray:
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
        return from_streams(
            codes=jax.device_put(padded.reshape(*stack, longest), device),
            channel_scales=scales[..., -1, :],
            lows=-scales[..., 0, :],
            starts=jax.device_put(np.stack(offsets)[:, :-1].reshape(*stack, n), device),
            k=k,
        )


def from_streams(
    *,
    codes: Any,
    channel_scales: Any,
    lows: Any,
    starts: Any,
    k: int,
    transform: InputTransform | None = None,
) -> QArray:
    """sub1 weights from their leaves."""
    storage = Streams(k, part_channels=starts.shape[-1])
    leaves = codes, channel_scales, None, None, transform
    return QArray(*leaves, sub1.SUB1, PER_CHANNEL, 0, 0, storage=storage, lows=lows, starts=starts)


def require_concrete(array: jax.Array, name: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"sub1 needs concrete {name}, because its size depends on their values; pack them "
            "outside jit, vmap, grad and eval_shape, and pass the QArray in"
        )
