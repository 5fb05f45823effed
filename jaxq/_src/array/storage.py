"""What a QArray is made of, and what each way of storing its codes must be able to do."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxq._src.array.transform import InputTransform
from jaxq._src.formats.layout import Format

Codes = tuple[jax.Array, jax.Array, jax.Array | None]  # Plain codes, scales and zeros.
Leaves = dict[str, tuple[DTypeLike, tuple[int, ...]]]  # The dtype and shape of each field.
Channels = range | np.ndarray | jax.Array  # Indices [C] into N, all within it.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fields:
    """A QArray without its methods. Every leaf starts with the axes of the stack."""

    codes: jax.Array  # Tiles: uint32 [..., K tiles, N tiles, words]. Streams: uint16 [..., L].
    channel_scales: jax.Array  # float32 [..., N]
    group_scales: jax.Array | None  # [..., groups, padded N]; None if per channel
    zeros: jax.Array | None  # float16 [..., groups, padded N]; None if symmetric
    transform: InputTransform | None
    codec: Format
    group_size: int
    # Padding rather than sizes, because scan and shard_map slice only the leaves.
    k_padding: int
    n_padding: int

    _: dataclasses.KW_ONLY
    storage: "Storage"
    levels: jax.Array | None = None  # float32 [..., 16], in a format whose matrices have their own
    # Streams alone have these. A weight is 0, its channel's low level, or its channel's scale.
    lows: jax.Array | None = None  # float32 [..., N]
    starts: jax.Array | None = None  # int32 [..., N]: where each channel's codes begin

    @property
    def shape(self) -> tuple[int, ...]:
        return self.storage.shape(self)


Q = TypeVar("Q", bound=Fields)


class Storage(abc.ABC):
    """How the fields hold the weights: as tiles, or as streams. It holds no arrays itself."""

    matrix_axes: ClassVar[int]  # Those of `codes` that are not the stack's.
    channel_step: ClassVar[int]  # A shard holds a multiple of so many channels.
    dequantizes_to_half: ClassVar[bool]  # Whether the dequantize handler writes float16.

    @abc.abstractmethod
    def leaf_names(self, codec: Format) -> tuple[str, ...]:
        """The children of the pytree, in order. Stored checkpoints depend on them."""

    @abc.abstractmethod
    def shape(self, qw: Fields) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def expected_leaves(self, qw: Fields) -> Leaves: ...

    @abc.abstractmethod
    def handler_operands(self, qw: Fields) -> tuple[jax.Array, ...]:
        """The four that every handler takes first, with absent leaves empty."""

    @abc.abstractmethod
    def unpack(self, qw: Fields) -> Codes: ...

    @abc.abstractmethod
    def unpack_channels(self, qw: Fields, channels: jax.Array) -> Codes:
        """`unpack` for the given channels [C] of one matrix, reading only those."""

    @abc.abstractmethod
    def weights(self, qw: Fields, unpacked: Codes) -> jax.Array:
        """The float32 weights that unpacked codes stand for, without the input transform."""

    @abc.abstractmethod
    def take_channels(self, qw: Q, channels: Channels) -> Q: ...

    def channel_window(self, qw: Q, first: jax.Array, width: int) -> Q:
        """`width` channels from a traced `first` on. Both are multiples of `channel_step`."""
        return self.take_channels(qw, first + np.arange(width, dtype=np.int32))

    @abc.abstractmethod
    def join_channels(self, arrays: Sequence[Q]) -> Q:
        """For arrays that differ only in their channels."""

    @abc.abstractmethod
    def blocks(self, qw: Fields) -> tuple[int, int]:
        """The most shards that K and N can be split into. Any divisor works too."""

    @abc.abstractmethod
    def input_step(self, qw: Fields) -> int | None:
        """A shard holds a multiple of so many inputs. None if K cannot be split."""

    @abc.abstractmethod
    def leaf_specs(self, qw: Fields, *axes: Any) -> dict[str, Any]:
        """A PartitionSpec for each leaf, from an entry of one for each of [..., K, N]."""

    @abc.abstractmethod
    def logical_spec(self, qw: Fields, of_codes: jax.P) -> jax.P:
        """The inverse of `leaf_specs`."""

    @abc.abstractmethod
    def for_shards(self, qw: Q, k_shards: int, n_shards: int) -> Q:
        """The same weights, with leaves whose equal slices are such shards, if that can be done."""

    # These return the same weights too. They matter where the leaves' sizes depend on the values.

    def unsharded(self, qw: Q) -> Q:
        """Without any claim about shards, which other leaves put in its place might not meet."""
        return qw

    def stackable(self, arrays: Sequence[Q]) -> list[Q]:
        """With leaves of one shape, for arrays whose matrices have one shape."""
        return list(arrays)

    def at_common_size(self, qw: Q) -> Q:
        """With leaves of a round size, so that arrays of one shape share compiled programs."""
        return qw
