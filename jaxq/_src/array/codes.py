"""Conversion between QArrays and plain arrays of codes, scales and zeros."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array.packing import pack, pack_streams
from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.sharding import shard
from jaxq._src.array.storage import Codes
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import GROUP_SIZES, Format, TileFormat, count_groups
from jaxq._src.runtime.checks import (
    as_array,
    as_float_array,
    check_matrix,
    is_finite_float32,
    require,
)
from jaxq._src.runtime.meshes import known_sharding, mesh_axes, with_auto_axes


def from_codes(
    codes: ArrayLike, scales: ArrayLike, format: str, zeros: ArrayLike | None = None
) -> QArray:
    """Packs weights that are already quantized: `(codes - zeros) * scales`.

    Args:
        codes: signed integers [..., K, N] within the format's range. For fp8, float8_e4m3fn
            without NaN, or other floats that hold such values exactly.
        scales: [..., groups, N], or [..., N] for one per channel. The number of groups gives the
            group size. Per-channel scales are kept in float32; a group's keeps 11 significant
            bits, so float16 and bfloat16 scales are exact. For sub1, one per channel, or
            [..., 2, N] for the sizes of the negative and the positive level.
        format: the name of a format, such as "int4".
        zeros: shaped like `scales`, and kept in float16. They may be fractional. Only for
            int8, int4 and int2.
    """
    codec = get_format(format)
    codes, scales = as_array(codes, "codes"), as_float_array(scales, "scales")
    _check_codes(codes, codec)
    require(scales, is_finite_float32, "scales holds NaN or Inf")
    if zeros is not None:
        if not codec.allows_zeros:
            raise ValueError(f"zeros must be None for {codec.name}, which has no zero points")
        zeros = as_array(zeros, "zeros")
        if zeros.shape != scales.shape:
            raise ValueError(f"zeros must have scales' shape, {scales.shape}; got {zeros.shape}")
        require(zeros, lambda z: jnp.isfinite(z.astype(jnp.float16)), "zeros must fit float16")
    if scales.ndim == codes.ndim - 1:
        scales, zeros = jax.tree.map(lambda a: a[..., None, :], (scales, zeros))
    if not isinstance(codec, TileFormat):
        _check_levels(codes.shape, scales.shape)
        qw: QArray = pack_streams(codes, scales)
    else:
        group_size = _infer_group_size(codes.shape, scales.shape)
        packer = functools.partial(pack, codec=codec, group_size=group_size)
        qw = with_auto_axes(packer, jax.P(), codes, scales, zeros)
    sharding = known_sharding(codes)
    return shard(qw, sharding) if sharding is not None and any(sharding.spec) else qw


def to_codes(qw: QArray) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Unpacks `qw` into the arguments of `from_codes`, without loss.

    Returns:
        Codes [..., K, N] in int8 (float8_e4m3fn for fp8), float32 scales [..., groups, N], and
        zeros like the scales, or None. If `qw` has an input transform, these multiply the
        transformed input. sub1's scales are [..., 2, N], for the codes -1 and 1.
    """
    check_qarray(qw)
    unpacked: Codes = _unpack(qw)
    return unpacked


def dequantize(qw: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The float matrix [..., K, N] that `qw` stands for."""
    check_qarray(qw)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {jnp.dtype(dtype)}")
    weights: jax.Array = _dequantize(qw, jnp.dtype(dtype))
    return weights


def dequantize_channels(qw: QArray, channels: jax.Array) -> jax.Array:
    """`dequantize(qw).T[channels]`, reading only those channels: an embedding look-up.

    Indices out of range are clamped.
    """
    check_qarray(qw)
    of_channels = mesh_axes(jax.typeof(channels).sharding.spec, channels.ndim)
    return with_auto_axes(_look_up, jax.P(*of_channels, None), jax.lax.stop_gradient(qw), channels)


def _look_up(qw: QArray, channels: jax.Array) -> jax.Array:
    k, n = qw.shape
    flat = jnp.clip(channels.reshape(-1).astype(jnp.int32), 0, n - 1)
    return _weights(qw, qw.storage.unpack_channels(qw, flat)).T.reshape(*channels.shape, k)


@jax.jit
def _unpack(qw: QArray) -> Codes:
    spec = _explicit_spec(qw)
    *stack, _, n = mesh_axes(spec, qw.ndim)
    per_group = jax.P(*stack, None, n)
    specs = spec, per_group, None if qw.zeros is None else per_group
    return with_auto_axes(qw.storage.unpack, specs, jax.lax.stop_gradient(qw))


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(qw: QArray, dtype: DTypeLike) -> jax.Array:
    weights = with_auto_axes(lambda qw: _weights(qw, _unpack(qw)), _explicit_spec(qw), qw)
    return weights.astype(dtype)


def _explicit_spec(qw: QArray) -> jax.P:
    return qw._logical_spec(jax.typeof(qw.codes).sharding.spec)


def _weights(qw: QArray, unpacked: Codes) -> jax.Array:
    """float32 [..., K, channels], from some or all of the unpacked channels of `qw`."""
    weights = qw.storage.weights(qw, unpacked)
    return weights if qw.transform is None else qw.transform.undo(weights.mT).mT


def _check_codes(codes: jax.Array, codec: Format) -> None:
    check_matrix(codes, "codes")
    if floating := jnp.issubdtype(codec.code_dtype, jnp.floating):
        kind = "a floating-point"
        values = f"{codec.code_dtype} values, without NaN,"
    else:
        kind = "an integer"
        values = f"signed values in [{codec.min_code}, {codec.max_code}]"
    if not jnp.issubdtype(codes.dtype, jnp.floating if floating else jnp.integer):
        raise TypeError(f"codes must have {kind} dtype for {codec.name}, got {codes.dtype}")
    require(codes, lambda c: _are_codes(c, codec), f"codes must be {values} for {codec.name}")


@functools.partial(jax.jit, static_argnames="codec")
def _are_codes(values: jax.Array, codec: Format) -> jax.Array:
    values = values.astype(jnp.float32)  # Exact near the limits, whatever the integer type.
    return (codec.round(values) == values).all()


def _check_levels(codes_shape: tuple[int, ...], scales_shape: tuple[int, ...]) -> None:
    *stack, _, n = codes_shape
    if scales_shape not in ((*stack, 1, n), (*stack, 2, n)):
        raise ValueError(
            f"scales has shape {scales_shape}, but sub1 codes of shape {codes_shape} need "
            f"{(*stack, n)}, or {(*stack, 2, n)} for a negative and a positive level"
        )


def _infer_group_size(codes_shape: tuple[int, ...], scales_shape: tuple[int, ...]) -> int:
    *stack, k, n = codes_shape
    # Later sizes win, so that a single group counts as per channel.
    sizes = {(*stack, count_groups(k, size), n): size for size in GROUP_SIZES}
    if scales_shape not in sizes:
        options = ", ".join(f"{shape} for group_size={size}" for shape, size in sizes.items())
        raise ValueError(
            f"scales has shape {scales_shape}, but codes of shape {codes_shape} need {options}"
        )
    return sizes[scales_shape]
