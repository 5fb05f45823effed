"""The tiled layout that every back end reads. docs/layout.md explains it."""

import abc
import dataclasses

import jax
import jax.numpy as jnp

# Part of the pytree's leaf keys and of the FFI target names. Raise it when the layout changes.
LAYOUT_VERSION = 1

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
class Format(abc.ABC):
    """How the codes of TILE_N channels by `tile_k` inputs are packed into `tile_words` words."""

    name: str
    tile_k: int
    tile_words: int
    min_code: int
    max_code: int
    default_group_size: int

    def __repr__(self) -> str:
        return self.name

    @abc.abstractmethod
    def pack(self, codes: jax.Array) -> jax.Array:
        """Codes [..., K, N], in whole tiles -> uint32 [..., K tiles, N tiles, tile_words]."""

    @abc.abstractmethod
    def unpack(self, words: jax.Array) -> jax.Array:
        """The inverse of `pack`."""

    @abc.abstractmethod
    def unpack_channels(self, words: jax.Array, channels: jax.Array) -> jax.Array:
        """The codes [C, K] of the given channels [C] of one matrix, reading only their words."""
