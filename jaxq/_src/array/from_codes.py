"""`from_codes`: checks codes and scales from elsewhere, and packs them."""

import functools
import warnings

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxq._src.array.packing import pack, pack_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import shard
from jaxq._src.formats import FP8, get_format
from jaxq._src.formats.layout import PER_CHANNEL, Format, TileFormat, ceil_div, count_groups
from jaxq._src.formats.levels import E4M3, TABLE_SIZE, LookedUp
from jaxq._src.formats.recovery import distinct_values, factor_e4m3
from jaxq._src.formats.scales import E4M3_SCALES, ByteScales
from jaxq._src.runtime.checks import (
    as_array,
    as_float_array,
    check_matrix,
    is_finite_float32,
    require,
)
from jaxq._src.runtime.meshes import known_sharding, with_auto_axes

_FP8_BLOCK = 128


def from_codes(
    codes: ArrayLike,
    scales: ArrayLike,
    format: str,
    zeros: ArrayLike | None = None,
    *,
    group_size: int | None = None,
    levels: ArrayLike | None = None,
    tensor_scale: ArrayLike | None = None,
) -> QArray:
    """Packs weights that are already quantized: `(codes - zeros) * scales`.

    Args:
        codes: [..., K, N]. For integer formats, signed integers within their range. For the
            others, floats that are exactly the format's levels; or, for nf4, lut4, mxfp4 and
            nvfp4, integers from 0 to 15 that index them.
        scales: [..., groups, N], or [..., N] for one per channel, which is kept in float32. A
            group's keeps 11 significant bits, so float16 and bfloat16 scales are exact. mxfp4's
            must be powers of two, and nvfp4's e4m3 values times one float for each channel. fp8
            also takes one for each block of 128 x 128. sub1 takes one per channel, or
            [..., 2, N] for the sizes of the negative and the positive level.
        format: the name of a format, such as "int4".
        zeros: shaped like `scales`, and kept in float16. They may be fractional. Only for
            int2 to int8.
        group_size: how many inputs share a scale, as in `quantize`. It can be left out where
            the number of groups leaves no doubt.
        levels: lut4's table, [16] or [..., 16]. Float codes need none.
        tensor_scale: what nvfp4's e4m3 `scales` are multiplied by: a scalar, or one for each
            matrix or each channel.
    """
    codec = get_format(format)
    codes, scales = as_array(codes, "codes"), as_array(scales, "scales")
    if scales.dtype == jnp.uint8:
        raise TypeError(
            "scales must be floats, but are bytes; view them as the type that they hold, such as "
            "scales.view(jnp.float8_e8m0fnu) for MX formats or jnp.float8_e4m3fn for nvfp4"
        )
    scales = as_float_array(scales, "scales")
    check_matrix(codes, "codes")
    table = _table(levels, codes, codec)
    _check_codes(codes, codec, table)
    require(scales, is_finite_float32, "scales holds NaN or Inf")
    if zeros is not None:
        zeros = _checked_zeros(zeros, scales, codec)
    if scales.ndim == codes.ndim - 1:
        scales, zeros = jax.tree.map(lambda a: a[..., None, :], (scales, zeros))
    if group_size is not None:
        group_size = codec.resolve_group_size(group_size)
    if tensor_scale is not None:
        tensor_scale = _checked_tensor_scale(tensor_scale, codes.shape, codec)
    if isinstance(codec, TileFormat):
        if codec == FP8 and group_size in (None, _FP8_BLOCK):
            scales, group_size = _spread_blocks(scales, codes.shape, group_size)
        group_size = _find_group_size(codes.shape, scales.shape, codec, group_size)
        if isinstance(codec.scale_type, ByteScales):
            scales, tensor_scale = _byte_scales(scales, tensor_scale, codec, group_size)
        qw: QArray = with_auto_axes(
            lambda *arrays: pack(*arrays[:3], codec, group_size, *arrays[3:]),
            jax.P(),
            *(codes, scales, zeros, table, tensor_scale),
        )
    else:
        _check_sizes_of_levels(codes.shape, scales.shape)
        qw = pack_streams(codes, scales)
    sharding = known_sharding(codes)
    return shard(qw, sharding) if sharding is not None and any(sharding.spec) else qw


def _table(levels: ArrayLike | None, codes: jax.Array, codec: Format) -> jax.Array | None:
    if not codec.levels.has_own_table:
        if levels is not None:
            raise ValueError(f"levels must be None for {codec.name}, whose levels are fixed")
        return None
    if levels is None:
        if not jnp.issubdtype(codes.dtype, jnp.floating):
            raise ValueError(f"integer codes index {codec.name}'s table: pass it as levels=")
        with jax.ensure_compile_time_eval():
            found: jax.Array = with_auto_axes(distinct_values, jax.P(), codes)
        return found
    table, shape = as_array(levels, "levels"), (*codes.shape[:-2], TABLE_SIZE)
    if table.shape not in (shape, shape[-1:]):
        raise ValueError(f"levels has shape {table.shape}, but must have {shape[-1:]} or {shape}")
    require(table, is_finite_float32, "levels holds NaN or Inf")
    with jax.ensure_compile_time_eval():
        return jnp.broadcast_to(table.astype(jnp.float32), shape)


def _check_codes(codes: jax.Array, codec: Format, table: jax.Array | None) -> None:
    are_integers = jnp.issubdtype(codes.dtype, jnp.integer)
    if isinstance(codec.levels, LookedUp) and are_integers:
        require(codes, _are_indices, f"integer codes must be in [0, 15] for {codec.name}")
        return
    if floating := jnp.issubdtype(codec.code_dtype, jnp.floating):
        kind, values = "a floating-point", f"{codec.code_dtype} values, without NaN,"
    else:
        kind, values = "an integer", f"signed values in [{codec.min_code}, {codec.max_code}]"
    if isinstance(codec.levels, LookedUp):
        kind, values = "an integer or a floating-point", "exactly the 16 levels of their table"
    if not (jnp.issubdtype(codes.dtype, jnp.floating) if floating else are_integers):
        raise TypeError(f"codes must have {kind} dtype for {codec.name}, got {codes.dtype}")
    if not isinstance(table, jax.core.Tracer):
        message = f"codes must be {values} for {codec.name}"
        on_host = jax.device_get(table)  # Then it suits codes on any mesh.
        require(codes, lambda codes: _are_codes(codes, codec, on_host), message)


@functools.partial(jax.jit, static_argnames="codec")
def _are_codes(values: jax.Array, codec: Format, table: jax.Array | None) -> jax.Array:
    values = values.astype(jnp.float32)  # Exact near the limits, whatever the integer type.
    return ((codec.round(values, table) == values) & jnp.isfinite(values)).all()


@jax.jit
def _are_indices(codes: jax.Array) -> jax.Array:
    codes = codes.astype(jnp.float32)
    return ((codes >= 0) & (codes < TABLE_SIZE)).all()


def _checked_zeros(zeros: ArrayLike, scales: jax.Array, codec: Format) -> jax.Array:
    if not codec.allows_zeros:
        raise ValueError(f"zeros must be None for {codec.name}, which has no zero points")
    zeros = as_array(zeros, "zeros")
    if zeros.shape != scales.shape:
        raise ValueError(f"zeros must have scales' shape, {scales.shape}; got {zeros.shape}")
    require(zeros, lambda z: jnp.isfinite(z.astype(jnp.float16)), "zeros must fit float16")
    return zeros


def _checked_tensor_scale(value: ArrayLike, shape: tuple[int, ...], codec: Format) -> jax.Array:
    if not isinstance(codec, TileFormat) or codec.scale_type is not E4M3_SCALES:
        raise ValueError(f"tensor_scale must be None for {codec.name}; multiply scales by it")
    scale, (*stack, _, n) = as_array(value, "tensor_scale"), shape
    if scale.shape not in ((), tuple(stack), (*stack, n)):
        raise ValueError(
            f"tensor_scale has shape {scale.shape}, but codes of shape {shape} need a scalar, "
            f"{tuple(stack)} or {(*stack, n)}"
        )
    require(scale, is_finite_float32, "tensor_scale holds NaN or Inf")
    return scale


def _byte_scales(
    scales: jax.Array, tensor_scale: jax.Array | None, codec: TileFormat, group_size: int
) -> tuple[jax.Array, jax.Array | None]:
    """The arguments of `pack`. It would round scales that a byte cannot hold, so they raise."""

    def are_kept(scales: jax.Array) -> jax.Array:
        sizes = jnp.abs(scales)
        # e8m0's least value, which files give to groups of zeros, is subnormal and becomes 0.
        return (codec.stored_scales(scales, None, group_size) == sizes) | (sizes < 2.0**-126)

    with jax.ensure_compile_time_eval():
        scales = scales.astype(jnp.float32)
        if codec.scale_type is not E4M3_SCALES:
            what = "powers of two, within 2^134 of their channel's largest,"
        elif tensor_scale is not None:
            what = f"{E4M3.dtype} values beside a tensor_scale"
        else:
            scales, tensor_scale = with_auto_axes(factor_e4m3, jax.P(), scales)
            what = f"{E4M3.dtype} values times one float for each channel"
    require(scales, are_kept, f"scales must be {what} for {codec.name}")
    return scales, tensor_scale


def _spread_blocks(
    scales: jax.Array, shape: tuple[int, ...], group_size: int | None
) -> tuple[jax.Array, int | None]:
    """Gives every channel its block's scales, if there is one for each block."""
    *stack, k, n = shape
    if n == 1 or scales.shape != (*stack, ceil_div(k, _FP8_BLOCK), ceil_div(n, _FP8_BLOCK)):
        return scales, group_size
    return jnp.repeat(scales, _FP8_BLOCK, axis=-1)[..., :n], _FP8_BLOCK


def _check_sizes_of_levels(codes_shape: tuple[int, ...], scales_shape: tuple[int, ...]) -> None:
    *stack, _, n = codes_shape
    if scales_shape not in ((*stack, 1, n), (*stack, 2, n)):
        raise ValueError(
            f"scales has shape {scales_shape}, but sub1 codes of shape {codes_shape} need "
            f"{(*stack, n)}, or {(*stack, 2, n)} for a negative and a positive level"
        )


def _find_group_size(
    codes_shape: tuple[int, ...], scales_shape: tuple[int, ...], codec: Format, given: int | None
) -> int:
    *stack, k, n = codes_shape
    # Sizes share a shape only if it is a single group. The last wins: per channel, or the default.
    allowed = sorted(
        codec.group_sizes, key=lambda s: (s == PER_CHANNEL, s == codec.default_group_size)
    )
    sizes = {(*stack, count_groups(k, s), n): s for s in (allowed if given is None else [given])}
    if scales_shape not in sizes:
        options = ", ".join(f"{shape} for group_size={size}" for shape, size in sizes.items())
        raise ValueError(
            f"scales has shape {scales_shape}, but codes of shape {codes_shape} need {options}"
        )
    size, groups = sizes[scales_shape], scales_shape[-2]
    if given is None and groups > 1 and k % size and k % groups == 0:
        doubt = (
            f"{groups} scales for K = {k} may mean groups of {size} with a shorter last one, or "
            f"equal groups of {k // groups}, which jaxq cannot hold. Pass group_size={size} if it "
            "is the former; otherwise repeat the scales for a size that divides the groups"
        )
        warnings.warn(f"assuming groups of {size}: {doubt}", stacklevel=3)
    return size
