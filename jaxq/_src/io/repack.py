"""Turns another program's quantized tensor into a QArray, a run of channels at a time."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.array.transform import ExtendedTransform, InputTransform
from jaxq._src.formats import FP8, get_tile_format
from jaxq._src.formats.layout import GROUP_SIZES, PER_CHANNEL, TILE_N, count_groups
from jaxq._src.formats.scales import E4M3_SCALES
from jaxq._src.io.codes import ROUNDED_BLOCK, Codes, holds_nan, round_to_int8, to_floats
from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.scales import split_scales, to_half
from jaxq._src.io.tiles import aligned_zeros, empty_tiles, for_each_run, put_tiles

# Decodes some channels of the matrix at an index into the flattened stack. Threads share it.
Reader = Callable[[int, slice], Codes]


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix or a stack in a file, whose sizes have been checked against the file's."""

    stored: str  # What its writer calls the type.
    shape: tuple[int, ...]  # [..., K, N]
    format: str  # The one that holds its codes.
    block: int  # The inputs that share a scale, or PER_CHANNEL.
    open: Callable[[], Reader]  # The reader holds on to the file's pages.
    levels: np.ndarray | None = None  # float32 [16], for lut4.
    blocks: np.ndarray | None = None  # Each input's block, unless they are in order.
    transform: InputTransform | None = None  # With NumPy leaves, for one matrix.

    @property
    def group_size(self) -> int | None:
        """The one that can hold its scales. Without one, its weights are rounded to int8."""
        if self.blocks is not None and (np.sort(self.blocks) != self._ordered_blocks).any():
            return None
        if self.block in GROUP_SIZES:
            return self.block
        if self.block >= self.shape[-2]:
            return PER_CHANNEL
        return max((n for n in GROUP_SIZES if n > 0 and self.block % n == 0), default=None)

    def load(self) -> QArray:
        if (group_size := self.group_size) is None:
            return self._rounded().load()
        if self.blocks is not None:
            return self._sorted(np.argsort(self.blocks, kind="stable").astype(np.int32)).load()
        return _repack(self, group_size)

    def floats(self) -> np.ndarray:
        """float32 [..., K, N], without the transform."""
        *stack, k, n = self.shape
        read = self._open_as_floats()
        with np.errstate(all="ignore"):
            weights = np.stack([read(index, slice(0, n)) for index in range(math.prod(stack))])
        if not np.isfinite(weights).all():
            raise ValueError("a scale is NaN or Inf")
        return weights.reshape(*stack, k, n)

    @property
    def _ordered_blocks(self) -> np.ndarray:
        k = self.shape[-2]
        return np.arange(k) // (k if self.block == PER_CHANNEL else self.block)

    def _open_as_floats(self) -> Callable[[int, slice], np.ndarray]:
        read, codec = self.open(), get_tile_format(self.format)
        blocks = self._ordered_blocks if self.blocks is None else self.blocks
        return lambda *run: to_floats(read(*run), codec, self.levels, blocks)

    def _rounded(self) -> "Quantized":
        read = self._open_as_floats()

        def rounded(index: int, channels: slice) -> Codes:
            return round_to_int8(read(index, channels))

        return Quantized(
            self.stored,
            self.shape,
            "int8",
            ROUNDED_BLOCK,
            lambda: rounded,
            transform=self.transform,
        )

    def _sorted(self, order: Any) -> "Quantized":
        read = self.open()

        def in_order(index: int, channels: slice) -> Codes:
            run = read(index, channels)
            return run._replace(codes=run.codes.take(order, axis=0))

        transform = InputTransform(order)
        if self.transform is not None:
            transform = ExtendedTransform(**vars(self.transform) | {"reordering": order})
        return dataclasses.replace(self, open=lambda: in_order, blocks=None, transform=transform)


def integer_format(bits: int) -> str:
    """The narrowest format that holds such codes."""
    return {1: "int2", 7: "int8"}.get(bits, f"int{bits}")


def _repack(tensor: Quantized, group_size: int) -> QArray:
    *stack, k, n = tensor.shape
    codec, count, read = get_tile_format(tensor.format), math.prod(stack), tensor.open()
    per_group = count, count_groups(k, group_size), n + -n % TILE_N
    leaves: dict[str, Any] = {
        "codes": empty_tiles(codec, count, k, n),
        "channel_scales": np.empty((count, n), np.float32),
        "group_scales": None,
    }
    if group_size != PER_CHANNEL:
        leaves["group_scales"] = aligned_zeros(per_group, codec.scale_type.dtype)

    def put(index: int, channels: slice) -> None:
        run = read(index, channels)
        if group_size not in (tensor.block, PER_CHANNEL):
            blocks = np.arange(per_group[1]) * group_size // tensor.block
            zeros = None if run.zeros is None else run.zeros[blocks]
            run = run._replace(scales=run.scales[blocks], zeros=zeros)
        codes = run.codes.view(np.uint8)
        if codec is FP8 and holds_nan(codes):
            raise ValueError("its codes hold NaN")
        if codec.scale_type is E4M3_SCALES and run.scales.max() > 127:
            codes = codes ^ (run.scales >> 4 & 8).repeat(group_size, axis=0)[:k]
        put_tiles(codec.packing, codes, leaves["codes"][index], channels)
        leaves["channel_scales"][index, channels], groups = split_scales(run, codec, group_size)
        if groups is not None:
            leaves["group_scales"][index, :, channels] = groups
        if run.zeros is not None:
            if "zeros" not in leaves:  # If two threads get here, the first one's array stays.
                leaves.setdefault("zeros", aligned_zeros(per_group, np.dtype(np.float16)))
            leaves["zeros"][index, :, channels] = to_half(run.zeros)

    for_each_run(count, k, n, put)
    leaves.setdefault("zeros", None)
    leaves = jax.tree.map(lambda leaf: leaf.reshape(*stack, *leaf.shape[1:]), leaves)
    leaves |= jax.tree.map(
        lambda shared: np.broadcast_to(shared, (*stack, *shared.shape)).copy(),
        {"transform": tensor.transform, "levels": tensor.levels},
    )
    return QArray(
        **jax.device_put(leaves),
        codec=codec,
        group_size=group_size,
        k_padding=-k % codec.tile_k,
        n_padding=-n % TILE_N,
    )


@contextlib.contextmanager
def decoding(path: Path, name: str) -> Iterator[None]:
    """Names the file and tensor in a ValueError. NaN and Inf are left for `load` to refuse."""
    try:
        with np.errstate(all="ignore"):
            yield
    except BadFileError:
        raise
    except ValueError as error:
        raise BadFileError(path, f"tensor '{printable(name)}': {error}") from None


def notice(path: Path, message: str) -> Callable[[], None]:
    """A function that warns the first time it is called."""
    return functools.cache(lambda: warnings.warn(f"{printable(path)}: {message}", stacklevel=2))
