"""Rounds float weights to a format."""

import functools
import warnings

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxq._src.array.packing import pack, pack_streams, require_concrete
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import leaf_specs, shard
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import GROUP_SIZES, PER_CHANNEL, Format, TileFormat, pad_axis
from jaxq._src.formats.scales import join_scales, round_to_half, split_scales
from jaxq._src.formats.sub1 import SUB1
from jaxq._src.formats.ternary import TERNARY
from jaxq._src.quantize.search import nearest_codes, search_asymmetric, search_symmetric
from jaxq._src.runtime.checks import as_float_array, check_matrix, is_finite_float32, require
from jaxq._src.runtime.meshes import MeshAxes, constrain, count_shards, known_sharding, mesh_axes


def quantize(
    w: ArrayLike, format: str, *, group_size: int | None = None, symmetric: bool = True
) -> QArray:
    """Quantizes a matrix, or a stack of them.

    The result is sharded as `w` is, if `shard` allows that split. It holds what one device would
    have made, except where the order of a sum decides between two equally good scales.

    Args:
        w: floats [..., K, N], as Flax stores a kernel. NaN and Inf are refused. Under `jit`,
            where they cannot be seen, they make their channel's outputs NaN.
        format: "int8", "fp8", "int4", "int2", "ternary" or "sub1". The last three ruin weights
            that were not trained or calibrated for them. sub1 needs a concrete `w`.
        group_size: how many inputs share a scale: 32, 64, 128, or -1 for all of them. The
            default is -1 for 8-bit formats and 128 for the others. sub1 has only -1.
        symmetric: if False, each group also gets a zero point. Only for int8, int4 and int2.
    """
    w, codec, group_size = check_arguments(w, format, group_size, symmetric)
    qw = round_weights(w, codec, group_size, bool(symmetric))
    warn_if_too_dense(qw)
    return qw


def check_arguments(
    w: ArrayLike, format: str, group_size: int | None, symmetric: bool
) -> tuple[jax.Array, Format, int]:
    """Raises unless they suit `quantize`. Gives the array, the format and the group size."""
    codec = get_format(format)
    group_size = resolve_group_size(codec, group_size)
    check_symmetric(codec, symmetric)
    w = as_float_array(w, "w")
    check_matrix(w, "w")
    require(w, is_finite_float32, "w holds NaN or Inf, or values too large for float32")
    return w, codec, group_size


def round_weights(w: jax.Array, codec: Format, group_size: int, symmetric: bool) -> QArray:
    """`quantize` for arguments that are known to be valid, without its warning."""
    sharding = known_sharding(w)
    if isinstance(codec, TileFormat):
        if sharding is None or not any(sharding.spec):
            qw: QArray = _quantize_stack(w, codec, group_size, symmetric)
        else:
            qw = _quantize_shards(w, codec, group_size, symmetric, sharding)
        return qw
    require_concrete(w, "weights")
    with jax.ensure_compile_time_eval():
        qw = pack_streams(*round_to_extremes(w))
        return qw if sharding is None else shard(qw, sharding)


def compare_with_ternary(qw: QArray) -> str | None:
    """Both sizes in words, if `qw` is sub1 and ternary would be no larger."""
    if qw.codec != SUB1:
        return None
    ternary = jax.eval_shape(
        lambda w: round_weights(w, TERNARY, TERNARY.default_group_size, True),
        jax.ShapeDtypeStruct(qw.shape, jnp.float32),
    )
    if qw.nbytes < ternary.nbytes:
        return None
    return " but ".join(
        f"{a.nbytes} bytes ({a.bits_per_weight:.2f} bits a weight) in {a.format}"
        for a in (qw, ternary)
    )


def warn_if_too_dense(qw: QArray) -> None:
    if sizes := compare_with_ternary(qw):
        warnings.warn(
            f"these weights take {sizes}; sub1 is smaller only where over about 70% of them "
            "round to zero, and channels are long",
            stacklevel=3,
        )


def resolve_group_size(codec: Format, group_size: int | None) -> int:
    if group_size is None:
        return codec.default_group_size
    if group_size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64, 128 or -1 (per channel); got {group_size!r}")
    if group_size not in codec.group_sizes:
        raise ValueError(f"group_size must be -1 for {codec.name}, which has no groups")
    return int(group_size)


def check_symmetric(codec: Format, symmetric: bool) -> None:
    if not symmetric and not codec.allows_zeros:
        raise ValueError(f"symmetric must be True for {codec.name}, which has no zero points")


@jax.jit
def round_to_extremes(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """QMoE's grid: 0 and each channel's extremes. Gives the arguments of `pack_streams`."""
    w = w.astype(jnp.float32)
    low, high = w.min(axis=-2, keepdims=True, initial=0), w.max(axis=-2, keepdims=True, initial=0)
    codes = (w > high / 2).astype(jnp.int8) - (w < low / 2).astype(jnp.int8)
    return codes, jnp.where(low == high, 1, jnp.concatenate([-low, high], axis=-2))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize_shards(
    w: jax.Array, codec: TileFormat, group_size: int, symmetric: bool, sharding: NamedSharding
) -> QArray:
    """Each device quantizes whole channels, so a split of K becomes one of N for a while."""
    mesh = sharding.mesh
    whole = jax.ShapeDtypeStruct(w.shape, w.dtype)
    abstract = _quantize_stack.eval_shape(whole, codec, group_size, symmetric)
    *stack, inputs, channels = mesh_axes(sharding.spec, w.ndim)
    if abstract._blocks[1] % count_shards(channels + inputs, mesh) == 0:
        channels += inputs
    leaf_specs(abstract, sharding.spec, mesh)  # Refuses a bad split.
    by_channels = jax.P(*stack, None, channels)
    qw = jax.shard_map(
        lambda own: _quantize_stack(own, codec, group_size, symmetric, channels),
        mesh=mesh,
        in_specs=by_channels,
        out_specs=leaf_specs(abstract, by_channels),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(constrain(w, sharding.update(spec=by_channels)))
    return shard(qw, sharding)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize_stack(
    w: jax.Array, codec: TileFormat, group_size: int, symmetric: bool, split_over: MeshAxes = ()
) -> QArray:
    options = codec, group_size, symmetric, split_over
    if w.ndim == 2:
        return _quantize_matrix(jax.lax.stop_gradient(w), *options)
    # One matrix at a time, so that the search's temporaries stay small.
    qw: QArray = jax.lax.map(lambda inner: _quantize_stack(inner, *options), w)
    return qw


def _quantize_matrix(
    w: jax.Array, codec: TileFormat, group_size: int, symmetric: bool, split_over: MeshAxes = ()
) -> QArray:
    k, n = w.shape
    length = k if group_size == PER_CHANNEL else group_size
    groups = pad_axis(w, 0, length).reshape(-1, length, n).astype(jnp.float32)

    if symmetric:
        scales, zeros = search_symmetric(groups, codec, split_over), None
    else:
        scales, zeros = search_asymmetric(groups, codec, split_over)
        zeros = round_to_half(zeros).astype(jnp.float32)
    scales = jnp.where(jnp.isfinite(groups).all(axis=1), scales, jnp.nan)

    # Choose the codes for the scales as they will be stored.
    scales = join_scales(*split_scales(scales, zeros, codec, group_size))
    codes = nearest_codes(groups, scales, zeros, codec).reshape(-1, n)[:k]
    qw: QArray = pack(codes, scales, zeros, codec, group_size)
    return qw
