"""Joins QArrays without rounding them again."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray, check_qarray


def stack(arrays: Sequence[QArray]) -> QArray:
    """Joins QArrays of one shape and format along a new first axis, for a scan or for experts.

    sub1's streams are padded to the longest.
    """
    arrays = _alike(arrays, "stack", axis=None)
    padded = arrays[0].storage.stackable(arrays)
    stacked: QArray = jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)
    return stacked


def concatenate(arrays: Sequence[QArray], axis: int = -1) -> QArray:
    """Joins QArrays of one format along N, as for fused projections, or along a stack's axis.

    Every weight keeps its value. Along N, the arrays must have the same input transform, and in
    lut4 the same table.
    """
    arrays = _alike(arrays, "concatenate", axis)
    first = arrays[0]
    axis %= first.ndim
    if axis < first.ndim - 2:
        padded = first.storage.stackable(arrays)
        joined: QArray = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *padded)
        return joined
    if axis == first.ndim - 2:
        raise ValueError(
            "QArrays cannot be concatenated along K, because each has its own scales for a "
            "channel; add their products instead: x1 @ qw1 + x2 @ qw2"
        )
    for index, qw in enumerate(arrays):
        if not _known_equal((qw.transform, qw.levels), (first.transform, first.levels)):
            raise ValueError(
                f"arrays[{index}] and arrays[0] must have the same input transform and table of "
                "levels, which under jit cannot be seen; concatenate their products instead"
            )
    return first.storage.join_channels(arrays)


def _alike(arrays: Sequence[QArray], verb: str, axis: int | None) -> list[QArray]:
    """Raises unless they differ at most in their values, and in the size of `axis`."""
    arrays = list(arrays)
    if not arrays:
        raise ValueError(f"arrays is empty; {verb} needs at least one QArray")

    def kind(qw: QArray) -> tuple[Any, ...]:
        shape = list(qw.shape)
        if axis is not None:
            if not -qw.ndim <= axis < qw.ndim:
                raise ValueError(f"axis {axis} is out of bounds for {qw!r}")
            shape[axis] = -1
        return shape, qw.format, qw.group_size, jax.tree.structure((qw.zeros, qw.transform))

    for index, qw in enumerate(arrays):
        check_qarray(qw, f"arrays[{index}]")
        if kind(qw) != kind(arrays[0]):
            shape = "shape" if axis is None else f"shape but for axis {axis}"
            raise ValueError(
                f"arrays[{index}] is {qw!r} but arrays[0] is {arrays[0]!r}; {verb} needs one "
                f"{shape}, format, group size and kind of input transform"
            )
    return arrays


def _known_equal(tree: Any, other: Any) -> bool:
    def equal(a: Any, b: Any) -> bool:
        is_traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
        return a is b or (not is_traced and np.array_equal(a, b))

    return jax.tree.all(jax.tree.map(equal, tree, other))
