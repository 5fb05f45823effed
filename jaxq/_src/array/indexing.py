"""Indexes and reshapes a QArray as NumPy would the float array, wherever K stays whole."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.storage import Channels, Fields, Q

_ALL = slice(None)


def spell_out(key: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], Any, Any]:
    """An index's entries for the stack's axes, with any None among them, and for the last two."""
    entries = list(key) if isinstance(key, tuple) else [key]
    gaps = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"{key!r} is too many indices for the shape {shape}")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [_ALL] * missing
    *stack, rows, columns = entries
    if rows is None or columns is None:
        raise IndexError("a new axis must come before the two of the matrix, as in qw[None]")
    return tuple(stack), rows, columns


def index(qw: Q, stack: tuple[Any, ...], inputs: Any, channels: Any) -> Q:
    *stack_shape, k, n = qw.shape
    if not _takes_all(inputs, k):
        raise IndexError(
            f"{qw!r} cannot be indexed along K, because codes are packed and scaled along it. "
            "Index the stack's axes, or channels as in qw[..., a:b]; for rows, index "
            "jaxq.dequantize(qw)"
        )
    has_points = any(entry is not None and not isinstance(entry, slice) for entry in stack)
    if has_points and not isinstance(channels, slice):
        raise IndexError(
            "NumPy would pair the indices of the stack with those of the channels, and move them "
            "in front of K; index in two steps, as in qw[i][..., channels]"
        )
    sizes = iter(stack_shape)
    entries = tuple(
        entry if entry is None else _checked_entry(entry, next(sizes)) for entry in stack
    )
    if any(entry is not _ALL for entry in entries):
        is_traced = any(isinstance(entry, jax.core.Tracer) for entry in entries)
        qw = jax.tree.map(lambda leaf: (jnp.asarray(leaf) if is_traced else leaf)[entries], qw)
    if _takes_all(channels, n):
        return qw
    return qw.storage.take_channels(qw, _as_channels(channels, qw))


def reshape(qw: Q, shape: tuple[int, ...]) -> Q:
    *stack, k, n = qw.shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple(math.prod(qw.shape) // known if size == -1 else size for size in shape)
    if shape[-2:] != (k, n) or math.prod(shape[:-2]) != math.prod(stack):
        raise ValueError(
            f"{qw!r} cannot be reshaped to {shape}: only the stack's axes can change, as in "
            f"qw.reshape(-1, {k}, {n}). Reshape x or the product instead, or jaxq.dequantize(qw)"
        )
    reshaped: Q = jax.tree.map(lambda leaf: leaf.reshape(shape[:-2] + leaf.shape[len(stack) :]), qw)
    return reshaped


def _takes_all(entry: Any, size: int) -> bool:
    return isinstance(entry, slice) and range(size)[entry] == range(size)


def _checked_entry(entry: Any, size: int) -> Any:
    """A slice or integers. Unlike JAX, it refuses those that it can see to be out of range."""
    if isinstance(entry, slice):
        return _ALL if _takes_all(entry, size) else entry
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(entry))
    indices = jnp.asarray(entry) if is_traced else np.asarray(entry)
    if indices.dtype == bool and indices.shape == (size,) and not is_traced:
        return np.flatnonzero(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise IndexError(
            f"an index must be a slice, integers or a concrete mask of length {size}; got {entry!r}"
        )
    if is_traced:
        return indices
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return indices if indices.ndim else operator.index(indices)


def _as_channels(entry: Any, qw: Fields) -> Channels:
    n = qw.shape[-1]
    channels: Channels
    if isinstance(entry, slice):
        channels = range(n)[entry]
    else:
        indices = _checked_entry(entry, n)
        if np.ndim(indices) != 1:
            raise IndexError(
                f"the channels of {qw!r} must stay one axis, so index them with a slice or a "
                "vector: qw[..., i : i + 1] is one channel"
            )
        indices = indices.astype(np.int32)
        channels = (indices + n * (indices < 0)).clip(0, n - 1).astype(np.int32)
    if len(channels) == 0:
        raise IndexError(f"{entry!r} selects no channel of {qw!r}, and a QArray needs at least one")
    return channels
