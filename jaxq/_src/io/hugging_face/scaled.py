"""The usual layout: a row of 4-bit or 8-bit codes for each channel, times blocks of scales."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, count_groups
from jaxq._src.formats.levels import E2M1, E4M3
from jaxq._src.io.codes import Codes, from_e8m0
from jaxq._src.io.columns import columns, nibbles_high_first, stream
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, read_scales, scale_columns
from jaxq._src.io.repack import Quantized, Reader

FLOAT8 = jnp.float8_e4m3fn, jnp.float8_e5m2
E8M0 = np.uint8, jnp.float8_e8m0fnu
# How many channels and how many inputs share a scale.
PER_TENSOR, BY_CHANNEL, MX, BLOCKS = (PER_CHANNEL,) * 2, (1, PER_CHANNEL), (1, 32), (128, 128)

_TILE_ROWS, _TILE_COLUMNS = 128, 4  # Of scales, in the order that Blackwell's kernels read them.


@dataclasses.dataclass(frozen=True)
class Scaled:
    """The names of a layer's tensors, and how they are laid out."""

    codes: str
    scales: str
    element: str  # "fp8", "int8", or e2m1 as "mxfp4" or "nvfp4"
    spans: tuple[int, int]
    factor: str | None = None  # A float for each matrix.
    multiplier: Callable[[np.ndarray], np.ndarray] | None = None  # If not the factor itself.
    high_nibble_first: bool = False
    tiled_scales: bool = False
    squeezed_blocks: bool = False  # Whether the scales of blocks may lack their axes of size 1.
    inputs_first: bool = False  # Whether codes and scales have their last two axes swapped.

    def describe(self, shards: Shards, shape: tuple[int, ...] | None = None) -> Layer:
        """`shape` is [..., N, K], from a caller that has checked codes of another shape."""
        *stack, n, k = shape or self._shape(shards)
        format = self._check_scales(shards, tuple(stack), n, k)
        parts = [self.codes, self.scales]
        if self.factor is not None:
            shards.expect(self.factor, jnp.floating, (), (1,), *_for_each_matrix(tuple(stack)))
            parts.append(self.factor)

        def open() -> Reader:
            return self._open(shards, format, math.prod(stack), n, k)

        stored = "fp8 e5m2" if shards.tensors[self.codes].dtype == jnp.float8_e5m2 else self.element
        levels = E2M1.values if format == "lut4" else None
        weights = Quantized(stored, (*stack, k, n), format, self.spans[1], open, levels)
        return Layer(weights, tuple(parts))

    def _shape(self, shards: Shards) -> tuple[int, ...]:
        dtype = {"fp8": FLOAT8, "int8": np.int8}.get(self.element, (np.uint8, np.int8))
        *stack, n, width = shards.expect(self.codes, dtype, (None,) * 2, (None,) * 3).shape
        if self.inputs_first:
            n, width = width, n
        return *stack, n, width * (2 if self.element.endswith("fp4") else 1)

    def _grid(self, n: int, k: int) -> tuple[int, int]:
        """The shape of a matrix's scales in the file."""
        rows, count = count_groups(n, self.spans[0]), count_groups(k, self.spans[1])
        if self.tiled_scales:
            return rows + -rows % _TILE_ROWS, count + -count % _TILE_COLUMNS
        return (count, rows) if self.inputs_first else (rows, count)

    def _check_scales(self, shards: Shards, stack: tuple[int, ...], n: int, k: int) -> str:
        """Returns the format that holds the codes with such scales."""
        rows, count = self._grid(n, k)
        shapes = [(*stack, rows, count)]
        if self.spans == PER_TENSOR:
            shapes = [*_for_each_matrix(stack), (), (1,)]
        elif self.spans == BY_CHANNEL:
            shapes.append((*stack, n))
        elif min(self.spans) > 1:
            shapes.append((*stack, rows, 1, count, 1))  # modelopt's
            if self.squeezed_blocks:
                shapes.append((*stack, *(size for size in (rows, count) if size > 1)))
        kinds = (np.uint8, jnp.float8_e4m3fn) if self.element == "nvfp4" else (jnp.floating, *E8M0)
        dtype = shards.expect(self.scales, kinds, *shapes).dtype
        return "lut4" if self.element == "mxfp4" and dtype not in E8M0 else self.element

    def _open(self, shards: Shards, format: str, count: int, n: int, k: int) -> Reader:
        data = shards.read_bytes(self.codes)
        data = data.reshape(count, -1, n) if self.inputs_first else data.reshape(count, n, -1)
        scales_of = self._open_scales(shards, format, count, n, k)
        factors = np.ones(1) if self.factor is None else read_scales(shards, self.factor).ravel()
        if self.factor is not None and self.multiplier is not None:
            factors = self.multiplier(factors)
            if not np.isfinite(factors).all():
                raise ValueError(f"'{printable(self.factor)}' is a divisor, and holds 0")
        factors = np.broadcast_to(factors, count)
        is_e5m2 = shards.tensors[self.codes].dtype == jnp.float8_e5m2

        def read(index: int, channels: slice) -> Codes:
            scales = scales_of(index, channels)
            if self.inputs_first:
                codes = np.ascontiguousarray(data[index, :, channels])
            else:
                codes = columns(data[index, channels])
            if self.element.endswith("fp4"):
                codes = nibbles_high_first(codes) if self.high_nibble_first else stream(codes, 4, k)
            elif is_e5m2:
                codes, powers = _as_e4m3(codes)
                scales = scales * powers
            return Codes(codes, scales, None, factors[index])

        return read

    def _open_scales(
        self, shards: Shards, format: str, count: int, n: int, k: int
    ) -> Callable[[int, slice], np.ndarray]:
        grid = shards.read(self.scales).reshape(-1, *self._grid(n, k))
        if self.tiled_scales:
            grid = _untile(grid)[..., : count_groups(k, self.spans[1])]
        elif self.inputs_first:
            grid = grid.mT
        grid = np.broadcast_to(grid, (count, *grid.shape[1:]))
        span = n if self.spans[0] == PER_CHANNEL else self.spans[0]

        def scales_of(index: int, channels: slice) -> np.ndarray:
            rows = grid[index, channels if span == 1 else np.arange(n)[channels] // span]
            if format != "nvfp4" and rows.dtype not in E8M0:
                return scale_columns(rows, self.scales)
            data = columns(rows.view(np.uint8))
            if (data | 128 if format == "nvfp4" else data).max() == 255:
                raise ValueError(f"'{printable(self.scales)}' holds a scale that is NaN")
            return data if format.endswith("fp4") else from_e8m0(data)

        return scales_of


def _for_each_matrix(stack: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [stack, (*stack, 1), (*stack, 1, 1)]


def _untile(grid: np.ndarray) -> np.ndarray:
    count, rows, width = grid.shape
    tiles = grid.reshape(count, rows // _TILE_ROWS, ceil_div(width, _TILE_COLUMNS), 32, 4, 4)
    return tiles.transpose(0, 1, 4, 3, 2, 5).reshape(grid.shape)


def _as_e4m3(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """e5m2 codes -> e4m3 codes, and for each channel a power of two that restores them.

    Only codes below 2^-14 of their channel's largest can be rounded.
    """
    exponents = (codes & 127).max(axis=0) >> 2
    if exponents.max() == 31:
        raise ValueError("its codes hold NaN or Inf")
    powers = np.ldexp(np.float32(1), np.arange(31) - 23)  # They move each exponent to 2^8.
    values = np.arange(256, dtype=np.uint8).view(jnp.float8_e5m2).astype(np.float32)
    table = (values / powers[:, None]).astype(E4M3.dtype).view(np.uint8)
    return table.take(codes + exponents * np.uint16(256)), powers[exponents]
