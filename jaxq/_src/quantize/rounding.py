"""Rounds float weights to a format."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxq._src.array.packing import pack_streams, require_concrete
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import laid_out_for, leaf_specs, shard
from jaxq._src.formats import TERNARY, get_format
from jaxq._src.formats.layout import Format, TileFormat
from jaxq._src.formats.sub1 import SUB1
from jaxq._src.quantize.pieces import Rounding, join_matrices
from jaxq._src.runtime.checks import as_float_array, check_matrix, is_finite_float32, require
from jaxq._src.runtime.meshes import (
    MeshAxes,
    constrain,
    count_shards,
    known_sharding,
    mesh_axes,
    with_auto_axes,
)


def quantize(
    w: ArrayLike, format: str, *, group_size: int | None = None, symmetric: bool = True
) -> QArray:
    """Quantizes a matrix, or a stack of them.

    The result is sharded as `w` is, if `shard` allows that split. It holds what one device would
    have made, except where the order of a sum decides between two equally good scales.

    Args:
        w: floats [..., K, N], as Flax stores a kernel. NaN and Inf are refused. Under `jit`,
            where they cannot be seen, they make their channel's outputs NaN.
        format: "int8", "int6", "int5", "int4", "int3", "fp8", "nf4", "lut4" (16 levels fitted to
            each matrix), "mxfp4", "nvfp4", "int2", "ternary" or "sub1". The last three ruin weights
            that were not trained or calibrated for them. sub1 needs a concrete `w`.
        group_size: how many inputs share a scale: 16, 32, 64, 128, or -1 for all of them. The
            default is -1 for 8-bit formats, 64 for nf4, 32 for lut4 and mxfp4, 16 for nvfp4 and
            128 for the others. sub1 has only -1, which mxfp4 and nvfp4 lack.
        symmetric: if False, each group also gets a zero point. Only for int2 to int8.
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
    group_size = codec.resolve_group_size(group_size)
    check_symmetric(codec, symmetric)
    w = as_float_array(w, "w")
    check_matrix(w, "w")
    require(w, is_finite_float32, "w holds NaN or Inf, or values too large for float32")
    return w, codec, group_size


def round_weights(
    w: jax.Array, codec: Format, group_size: int, symmetric: bool, gains: Any = None
) -> QArray:
    """`quantize` for arguments that are known to be valid, without its warning.

    `gains` [..., K] are those of a norm before each matrix, and say which inputs are large.
    """
    sharding = known_sharding(w)
    if isinstance(codec, TileFormat):
        rounding = Rounding(codec, group_size, symmetric)
        if sharding is None or not any(sharding.spec):
            qw: QArray = _quantize_whole(w, rounding, gains)
        else:
            qw = _quantize_shards(w, rounding, sharding, gains)
        return qw
    require_concrete(w, "weights")
    with jax.ensure_compile_time_eval():
        qw = pack_streams(*round_to_extremes(w))
        return qw if sharding is None else shard(qw, sharding)


def round_from_host(
    w: Any,
    codec: Format,
    group_size: int,
    symmetric: bool,
    fetch: Callable[[Any], jax.Array],
    gains: Any = None,
) -> QArray:
    """`round_weights` for weights that need not fit a device. The result has NumPy leaves.

    `w` [..., K, N] is only indexed, and `fetch` puts each part that is taken on a device.
    """

    def round_matrix(matrix: Any, own_gains: Any) -> QArray:
        if isinstance(codec, TileFormat):
            return Rounding(codec, group_size, symmetric).from_host(matrix, fetch, own_gains)
        qw: QArray = jax.device_get(pack_streams(*round_to_extremes(fetch(matrix))))
        return qw

    if not (stack := w.shape[:-2]):
        return round_matrix(w, gains)
    matrices = [round_matrix(w[i], None if gains is None else gains[i]) for i in np.ndindex(stack)]
    return join_matrices(matrices, stack)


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


@functools.partial(jax.jit, static_argnums=1)
def _quantize_whole(w: jax.Array, rounding: Rounding, gains: jax.Array | None = None) -> QArray:
    w, gains = jax.lax.stop_gradient((w, gains))
    return _each_matrix(w, rounding.table_for(w), gains, rounding)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize_shards(
    w: jax.Array, rounding: Rounding, sharding: NamedSharding, gains: jax.Array | None
) -> QArray:
    """Each device quantizes whole channels, so a split of K becomes one of N for a while."""
    (w, gains), mesh = jax.lax.stop_gradient((w, gains)), sharding.mesh
    abstract = _quantize_whole.eval_shape(jax.ShapeDtypeStruct(w.shape, w.dtype), rounding)
    *stack, inputs, channels = mesh_axes(sharding.spec, w.ndim)
    if abstract._blocks[1] % count_shards(channels + inputs, mesh) == 0:
        channels += inputs
    leaf_specs(laid_out_for(abstract, sharding), sharding.spec, mesh)  # Refuses a bad split.
    by_channels = jax.P(*stack, None, channels)
    specs = leaf_specs(abstract, by_channels)
    table = None if specs.levels is None else with_auto_axes(rounding.table_for, specs.levels, w)
    of_gains = None if gains is None else jax.P(*stack, None)
    if gains is not None:
        gains = constrain(gains, sharding.update(spec=of_gains))
    qw = jax.shard_map(
        functools.partial(_each_matrix, rounding=rounding, split_over=channels),
        mesh=mesh,
        in_specs=(by_channels, specs.levels, of_gains),
        out_specs=specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(constrain(w, sharding.update(spec=by_channels)), table, gains)
    return shard(qw, sharding)


def _each_matrix(
    w: jax.Array,
    table: jax.Array | None,
    gains: jax.Array | None,
    rounding: Rounding,
    split_over: MeshAxes = (),
) -> QArray:
    if w.ndim == 2:
        return rounding.on_device(w, table, gains, split_over)
    # One matrix at a time, so that the search's temporaries stay small.
    quantize_one = functools.partial(_each_matrix, rounding=rounding, split_over=split_over)
    qw: QArray = jax.lax.map(lambda one: quantize_one(*one), (w, table, gains))
    return qw
