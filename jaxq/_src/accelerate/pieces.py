"""Cuts a large kernel into pieces for a device to work on, and joins the results on the host."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.layout import TILE_N, ceil_div
from jaxq._src.ops.contraction import Folding

# The search for scales takes a few float32 copies of a piece, of 134 MB each.
PIECE_WEIGHTS = 2**25


class Piece(NamedTuple):
    matrix_index: tuple[int, ...]
    channels: slice
    weights: Any  # [K, channels], on the host or wherever the kernel is


def cut(kernel: Any, folding: Folding, whole_matrices: bool = False) -> Iterator[Piece]:
    """Each matrix in turn, in runs of channels of at most about PIECE_WEIGHTS."""
    if isinstance(kernel, jax.Array) and _is_on_host(kernel):
        kernel = np.asarray(kernel)  # NumPy slices and transposes without copying.
    *batch, k, n = folding.folded_shape
    count = 1 if whole_matrices else ceil_div(k * n, PIECE_WEIGHTS)
    width = ceil_div(n, count * TILE_N) * TILE_N
    for layer in np.ndindex(kernel.shape[: -len(folding.shape)]):
        one = (kernel[layer] if layer else kernel).reshape(folding.split_shape)
        matrices = one.transpose(folding.batch + folding.inputs + folding.outputs)
        matrices = matrices.reshape(*batch, k, n)
        for index in np.ndindex(*batch):
            for start in range(0, n, width):
                channels = slice(start, min(start + width, n))
                yield Piece(layer + index, channels, matrices[*index, :, channels])


def join_channels(runs: Sequence[QArray]) -> QArray:
    """One matrix from runs of its channels with NumPy leaves. All but the last are whole tiles."""
    if len(runs) == 1:
        return runs[0]
    axes = {"codes": -2, "channel_scales": -1, "group_scales": -1, "zeros": -1}
    leaves: dict[str, Any] = {
        name: np.concatenate([getattr(run, name) for run in runs], axis)
        for name, axis in axes.items()
        if getattr(runs[-1], name) is not None
    }
    return dataclasses.replace(runs[-1], **leaves)


def join_matrices(matrices: Sequence[QArray], stack_shape: tuple[int, ...]) -> QArray:
    """`jaxq.stack` for NumPy leaves."""

    def stack(*leaves: Any) -> Any:
        shape = max(leaf.shape for leaf in leaves)  # sub1's streams differ in length.
        stacked = np.zeros((len(leaves), *shape), leaves[0].dtype)
        for row, leaf in zip(stacked, leaves, strict=True):
            row[..., : leaf.shape[-1]] = leaf
        return stacked.reshape(stack_shape + shape)

    joined: QArray = jax.tree.map(stack, *matrices)
    return joined


def _is_on_host(array: jax.Array) -> bool:
    is_offloaded = "host" in (array.sharding.memory_kind or "")
    return is_offloaded or all(device.platform == "cpu" for device in array.devices())
