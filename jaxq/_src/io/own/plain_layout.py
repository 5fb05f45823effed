"""A QArray as the plain arrays that jaxq's files hold. docs/files.md specifies them."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxq._src.array.packing import from_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.array.storage import Leaves
from jaxq._src.array.transform import ExtendedTransform, InputTransform
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import (
    PER_CHANNEL,
    TILE_N,
    TileFormat,
    count_groups,
)
from jaxq._src.formats.levels import TABLE_SIZE
from jaxq._src.formats.scales import HALF_HEADROOM
from jaxq._src.io.codes import holds_nan
from jaxq._src.io.own.plain_codes import count_bytes, to_bytes, to_tiles
from jaxq._src.io.streams import join_streams, split_streams
from jaxq._src.quantize.rounding import check_symmetric

Parts = dict[str, np.ndarray]

# What version 1 of the files can hold, with groups of 32 inputs or more.
_FIRST_FORMATS = "int8", "fp8", "int4", "int2", "ternary", "sub1"
_LARGEST_SCALE_BYTE = {"mxfp4": 135, "nvfp4": 126}  # 2^8 and 448
# The arrays of an input transform, and those of them that version 1 cannot hold.
_LATER_STEPS = "factors", "mixing", "reordering"
_STEPS = "permutation", "signs", *_LATER_STEPS


@dataclasses.dataclass(frozen=True)
class Record:
    """What a file says about a QArray, besides its arrays."""

    format: str
    shape: tuple[int, ...]
    group_size: int
    zeros: bool = False
    permutation: bool = False
    signs: bool = False
    hadamard_block: int | None = None  # None if there is no input transform.
    factors: bool = False
    mixing: bool = False
    reordering: bool = False

    @classmethod
    def of(cls, qw: QArray) -> Self:
        record = cls(qw.format, qw.shape, qw.group_size, qw.zeros is not None)
        if (transform := qw.transform) is None:
            return record
        steps: dict[str, Any] = {
            name: getattr(transform, name, None) is not None for name in _STEPS
        }
        return dataclasses.replace(record, hadamard_block=transform.hadamard_block, **steps)

    @property
    def is_extended(self) -> bool:
        return any(getattr(self, name) for name in _LATER_STEPS)

    @property
    def version(self) -> int:
        """The first version of the files that can hold it."""
        is_later = self.format not in _FIRST_FORMATS or self.group_size == 16 or self.is_extended
        return 2 if is_later else 1

    def check(self) -> None:
        """For fields that came from a file."""
        codec = get_format(self.format)
        if len(self.shape) < 2 or not all(type(n) is int and 0 < n < 2**31 for n in self.shape):
            raise ValueError(f"its shape must be [..., K, N] and not empty, got {self.shape}")
        if type(self.group_size) is not int:
            raise ValueError(f"group_size must be an integer, got {self.group_size!r}")
        codec.resolve_group_size(self.group_size)
        check_symmetric(codec, not self.zeros)
        block, k = self.hadamard_block, self.shape[-2]
        if block is None and not any(getattr(self, name) for name in _STEPS):
            return
        if type(block) is not int or block < 1 or block.bit_count() != 1 or k % block:
            raise ValueError(f"hadamard_block must be a power of two that divides {k}: {block!r}")

    def parts(self) -> Leaves:
        """The dtype and shape of each array. -1 stands for any length."""
        *stack, k, n = self.shape
        per_channel, per_group = (*stack, n), (*stack, count_groups(k, self.group_size), n)
        parts: Leaves = {"channel_scales": (np.float32, per_channel)}
        if isinstance(codec := get_format(self.format), TileFormat):
            parts["codes"] = np.uint8, (*stack, count_bytes(codec, k), n)
            if self.group_size != PER_CHANNEL:
                parts["group_scales"] = codec.scale_type.dtype, per_group
        else:
            parts["codes"] = np.uint16, (-1,)
            parts["offsets"] = np.int32, (*stack, n + 1)
            parts["lows"] = np.float32, per_channel
        if codec.levels.has_own_table:
            parts["levels"] = np.float32, (*stack, TABLE_SIZE)
        if self.zeros:
            parts["zeros"] = np.float16, per_group
        steps = ExtendedTransform(hadamard_block=self.hadamard_block or 1).expected_leaves(k)
        for name, (dtype, shape) in steps.items():
            if getattr(self, name):
                parts[name] = dtype, (*stack, *shape)
        return parts


def to_parts(qw: QArray) -> Parts:
    """`qw` has NumPy leaves. Raises ValueError if `from_parts` would refuse the result."""
    k, n = qw.shape[-2:]
    parts: dict[str, Any] = {"channel_scales": qw.channel_scales}
    if not isinstance(qw.codec, TileFormat):
        codes, starts = np.asarray(qw.codes), np.asarray(qw.starts)
        parts["codes"], parts["offsets"] = join_streams(codes, starts, k)
        parts["lows"] = qw.lows
    else:
        parts["codes"] = to_bytes(np.asarray(qw.codes), qw.codec, k, n)
    for name in ("group_scales", "zeros"):
        if (padded := getattr(qw, name)) is not None:
            parts[name] = padded[..., :n]
    if qw.levels is not None:
        parts["levels"] = qw.levels
    for name in _STEPS:
        if (values := getattr(qw.transform, name, None)) is not None:
            parts[name] = values
    _check_values(parts, qw.format)
    return parts


def from_parts(record: Record, parts: Parts) -> QArray:
    """`parts` have the record's dtypes and shapes. Raises ValueError at an invalid value."""
    _check_values(parts, record.format)
    codec, (k, n) = get_format(record.format), record.shape[-2:]

    def copy(name: str, multiple: int = 1) -> Any:
        if name not in parts:
            return None
        widths = [(0, 0)] * (parts[name].ndim - 1) + [(0, -n % multiple)]
        return jax.device_put(np.pad(parts[name], widths))

    transform = None
    if record.hadamard_block is not None:
        kind = ExtendedTransform if record.is_extended else InputTransform
        steps = {name: copy(name) for name in _STEPS if name in parts}
        transform = kind(hadamard_block=record.hadamard_block, **steps)
    if not isinstance(codec, TileFormat):
        codes, starts = jax.device_put(split_streams(parts["codes"], parts["offsets"], k))
        levels = {name: copy(name) for name in ("channel_scales", "lows")}
        return from_streams(codes=codes, starts=starts, k=k, transform=transform, **levels)
    return QArray(
        codes=jax.device_put(to_tiles(parts["codes"], codec, k)),
        levels=copy("levels"),
        channel_scales=copy("channel_scales"),
        group_scales=copy("group_scales", TILE_N),
        zeros=copy("zeros", TILE_N),
        transform=transform,
        codec=codec,
        group_size=record.group_size,
        k_padding=-k % codec.tile_k,
        n_padding=-n % TILE_N,
    )


def _check_values(parts: Parts, format: str) -> None:
    for name, values in parts.items():
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError(f"its {name} hold NaN or Inf")
    if format == "ternary" and parts["codes"].max() >= 3**5:
        raise ValueError("its codes are out of range: five ternary digits make at most 242")
    if format == "fp8" and holds_nan(parts["codes"]):
        raise ValueError("its codes are out of range: they hold NaN")
    if format in _LARGEST_SCALE_BYTE and parts["group_scales"].max() > _LARGEST_SCALE_BYTE[format]:
        raise ValueError(f"its group_scales are out of range: above {_LARGEST_SCALE_BYTE[format]}")
    if "levels" in parts:
        peaks = np.abs(parts["levels"]).max(axis=-1)
        if ((peaks > 128) | ((peaks < 0.5) & (peaks > 0))).any():
            raise ValueError("its levels are out of range: the largest must be from 1/2 to 128")
    if "zeros" in parts and "group_scales" in parts:
        reach = (128 + np.abs(parts["zeros"], dtype=np.float32)) * np.abs(parts["group_scales"])
        if reach.max() * HALF_HEADROOM > np.finfo(np.float16).max:
            raise ValueError("its group_scales are too large for its zeros")
    _check_transform(parts)


def _check_transform(parts: Parts) -> None:
    if "signs" in parts and (np.abs(parts["signs"]) != 1).any():
        raise ValueError("its signs are not all 1 or -1")
    for name in ("permutation", "reordering"):
        order = parts.get(name)
        if order is not None and (np.sort(order) != np.arange(order.shape[-1])).any():
            raise ValueError(f"its {name} does not hold each input once")
    if "factors" in parts and not parts["factors"].all():
        raise ValueError("its factors hold 0")
    if "mixing" in parts:
        mixing = parts["mixing"].astype(np.float32)
        if (mixing @ mixing.mT != mixing.shape[-1] * np.eye(mixing.shape[-1])).any():
            raise ValueError("its mixing is not a Hadamard matrix")
