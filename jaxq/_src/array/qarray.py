"""QArray: packed weights as a pytree."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array import indexing
from jaxq._src.array.refusals import RefusesFloatOperations
from jaxq._src.array.storage import Fields, Storage
from jaxq._src.array.tiles import Tiles
from jaxq._src.array.transposed import Transposed
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.runtime.native import LAYOUT_VERSION

_TILES = Tiles()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QArray(Fields, RefusesFloatOperations):
    """A quantized matrix [K, N], or a stack [..., K, N] of them.

    Make one with `quantize` or `from_codes`. A weight is
    `(code - zero) * group_scale * channel_scale`. The fields are in the kernels' layout, which
    may change between releases: read the contents with `to_codes` or `dequantize`.

    It is indexed, iterated and reshaped as an array is, except along K, and stays packed.
    """

    storage: Storage = dataclasses.field(default=_TILES, kw_only=True)

    # `jaxq.matmul`. Its module imports this one, and so sets it.
    _matmul: ClassVar[Callable[..., jax.Array]]

    @property
    def format(self) -> str:
        return self.codec.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The type of the weights that it stands for, in which `dequantize` gives them."""
        return np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        """The size in memory, with scales and padding."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.size if self.size else math.nan

    @property
    def mT(self) -> Transposed:  # noqa: N802
        """[..., N, K], for `qw.mT @ x`. Nothing is moved."""
        return Transposed(self)

    @property
    def T(self) -> Transposed:  # noqa: N802
        """`mT`, of one matrix."""
        if self.ndim > 2:
            raise ValueError(f".T would reverse every axis of {self!r}; .mT swaps K and N")
        return self.mT

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """With other axes for the stack. The shape still ends with K and N."""
        return indexing.reshape(self, tuple(map(operator.index, jax.tree.leaves(shape))))

    def __getitem__(self, key: Any) -> Self:
        return indexing.index(self, *indexing.spell_out(key, self.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        if self.ndim == 2:
            raise TypeError(
                f"only a stack can be iterated, and {self!r} is one matrix; for its rows, iterate "
                "jaxq.dequantize(qw)"
            )
        return (self[index] for index in range(len(self)))

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        return QArray._matmul(x, self)

    def __matmul__(self, x: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is [K, N], and goes on the right: x @ qw, or qw.T @ x for columns. For "
            "weights [N, K], as Equinox stores them, use jaxq.quantize_tree with "
            "layouts={'*': 'NK'}"
        )

    def __repr__(self) -> str:
        # JAX also builds QArrays whose leaves are axes, shardings or placeholders.
        shape = list(self.shape) if self._has_shape else "[?]"
        groups = "per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}"
        zeros = "" if self.zeros is None else ", with zeros"
        return f"QArray({self.format}{shape}, {groups}{zeros})"

    @property
    def _has_shape(self) -> bool:
        return len(getattr(self.codes, "shape", ())) >= self.storage.matrix_axes

    # The rest is for jaxq's own modules. `Storage` explains each.

    def _handler_operands(self) -> tuple[jax.Array, ...]:
        return self.storage.handler_operands(self)

    @property
    def _dequantizes_to_half(self) -> bool:
        return self.storage.dequantizes_to_half

    @property
    def _blocks(self) -> tuple[int, int]:
        return self.storage.blocks(self)

    def _leaf_specs(self, *axes: Any) -> Self:
        transform = jax.tree.map(lambda _: jax.P(*axes[:-2], None), self.transform)
        return dataclasses.replace(
            self, transform=transform, **self.storage.leaf_specs(self, *axes)
        )

    def _logical_spec(self, of_codes: jax.P) -> jax.P:
        return self.storage.logical_spec(self, of_codes)


_STATIC = "codec", "group_size", "k_padding", "n_padding", "storage"
_static_of = operator.attrgetter(*_STATIC)


def _flatten(qw: QArray) -> tuple[Any, Any]:  # Runs for each layer on every call of a jit.
    return [getattr(qw, name) for name in qw.storage.leaf_names(qw.codec)], _static_of(qw)


def _flatten_with_keys(qw: QArray) -> tuple[Any, Any]:
    names = qw.storage.leaf_names(qw.codec)
    return [(_key(name), getattr(qw, name)) for name in names], _static_of(qw)


@functools.cache
def _key(name: str) -> Any:
    """It carries the layout's version, so that a checkpoint of another layout is refused."""
    return jax.tree_util.DictKey(f"{name}_v{LAYOUT_VERSION}")


def unflatten(static: tuple[Any, ...], leaves: Any) -> QArray:
    fields: dict[str, Any] = dict(zip(_STATIC, static, strict=True), group_scales=None, zeros=None)
    fields.update(zip(fields["storage"].leaf_names(fields["codec"]), leaves, strict=True))
    return QArray(**fields)


jax.tree_util.register_pytree_with_keys(QArray, _flatten_with_keys, unflatten, _flatten)


def check_qarray(qw: object, name: str = "qw") -> None:
    """Raises unless `qw` is a QArray whose leaves fit each other."""
    if isinstance(qw, Transposed):
        raise TypeError(f"{name} must be [K, N], but is {qw!r}; pass its .mT, or multiply with `@`")
    if isinstance(getattr(qw, "base", None), QArray) and hasattr(qw, "changes"):
        raise TypeError(
            f"{name} has trainable scales attached, which only matmul and accelerate take; use "
            "jax.lax.ragged_dot under accelerate, or the result of Scales.merge"
        )
    if not isinstance(qw, QArray):
        raise TypeError(
            f"{name} must be a QArray, got {type(qw).__name__}; make one with jaxq.quantize"
        )
    if not qw._has_shape:
        raise ValueError(
            f"{name}.codes must be an array of {qw.storage.matrix_axes} or more axes, "
            f"got {qw.codes!r}"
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

    for field, (dtype, shape) in qw.storage.expected_leaves(qw).items():
        expect(field, getattr(qw, field), dtype, shape)
    *stack_shape, k, _ = qw.shape
    if qw.transform is not None:
        block = qw.transform.hadamard_block
        if block < 1 or block.bit_count() != 1 or k % block:
            raise ValueError(
                f"{name}.transform.hadamard_block must be a power of two that divides K, {k}; "
                f"got {block}"
            )
        for field, (dtype, shape) in qw.transform.expected_leaves(k).items():
            if (leaf := getattr(qw.transform, field)) is not None:
                expect(f"transform.{field}", leaf, dtype, (*stack_shape, *shape))
