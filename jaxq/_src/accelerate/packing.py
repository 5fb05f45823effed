"""Quantizes a kernel, wherever it is and however large, and places the result."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.pieces import each_matrix
from jaxq._src.array.codes import dequantize, dequantize_channels
from jaxq._src.array.qarray import QArray
from jaxq._src.array.sharding import shard
from jaxq._src.formats import get_format
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize import pieces
from jaxq._src.quantize.rotation import check_rotatable, rotate_weights, with_rotation
from jaxq._src.quantize.rounding import round_from_host, round_weights, warn_if_too_dense
from jaxq._src.quantize.rules import Scheme
from jaxq._src.runtime.checks import as_float_array, is_finite_float32, require
from jaxq._src.runtime.meshes import constrain, known_sharding, with_auto_axes

Destination = Any  # A jax.Device, a Mesh, or None to leave each array where it is.


def check_destination(device: Destination) -> None:
    if device is not None and not isinstance(device, jax.Device | Mesh):
        raise TypeError(f"device must be a jax.Device, a Mesh or None, got {device!r}")


def find_sharding(array: Any, device: Destination, spec: jax.P | None = None) -> Sharding | None:
    """Where a float array would go, given its annotation. None stands for the default device."""
    if isinstance(device, Mesh):
        return NamedSharding(device, jax.P() if spec is None else spec)
    if device is not None:
        single: Sharding = make_single_device_sharding(device)
        return single
    if (own := known_sharding(array)) is not None:
        return own
    if isinstance(array, jax.core.Tracer):
        mesh = jax.sharding.get_abstract_mesh()
        fits = spec is not None and set(jax.tree.leaves(tuple(spec))) <= set(mesh.auto_axes)
        return NamedSharding(mesh, spec) if spec is not None and fits and any(spec) else None
    is_committed = isinstance(array, jax.Array) and array.committed
    return array.sharding if is_committed else None


def pack_kernel(
    kernel: Any, folding: Folding, scheme: Scheme, name: str, sharding: Sharding | None = None
) -> PackedKernel:
    """Quantizes an array, or gives the abstract result for a ShapeDtypeStruct.

    `sharding` is over the kernel's own axes, and by default the kernel's. `name` is for errors.
    """
    packed = pack_kernel_quietly(kernel, folding, scheme, name, sharding)
    warn_if_too_dense(packed.matrix)
    return packed


def pack_kernel_quietly(
    kernel: Any,
    folding: Folding,
    scheme: Scheme,
    name: str,
    sharding: Sharding | None = None,
    gains: Any = None,
) -> PackedKernel:
    """`gains` [*stack, *batch, K] are those of the norm before each matrix."""
    sharding = sharding or find_sharding(kernel, None)
    if scheme.rotate:
        check_rotatable(folding.folded_shape[-2], name)
        gains = None
    if isinstance(kernel, jax.ShapeDtypeStruct):
        plain = jax.ShapeDtypeStruct(kernel.shape, kernel.dtype)
        matrix = jax.eval_shape(lambda array: _round(array, folding, scheme, name), plain)
    elif isinstance(kernel, jax.core.Tracer) or (_is_split(kernel) and kernel.sharding == sharding):
        matrix = _round(kernel, folding, scheme, name, gains)
    else:
        with jax.core.eval_context():
            matrix = _round_in_pieces(kernel, folding, scheme, name, _replicated(sharding), gains)
    dtype = jax.dtypes.canonicalize_dtype(kernel.dtype)
    return place(PackedKernel(matrix, folding, dtype, scheme.activations), sharding, name)


def place(kernel: PackedKernel, sharding: Sharding | None, name: str) -> PackedKernel:
    """Puts `kernel` where `sharding` would put the float kernel, as far as its format allows."""
    qw = kernel.matrix
    if isinstance(sharding, NamedSharding):
        spec = kernel.folding.fold_spec(sharding.spec, kernel.ndim)
        try:
            qw = shard(qw, sharding.update(spec=spec))
        except ValueError as error:
            warnings.warn(f"{name} is replicated, not sharded: {error}", stacklevel=2)
            qw = shard(qw, sharding.update(spec=jax.P()))
    elif not isinstance(qw.codes, jax.ShapeDtypeStruct | jax.core.Tracer):
        with jax.core.eval_context():
            qw = jax.device_put(qw, sharding)
    return dataclasses.replace(kernel, matrix=qw)


def rounding_error(original: Any, packed: PackedKernel) -> float | None:
    """The relative L2 error of the packed weights, or None if they are abstract."""
    leaves = jax.tree.leaves((original, packed))
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return None
    qw, home = packed.matrix, _replicated(find_sharding(packed.matrix.codes, None))
    norms = []
    with jax.core.eval_context():
        if original.size <= pieces.PIECE_WEIGHTS:
            original, qw = jax.device_put((original, qw), home)
            norms.append(
                _norms_of_matrices(packed.folding.fold(original), qw.storage.at_common_size(qw))
            )
        else:
            for index, weights in each_matrix(original, packed.folding):
                matrix = jax.device_put(qw[index], home)
                matrix = matrix.storage.at_common_size(matrix)
                for run in pieces.channel_runs(*weights.shape):
                    piece = jax.device_put(weights[:, run], home)
                    # Waiting keeps the host from queueing every piece at once.
                    norms.append(jax.block_until_ready(_norms_of_run(piece, matrix, run.start)))
        scaled = [(float(peak) * float(a), float(peak) * float(b)) for peak, a, b in norms]
    error, size = (math.hypot(*column) for column in zip(*scaled, strict=True))
    return error / size if size else 0.0


def _round_in_pieces(
    kernel: Any, folding: Folding, scheme: Scheme, name: str, device: Sharding | None, gains: Any
) -> QArray:
    if kernel.size <= pieces.PIECE_WEIGHTS:
        return _round(jax.device_put(kernel, device), folding, scheme, name, gains)

    def fetch(part: Any) -> jax.Array:
        return _finite(as_float_array(jax.device_put(part, device), "the kernel"), name)

    # Joining them on the device would hold a stack's result twice.
    matrices = [
        round_on_host(w, scheme, fetch, None if gains is None else gains[index])
        for index, w in each_matrix(kernel, folding)
    ]
    stack_shape = kernel.shape[: -len(folding.shape)] + folding.sizes(folding.batch)
    return pieces.join_matrices(matrices, stack_shape)


def round_on_host(
    w: Any, scheme: Scheme, fetch: Callable[[Any], jax.Array], gains: Any = None
) -> QArray:
    """`round_from_host` in a scheme, with its rotation."""
    options = get_format(scheme.format), scheme.group_size, scheme.symmetric
    if scheme.rotate:
        return with_rotation(round_from_host(w, *options, lambda run: rotate_weights(fetch(run))))
    return round_from_host(w, *options, fetch, gains)


def _finite(kernel: jax.Array, name: str) -> jax.Array:
    require(kernel, is_finite_float32, f"{name} holds NaN or Inf, or values too large for float32")
    return kernel


def _round(
    kernel: jax.Array, folding: Folding, scheme: Scheme, name: str, gains: Any = None
) -> QArray:
    kernel = _finite(kernel, name)
    if not _is_split(kernel):  # Folded first, so that all matrices of a shape share one program.
        return _round_matrices(folding.fold(kernel), scheme, gains)
    sharding: Any = known_sharding(kernel)
    sharding = sharding.update(spec=folding.fold_spec(sharding.spec, kernel.ndim))
    matrices = constrain(with_auto_axes(folding.fold, sharding.spec, kernel), sharding)
    try:
        return _round_matrices(matrices, scheme, gains)
    except ValueError:  # The format cannot be split there, of which `place` warns.
        return _round_matrices(constrain(matrices, sharding.update(spec=jax.P())), scheme, gains)


def _round_matrices(matrices: jax.Array, scheme: Scheme, gains: Any) -> QArray:
    matrices = as_float_array(matrices, "the kernel")
    options = get_format(scheme.format), scheme.group_size, scheme.symmetric
    if not scheme.rotate:
        return round_weights(matrices, *options, gains)
    sharding = known_sharding(matrices)
    if sharding is None:
        return with_rotation(round_weights(rotate_weights(matrices), *options))
    rotated = constrain(with_auto_axes(rotate_weights, sharding.spec, matrices), sharding)
    return with_rotation(round_weights(rotated, *options))


def _is_split(array: Any) -> bool:
    sharding = known_sharding(array)
    return sharding is not None and any(sharding.spec)


def _replicated(sharding: Sharding | None) -> Sharding | None:
    return sharding.update(spec=jax.P()) if isinstance(sharding, NamedSharding) else sharding


@jax.jit
def _norms_of_matrices(weights: jax.Array, qw: QArray) -> tuple[jax.Array, ...]:
    return _norms(weights, dequantize(qw))


@jax.jit
def _norms_of_run(weights: jax.Array, qw: QArray, start: jax.Array) -> tuple[jax.Array, ...]:
    return _norms(weights, dequantize_channels(qw, start + jnp.arange(weights.shape[1])).T)


def _norms(exact: jax.Array, rounded: jax.Array) -> tuple[jax.Array, ...]:
    """A unit that keeps the squares in range, and in it the norms of the error and the weights."""
    exact = exact.astype(jnp.float32)
    peak = jnp.abs(exact).max()
    unit = jnp.where(peak == 0, 1, peak)
    return unit, jnp.linalg.norm((rounded - exact) / unit), jnp.linalg.norm(exact / unit)
