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
from jaxq._src.formats.floats import exponent_of, power_of_two
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat, pad_axis
from jaxq._src.formats.levels import E2M1_SIGN, TABLE_SIZE
from jaxq._src.formats.scales import ByteScales


@functools.partial(jax.jit, static_argnames=("codec", "group_size"))
def pack(
    codes: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None,
    codec: TileFormat,
    group_size: int,
    levels: jax.Array | None = None,
    tensor_scale: jax.Array | None = None,
) -> QArray:
    """`from_codes` for arguments that are known to be valid. It rounds scales to their type."""
    *stack, k, n = codes.shape
    scales = scales.astype(jnp.float32)
    if jnp.issubdtype(codes.dtype, jnp.floating):
        # A traced NaN cannot be refused, and kernels do not decode one. It spoils the scales.
        spoiled = jnp.isnan(codes)
        scales = jnp.where(spoiled.any(axis=-2, keepdims=True), jnp.nan, scales)
        codes = jnp.where(spoiled, jnp.zeros_like(codes), codes)
    if levels is not None:
        levels = jnp.broadcast_to(levels.astype(jnp.float32), (*stack, TABLE_SIZE))
    fields = codec.levels.encode(codes, levels)
    if levels is not None:
        levels, scales = _in_kernels_range(levels, scales)
    if isinstance(codec.scale_type, ByteScales):
        is_negative = jnp.repeat(scales < 0, group_size, axis=-2)[..., :k, :]
        fields = jnp.where(is_negative, fields ^ E2M1_SIGN, fields)
    channel_scales, group_scales = codec.split_scales(scales, zeros, group_size)
    if tensor_scale is not None:
        missing = range(tensor_scale.ndim, channel_scales.ndim)
        channel_scales *= jnp.expand_dims(tensor_scale.astype(jnp.float32), missing)
    return QArray(
        codes=codec.packing.pack(pad_axis(pad_axis(fields, -2, codec.tile_k), -1, TILE_N)),
        channel_scales=channel_scales,
        group_scales=None if group_scales is None else pad_axis(group_scales, -1, TILE_N),
        zeros=None if zeros is None else pad_axis(zeros.astype(jnp.float16), -1, TILE_N),
        transform=None,
        codec=codec,
        group_size=group_size,
        k_padding=-k % codec.tile_k,
        n_padding=-n % TILE_N,
        levels=levels,
    )


def _in_kernels_range(table: jax.Array, scales: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Moves a power of two into the scales, unless the largest level suits 16-bit floats."""
    peak = jnp.abs(table).max(axis=-1, keepdims=True)
    suits = (peak == 0) | ((peak >= 0.5) & (peak <= 128))
    exponent = jnp.where(suits, 0, jnp.minimum(exponent_of(peak), 126))
    return table * power_of_two(-exponent), scales * power_of_two(exponent)[..., None]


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
