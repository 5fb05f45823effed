"""A QArray as the plain arrays that jaxq's files hold. docs/files.md specifies them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.packing import from_streams
from jaxq._src.array.qarray import QArray
from jaxq._src.array.storage import Leaves
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats import get_format
from jaxq._src.formats.layout import (
    PER_CHANNEL,
    TILE_N,
    TileFormat,
    ceil_div,
    count_groups,
    pad_axis,
)
from jaxq._src.formats.scales import HALF_HEADROOM
from jaxq._src.io.streams import join_streams, split_streams
from jaxq._src.quantize.rounding import check_symmetric

Parts = dict[str, np.ndarray]

# A byte is a number of this base and this many digits, the first input's least significant.
_DIGITS = {"int8": (256, 1), "fp8": (256, 1), "int4": (16, 2), "int2": (4, 4), "ternary": (3, 5)}
_BYTES_AT_ONCE = 2**23  # Of a matrix's tiles. Converting them takes several copies.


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

    @classmethod
    def of(cls, qw: QArray) -> Self:
        record = cls(qw.format, qw.shape, qw.group_size, qw.zeros is not None)
        if (transform := qw.transform) is None:
            return record
        return dataclasses.replace(
            record,
            permutation=transform.permutation is not None,
            signs=transform.signs is not None,
            hadamard_block=transform.hadamard_block,
        )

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
        if block is None and not (self.permutation or self.signs):
            return
        if type(block) is not int or block < 1 or block.bit_count() != 1 or k % block:
            raise ValueError(f"hadamard_block must be a power of two that divides {k}: {block!r}")

    def parts(self) -> Leaves:
        """The dtype and shape of each array. -1 stands for any length."""
        *stack, k, n = self.shape
        per_channel, per_group = (*stack, n), (*stack, count_groups(k, self.group_size), n)
        parts: Leaves = {"channel_scales": (np.float32, per_channel)}
        if self.format in _DIGITS:
            parts["codes"] = np.uint8, (*stack, ceil_div(k, _DIGITS[self.format][1]), n)
        else:
            parts["codes"] = np.uint16, (-1,)
            parts["offsets"] = np.int32, (*stack, n + 1)
            parts["lows"] = np.float32, per_channel
        if self.group_size != PER_CHANNEL:
            parts["group_scales"] = np.float16, per_group
        if self.zeros:
            parts["zeros"] = np.float16, per_group
        if self.permutation:
            parts["permutation"] = np.int32, (*stack, k)
        if self.signs:
            parts["signs"] = np.int8, (*stack, k)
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
        parts["codes"] = _to_bytes_in_runs(np.asarray(qw.codes), qw.codec, k, n)
    for name in ("group_scales", "zeros"):
        if (padded := getattr(qw, name)) is not None:
            parts[name] = padded[..., :n]
    for name in ("permutation", "signs"):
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
        transform = InputTransform(copy("permutation"), copy("signs"), record.hadamard_block)
    if not isinstance(codec, TileFormat):
        codes, starts = jax.device_put(split_streams(parts["codes"], parts["offsets"], k))
        levels = {name: copy(name) for name in ("channel_scales", "lows")}
        return from_streams(codes=codes, starts=starts, k=k, transform=transform, **levels)
    return QArray(
        # Waiting keeps one tensor's temporaries alive at a time, and ends the use of the file.
        codes=_to_tiles(parts["codes"], codec, k).block_until_ready(),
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
    if format == "fp8" and (parts["codes"] & 127).max() == 127:
        raise ValueError("its codes are out of range: they hold NaN")
    if "zeros" in parts and "group_scales" in parts:
        reach = (128 + np.abs(parts["zeros"], dtype=np.float32)) * np.abs(parts["group_scales"])
        if reach.max() * HALF_HEADROOM > np.finfo(np.float16).max:
            raise ValueError("its group_scales are too large for its zeros")
    if "signs" in parts and (np.abs(parts["signs"]) != 1).any():
        raise ValueError("its signs are not all 1 or -1")
    order = parts.get("permutation")
    if order is not None and (np.sort(order) != np.arange(order.shape[-1])).any():
        raise ValueError("its permutation does not hold each input once")


def _to_bytes_in_runs(tiles: np.ndarray, codec: TileFormat, k: int, n: int) -> np.ndarray:
    stack, count = tiles.shape[:-3], tiles.shape[-2]
    step = ceil_div(count, ceil_div(tiles.nbytes // math.prod(stack), _BYTES_AT_ONCE))
    data = np.empty((*stack, ceil_div(k, _DIGITS[codec.name][1]), n), np.uint8)
    for first in range(0, count, step):
        run = data[..., first * TILE_N : (first + step) * TILE_N]
        run[...] = _to_bytes(tiles[..., first : first + step, :], codec, k, run.shape[-1])
    return data


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _to_bytes(tiles: jax.Array, codec: TileFormat, k: int, n: int) -> jax.Array:
    base, count = _DIGITS[codec.name]

    def convert(matrix: jax.Array) -> jax.Array:
        codes = codec.unpack(matrix)[:k, :n].view(jnp.uint8)
        digits = codes + 1 if base == 3 else codes & (base - 1)
        digits = pad_axis(digits, 0, count).reshape(-1, count, n)
        return (digits * _place_values(base, count)).sum(axis=1, dtype=jnp.uint8)

    return _each_matrix(convert, tiles, 3)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_tiles(data: jax.Array, codec: TileFormat, k: int) -> jax.Array:
    base, count = _DIGITS[codec.name]

    def convert(matrix: jax.Array) -> jax.Array:
        digits = matrix[:, None] // _place_values(base, count)
        digits = digits.reshape(-1, matrix.shape[-1])[:k]
        if base == 3:
            codes = (digits % 3).view(jnp.int8) - 1
        else:
            unused_bits = 8 - 8 // count
            codes = (digits << unused_bits).view(jnp.int8) >> unused_bits
        codes = pad_axis(pad_axis(codes, 0, codec.tile_k), 1, TILE_N)
        return codec.pack(codes.view(codec.code_dtype))

    return _each_matrix(convert, data, 2)


def _place_values(base: int, count: int) -> np.ndarray:
    return (base ** np.arange(count)).astype(np.uint8).reshape(1, count, 1)


def _each_matrix(
    convert: Callable[[jax.Array], jax.Array], array: jax.Array, axes: int
) -> jax.Array:
    """One at a time, so that a stack's temporaries are those of one matrix."""
    if not (stack := array.shape[:-axes]):
        return convert(array)
    matrices = array.reshape(math.prod(stack), *array.shape[-axes:])
    results: jax.Array = jax.lax.map(convert, matrices)
    return results.reshape(*stack, *results.shape[1:])
