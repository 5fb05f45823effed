"""The tiled layout that every back end reads. docs/layout.md explains it."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

TILE_N = 16
PER_CHANNEL = -1
GROUP_SIZES = (32, 64, 128, PER_CHANNEL)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_groups(k: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(k, group_size)


def pad_axis(array: jax.Array, axis: int, multiple: int) -> jax.Array:
    """Appends zeros to `axis` until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths)


@dataclasses.dataclass(frozen=True, repr=False)
class Format:
    """The codes that weights are rounded to, and the options that go with them."""

    name: str
    min_code: int
    max_code: int
    default_group_size: int
    activations: tuple[str, ...]  # The quantized activations that it can be multiplied by.

    code_dtype: ClassVar[np.dtype] = np.dtype(np.int8)
    allows_zeros: ClassVar[bool] = True
    group_sizes: ClassVar[tuple[int, ...]] = GROUP_SIZES

    def __repr__(self) -> str:
        return self.name

    def round(self, values: jax.Array) -> jax.Array:
        """The nearest codes to float32 values, as float32."""
        return jnp.clip(jnp.round(values), self.min_code, self.max_code)

    @property
    def is_coarse(self) -> bool:
        """Whether it has four levels or fewer."""
        return self.max_code - self.min_code < 4


@dataclasses.dataclass(frozen=True, repr=False)
class TileFormat(Format, abc.ABC):
    """How the codes of TILE_N channels by `tile_k` inputs are packed into `tile_words` words."""

    tile_k: int
    tile_words: int

    # Whether a scale that all of a channel's groups share keeps its full float32 precision.
    keeps_shared_scales: ClassVar[bool] = False

    @property
    def peak_codes(self) -> np.ndarray:
        """Where the search for a symmetric scale tries to put a group's largest weight."""
        return self.min_code + np.linspace(-1, 1, 17, dtype=np.float32)

    @property
    def range_steps(self) -> np.ndarray:
        """Into how many steps the search for a scale and a zero tries to cut a group's range."""
        return self.max_code - self.min_code + np.linspace(-0.5, 1.5, 17, dtype=np.float32)

    @abc.abstractmethod
    def pack(self, codes: jax.Array) -> jax.Array:
        """Codes [..., K, N], in whole tiles -> uint32 [..., K tiles, N tiles, tile_words]."""

    @abc.abstractmethod
    def unpack(self, words: jax.Array) -> jax.Array:
        """The inverse of `pack`."""

    @abc.abstractmethod
    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        """The codes [C, K] of the given channels [C] of one matrix, reading only their words."""
