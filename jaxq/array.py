"""QArray: packed weights as a pytree."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq.layout import LAYOUT_VERSION, PER_CHANNEL, TILE_N, Format, count_groups
from jaxq.transform import InputTransform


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
    codec: Format
    group_size: int
    # Padding rather than sizes, because scan and shard_map slice only the leaves.
    k_padding: int
    n_padding: int

    # Makes NumPy hand `array @ qw` to __rmatmul__.
    __array_ufunc__ = None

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
        from jaxq.ops.matmul import matmul  # Not at the top: that module imports this one.

        return matmul(x, self)

    def __repr__(self) -> str:
        # JAX also builds QArrays whose leaves are axes, shardings or placeholders.
        shape = list(self.shape) if len(getattr(self.codes, "shape", ())) >= 3 else "[?]"
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        zeros = "" if self.zeros is None else ", with zeros"
        return f"QArray({self.format}{shape}, {groups}{zeros})"


_CHILDREN = ("codes", "channel_scales", "group_scales", "zeros", "transform")
_KEYS = tuple(jax.tree_util.DictKey(f"{name}_v{LAYOUT_VERSION}") for name in _CHILDREN)
_children = operator.attrgetter(*_CHILDREN)
_static = operator.attrgetter("codec", "group_size", "k_padding", "n_padding")

jax.tree_util.register_pytree_with_keys(
    QArray,
    lambda qw: (list(zip(_KEYS, _children(qw), strict=True)), _static(qw)),
    lambda static, children: QArray(*(*children, *static)),
    lambda qw: (_children(qw), _static(qw)),  # Runs for each layer on every call of a jit.
)


def check_qarray(qw: object, name: str = "qw") -> None:
    """Raises unless `qw` is a QArray whose leaves fit each other."""
    if not isinstance(qw, QArray):
        raise TypeError(
            f"{name} must be a QArray, got {type(qw).__name__}; make one with jaxq.quantize"
        )
    if len(getattr(qw.codes, "shape", ())) < 3:
        raise ValueError(f"{name}.codes must be an array of 3 or more axes, got {qw.codes!r}")

    def expect(field: str, leaf: Any, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        if getattr(leaf, "dtype", None) != dtype:
            raise TypeError(
                f"{name}.{field} must be {jnp.dtype(dtype)}, got {getattr(leaf, 'dtype', leaf)}; "
                "leave QArrays out when you cast a tree"
            )
        if leaf.shape != shape:
            raise ValueError(
                f"{name}.{field} has shape {leaf.shape}, but {qw!r} needs {shape}; "
                "a QArray's leaves can only be sliced together, at tile and group edges"
            )

    *stack_shape, k, n = qw.shape
    per_group = (*stack_shape, count_groups(k, qw.group_size), n + qw.n_padding)
    expect("codes", qw.codes, jnp.uint32, (*qw.codes.shape[:-1], qw.codec.tile_words))
    expect("channel_scales", qw.channel_scales, jnp.float32, (*stack_shape, n))
    if qw.group_size != PER_CHANNEL:
        expect("group_scales", qw.group_scales, jnp.float16, per_group)
    if qw.zeros is not None:
        expect("zeros", qw.zeros, jnp.float16, per_group)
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
    """Joins QArrays of one shape and format along a new first axis, for a scan or for experts."""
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
    stacked: QArray = jax.tree.map(lambda *leaves: jnp.stack(leaves), *arrays)
    return stacked
