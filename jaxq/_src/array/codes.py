"""Reads a QArray: as plain codes, scales and zeros, or as floats."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.storage import Codes
from jaxq._src.runtime.meshes import mesh_axes, with_auto_axes


def to_codes(qw: QArray) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Unpacks `qw`, without loss, for `from_codes(..., group_size=qw.group_size)`.

    Weights with an input transform are refused, since the codes alone would mean other weights.

    Returns:
        Codes [..., K, N], float32 scales [..., groups, N], and zeros like the scales, or None.
        The codes are int8, float8_e4m3fn for fp8, and the levels in float32 for nf4, lut4, mxfp4
        and nvfp4. sub1's scales are [..., 2, N], for the codes -1 and 1.
    """
    check_qarray(qw)
    if qw.transform is not None:
        raise ValueError(
            f"{qw!r} has an input transform, which codes and scales cannot express. Use "
            "dequantize, indexing or jaxq.concatenate, which respect it; or, for the codes that "
            "multiply the transformed input, to_codes(dataclasses.replace(qw, transform=None))"
        )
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
    return with_auto_axes(_unpack_stack, specs, jax.lax.stop_gradient(qw))


def _unpack_stack(qw: QArray) -> Codes:
    *stack, _, _ = qw.shape
    if 0 not in stack:
        return qw.storage.unpack(qw)
    # The packings' reshapes cannot infer sizes from no elements.
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[len(stack) :], leaf.dtype), qw)
    empty: Codes = jax.tree.map(
        lambda part: jnp.zeros((*stack, *part.shape), part.dtype),
        jax.eval_shape(qw.storage.unpack, one),
    )
    return empty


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
