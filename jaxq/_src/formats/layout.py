"""What a format is, and the tiled layout that every back end reads."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.levels import Levels, Search
from jaxq._src.formats.scales import HalfScales, ScaleType

TILE_N = 16
PER_CHANNEL = -1
GROUP_SIZES = (16, 32, 64, 128, PER_CHANNEL)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_groups(k: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(k, group_size)


def pad_axis(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Appends zeros to `axis` until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths)


class Packing(abc.ABC):
    """How the fields of TILE_N channels by `tile_k` inputs lie in a tile of `tile_words` words.

    A field is an int8 of which the low `bits` bits count. Unpacking extends their sign.
    """

    bits: int
    tile_k: int

    @property
    def tile_words(self) -> int:
        return self.bits * TILE_N * self.tile_k // 32

    @abc.abstractmethod
    def pack(self, fields: jax.Array) -> jax.Array:
        """[..., K, N], in whole tiles -> uint32 [..., K tiles, N tiles, tile_words]."""

    @abc.abstractmethod
    def unpack(self, words: jax.Array) -> jax.Array:
        """The inverse of `pack`."""

    @abc.abstractmethod
    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        """The fields [C, K] of the given channels [C] of one matrix, reading only their words."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Format:
    """The codes that weights are rounded to, and the options that go with them."""

    name: str
    levels: Levels
    default_group_size: int
    activations: tuple[str, ...]  # The quantized activations that it can be multiplied by.

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return (PER_CHANNEL,)

    @property
    def allows_zeros(self) -> bool:
        return self.levels.allows_zeros

    @property
    def code_dtype(self) -> np.dtype:
        return self.levels.dtype

    @property
    def min_code(self) -> float:
        return self.levels.low

    @property
    def max_code(self) -> float:
        return self.levels.high

    @property
    def is_coarse(self) -> bool:
        """Whether it has four levels or fewer."""
        return self.levels.count <= 4

    def round(self, values: jax.Array, table: jax.Array | None = None) -> jax.Array:
        """The nearest codes to float32 values, as float32. lut4 needs the matrix's `table`."""
        return self.levels.round(values, table)

    def resolve_group_size(self, group_size: int | None) -> int:
        if group_size is None:
            return self.default_group_size
        if group_size in self.group_sizes:
            return int(group_size)
        if self.group_sizes == (PER_CHANNEL,) and group_size in GROUP_SIZES:
            raise ValueError(f"group_size must be -1 for {self.name}, which has no groups")
        *most, last = ("-1 (per channel)" if n == PER_CHANNEL else str(n) for n in self.group_sizes)
        sizes = f"{', '.join(most)} or {last}" if most else last
        raise ValueError(f"group_size must be {sizes} for {self.name}; got {group_size!r}")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TileFormat(Format):
    packing: Packing
    scale_type: ScaleType = dataclasses.field(default_factory=HalfScales)
    tuned: Search | None = None  # Where the levels' own search would not find the best scales.

    @property
    def group_sizes(self) -> tuple[int, ...]:
        # A channel's own scale is a float32, which would make a format of byte scales another.
        return GROUP_SIZES if isinstance(self.scale_type, HalfScales) else GROUP_SIZES[:-1]

    @property
    def search(self) -> Search:
        return self.tuned or self.levels.search

    @property
    def tile_k(self) -> int:
        return self.packing.tile_k

    @property
    def tile_words(self) -> int:
        return self.packing.tile_words

    def pack(self, codes: jax.Array) -> jax.Array:
        """Codes [..., K, N], in whole tiles -> uint32 [..., K tiles, N tiles, tile_words]."""
        return self.packing.pack(self.levels.encode(codes, None))

    def unpack(self, words: jax.Array, table: jax.Array | None = None) -> jax.Array:
        return self.levels.decode(self.packing.unpack(words), table)

    def split_scales(
        self, scales: jax.Array, zeros: jax.Array | None, group_size: int
    ) -> tuple[jax.Array, jax.Array | None]:
        """float32 [..., groups, N] -> a QArray's channel scales, and its group scales or None."""
        if group_size == PER_CHANNEL:
            return scales[..., 0, :], None
        return self.scale_type.split(scales, zeros)

    def join_scales(self, channel_scales: jax.Array, group_scales: jax.Array | None) -> jax.Array:
        """The inverse of `split_scales`."""
        scales = channel_scales[..., None, :]
        return scales if group_scales is None else scales * self.scale_type.decode(group_scales)

    def stored_scales(
        self, scales: jax.Array, zeros: jax.Array | None, group_size: int
    ) -> jax.Array:
        """The scales as a QArray will round them."""
        return self.join_scales(*self.split_scales(scales, zeros, group_size))
