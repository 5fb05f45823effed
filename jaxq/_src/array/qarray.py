"""QArray: packed weights as a pytree."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array.transform import InputTransform
from jaxq._src.formats.layout import PER_CHANNEL, TILE_N, TileFormat, count_groups
from jaxq._src.formats.scales import join_scales
from jaxq._src.runtime.meshes import mesh_axes
from jaxq._src.runtime.native import LAYOUT_VERSION

Codes = tuple[jax.Array, jax.Array, jax.Array | None]  # Plain codes, scales and zeros.
Leaves = dict[str, tuple[DTypeLike, tuple[int, ...]]]  # The dtype and shape of each field.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray:
    """A quantized matrix [K, N], or a stack [..., K, N] of them.

    Make one with `quantize` or `from_codes`. A weight is
    `(code - zero) * group_scale * channel_scale`. The fields are in the kernels' layout, which
    may change between releases: read the contents with `to_codes` or `dequantize`.
    """

    codes: jax.Array  # uint32 [..., K tiles, N tiles, words]
    channel_scales: jax.Array  # float32 [..., N]
    group_scales: jax.Array | None  # float16 [..., groups, padded N]; None if per channel
    zeros: jax.Array | None  # float16 [..., groups, padded N]; None if symmetric
    transform: InputTransform | None
    codec: TileFormat
    group_size: int
    # Padding rather than sizes, because scan and shard_map slice only the leaves.
    k_padding: int
    n_padding: int

    # Makes NumPy hand `array @ qw` to __rmatmul__.
    __array_ufunc__ = None

    _MATRIX_AXES: ClassVar[int] = 3  # Those of `codes` that are not the stack's.
    _dequantizes_to_half: ClassVar[bool] = True  # Whether the dequantize handler writes float16.

    @property
    def format(self) -> str:
        return self.codec.name

    @property
    def shape(self) -> tuple[int, ...]:
        *stack_shape, k_tiles, n_tiles, _ = self.codes.shape
        k = k_tiles * self.codec.tile_k - self.k_padding
        return (*stack_shape, k, n_tiles * TILE_N - self.n_padding)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in memory, with scales and padding."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / math.prod(self.shape)

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        from jaxq._src.ops.matmul.api import matmul  # Not at the top: that module imports this one.

        return matmul(x, self)

    def __matmul__(self, x: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is [K, N], and goes on the right: x @ qw. For weights [N, K], as Equinox "
            "stores them, use jaxq.quantize_tree with layouts={'*': 'NK'}"
        )

    def __repr__(self) -> str:
        # JAX also builds QArrays whose leaves are axes, shardings or placeholders.
        shape = list(self.shape) if self._has_shape else "[?]"
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        zeros = "" if self.zeros is None else ", with zeros"
        return f"QArray({self.format}{shape}, {groups}{zeros})"

    @property
    def _has_shape(self) -> bool:
        return len(getattr(self.codes, "shape", ())) >= self._MATRIX_AXES

    # The rest is what jaxq's own modules need of a layout. streams.py has the other one.

    def _handler_operands(self) -> tuple[jax.Array, ...]:
        """The four that every handler takes first, with absent leaves empty."""
        per_group = (self.group_scales, self.zeros)
        filled = (jnp.zeros(0, jnp.float16) if leaf is None else leaf for leaf in per_group)
        return self.codes, self.channel_scales, *filled

    def _expected_leaves(self) -> Leaves:
        *stack, k, n = self.shape
        per_group = (*stack, count_groups(k, self.group_size), n + self.n_padding)
        leaves: Leaves = {
            "codes": (jnp.uint32, (*self.codes.shape[:-1], self.codec.tile_words)),
            "channel_scales": (jnp.float32, (*stack, n)),
        }
        if self.group_size != PER_CHANNEL:
            leaves["group_scales"] = jnp.float16, per_group
        if self.zeros is not None:
            leaves["zeros"] = jnp.float16, per_group
        return leaves

    def _unpack(self) -> Codes:
        k, n = self.shape[-2:]
        group_scales, zeros = jax.tree.map(
            lambda padded: padded[..., :n].astype(jnp.float32), (self.group_scales, self.zeros)
        )
        codes = self.codec.unpack(self.codes)[..., :k, :n]
        return codes, join_scales(self.channel_scales, group_scales), zeros

    def _unpack_channels(self, channels: jax.Array) -> Codes:
        """`_unpack` for the given channels [C] of one matrix, reading only those."""
        group_scales, zeros = jax.tree.map(
            lambda per_group: per_group[:, channels], (self.group_scales, self.zeros)
        )
        codes = self.codec.unpack_channels(self.codes, channels)[:, : self.shape[0]].T
        return codes, join_scales(self.channel_scales[channels], group_scales), zeros

    def _scale(self, codes: jax.Array, scales: jax.Array, zeros: jax.Array | None) -> jax.Array:
        """The float32 weights that unpacked codes stand for, without the input transform."""

        def per_input(values: jax.Array) -> jax.Array:
            values = values.astype(jnp.float32)
            if self.group_size == PER_CHANNEL:
                return values
            return jnp.repeat(values, self.group_size, axis=-2)[..., : codes.shape[-2], :]

        weights = codes.astype(jnp.float32)
        if zeros is not None:
            weights -= per_input(zeros)
        return weights * per_input(scales)

    def _padded_to_stack_with(self, others: Sequence["QArray"]) -> Self:
        return self

    @property
    def _k_step(self) -> int:
        """The inputs between the places at which both a tile and a group end."""
        return max(self.codec.tile_k, self.group_size)

    @property
    def _blocks(self) -> tuple[int, int]:
        """The most shards that K and N can be split into. Any divisor works too."""
        k, n = self.shape[-2:]
        return 1 if k % self._k_step else k // self._k_step, 1 if n % TILE_N else n // TILE_N

    def _leaf_specs(self, *axes: Any) -> Self:
        """A PartitionSpec for each leaf, from an entry of one for each of [..., K, N]."""
        *stack, k, n = axes
        per_group: Any = jax.P(*stack, None if self.group_size == PER_CHANNEL else k, n)
        specs: dict[str, Any] = {
            "codes": jax.P(*stack, k, n, None),
            "channel_scales": jax.P(*stack, n),
            "group_scales": None if self.group_scales is None else per_group,
            "zeros": None if self.zeros is None else per_group,
            "transform": jax.tree.map(lambda _: jax.P(*stack, None), self.transform),
        }
        return dataclasses.replace(self, **specs)

    def _logical_spec(self, of_codes: jax.P) -> jax.P:
        """The inverse of `_leaf_specs`."""
        return jax.P(*mesh_axes(of_codes, self.ndim)[: self.ndim])


def register(cls: type[QArray], children: tuple[str, ...], static: tuple[str, ...]) -> None:
    """Makes a pytree whose keys carry the layout's version."""
    keys = tuple(jax.tree_util.DictKey(f"{name}_v{LAYOUT_VERSION}") for name in children)
    fields = children + static
    values, split = operator.attrgetter(*fields), len(children)

    def flatten(qw: QArray) -> tuple[Any, Any]:  # Runs for each layer on every call of a jit.
        both = values(qw)
        return both[:split], both[split:]

    def flatten_with_keys(qw: QArray) -> tuple[Any, Any]:
        leaves, rest = flatten(qw)
        return list(zip(keys, leaves, strict=True)), rest

    def unflatten(rest: Any, leaves: Any) -> QArray:
        return cls(**dict(zip(fields, (*leaves, *rest), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


register(
    QArray,
    ("codes", "channel_scales", "group_scales", "zeros", "transform"),
    ("codec", "group_size", "k_padding", "n_padding"),
)


def check_qarray(qw: object, name: str = "qw") -> None:
    """Raises unless `qw` is a QArray whose leaves fit each other."""
    if not isinstance(qw, QArray):
        raise TypeError(
            f"{name} must be a QArray, got {type(qw).__name__}; make one with jaxq.quantize"
        )
    if not qw._has_shape:
        raise ValueError(
            f"{name}.codes must be an array of {qw._MATRIX_AXES} or more axes, got {qw.codes!r}"
        )

    def expect(field: str, leaf: Any, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        if getattr(leaf, "dtype", None) != dtype:
            raise TypeError(
                f"{name}.{field} must be {jnp.dtype(dtype)}, got {getattr(leaf, 'dtype', leaf)}; "
                "leave QArrays out when you cast a tree"
            )
        if leaf.shape != shape:
            raise ValueError(
                f"{name}.{field} has shape {leaf.shape}, but {qw!r} needs {shape}; "
                "a QArray's leaves can only be sliced together, at tile and group edges, and an "
                "input transform not at all (for shard_map, see jaxq.sharding.leaf_specs)"
            )

    for field, (dtype, shape) in qw._expected_leaves().items():
        expect(field, getattr(qw, field), dtype, shape)
    *stack_shape, k, _ = qw.shape
    if qw.transform is not None:
        for field, dtype in (("permutation", jnp.int32), ("signs", jnp.int8)):
            if (leaf := getattr(qw.transform, field)) is not None:
                expect(f"transform.{field}", leaf, dtype, (*stack_shape, k))
        block = qw.transform.hadamard_block
        if block < 1 or block.bit_count() != 1 or k % block:
            raise ValueError(
                f"{name}.transform.hadamard_block must be a power of two that divides K, {k}; "
                f"got {block}"
            )


def stack(arrays: Sequence[QArray]) -> QArray:
    """Joins QArrays of one shape and format along a new first axis, for a scan or for experts.

    sub1's streams are padded to the longest.
    """
    arrays = list(arrays)
    if not arrays:
        raise ValueError("arrays is empty; stack needs at least one QArray")
    structure: object = jax.tree.structure(arrays[0])
    for index, qw in enumerate(arrays):
        check_qarray(qw, f"arrays[{index}]")
        if qw.shape != arrays[0].shape or structure != jax.tree.structure(qw):
            raise ValueError(
                f"arrays[{index}] is {qw!r} but arrays[0] is {arrays[0]!r}; a stack needs one "
                "shape, format, group size and kind of input transform"
            )
    padded = [qw._padded_to_stack_with(arrays) for qw in arrays]
    stacked: QArray = jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)
    return stacked
