"""Linear maps that some checkpoints apply to a matrix's input."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InputTransform:
    """x -> hadamard(signs * x[permutation]), with every step optional.

    Attributes:
        permutation: int32 [..., K].
        signs: int8 [..., K], each 1 or -1.
        hadamard_block: the length of the runs that a normalized Walsh-Hadamard matrix rotates.
    """

    permutation: jax.Array | None = None
    signs: jax.Array | None = None
    hadamard_block: int = dataclasses.field(default=1, metadata={"static": True})

    def apply(self, x: jax.Array) -> jax.Array:
        """Transforms the rows of x, [..., M, K], whose leading axes are those of the leaves.

        A float16 x that is rotated becomes float32, since the result may be many times larger.
        """
        if x.dtype == jnp.float16 and self.hadamard_block > 1:
            x = x.astype(jnp.float32)
        if self.permutation is not None:
            x = _take(x, self.permutation)
        return _hadamard(self._flip(x), self.hadamard_block)

    def undo(self, x: jax.Array) -> jax.Array:
        """The transpose of `apply`. Where that is orthogonal, it is also the inverse."""
        x = self._flip(_hadamard(x, self.hadamard_block))
        return x if self.permutation is None else _take(x, jnp.argsort(self.permutation))

    def dual(self) -> Self:
        """The transform whose `apply` is the inverse of this one's `undo`."""
        return self

    def expected_leaves(self, k: int) -> dict[str, tuple[DTypeLike, tuple[int, ...]]]:
        """The dtype and shape of each optional field, for one matrix."""
        return {"permutation": (jnp.int32, (k,)), "signs": (jnp.int8, (k,))}

    def _flip(self, x: jax.Array) -> jax.Array:
        return x if self.signs is None else x * self.signs[..., None, :].astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExtendedTransform(InputTransform):
    """An InputTransform with one optional step before it and two after it.

    It is a class of its own because stored pytrees fix the fields of the other.

    Attributes:
        factors: float32 [..., K], none of them 0, which multiply x first.
        mixing: int8 [..., B, B], a Hadamard matrix that mixes the B rotated runs. With it, K need
            not be a power of two for all inputs to be rotated together.
        reordering: int32 [..., K], a permutation that comes last.
    """

    factors: jax.Array | None = None
    mixing: jax.Array | None = None
    reordering: jax.Array | None = None

    def apply(self, x: jax.Array) -> jax.Array:
        y = super().apply(self._scale(x.astype(jnp.float32)))
        if self.mixing is not None:
            y = _mix(y, self.mixing)
        y = y if x.dtype == jnp.float16 else y.astype(x.dtype)
        return y if self.reordering is None else _take(y, self.reordering)

    def undo(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.reordering is not None:
            y = _take(y, jnp.argsort(self.reordering))
        if self.mixing is not None:
            y = _mix(y, self.mixing.mT)
        return self._scale(super().undo(y)).astype(x.dtype)

    def dual(self) -> Self:
        return self if self.factors is None else dataclasses.replace(self, factors=1 / self.factors)

    def expected_leaves(self, k: int) -> dict[str, tuple[DTypeLike, tuple[int, ...]]]:
        runs = k // self.hadamard_block
        return super().expected_leaves(k) | {
            "factors": (jnp.float32, (k,)),
            "mixing": (jnp.int8, (runs, runs)),
            "reordering": (jnp.int32, (k,)),
        }

    def _scale(self, x: jax.Array) -> jax.Array:
        return x if self.factors is None else x * self.factors[..., None, :]


def _mix(x: jax.Array, matrix: jax.Array) -> jax.Array:
    count = matrix.shape[-1]
    runs = x.reshape(*x.shape[:-1], count, x.shape[-1] // count)
    normalized = jnp.asarray(matrix, jnp.float32) * count**-0.5
    mixed = jnp.einsum("...ij,...mjk->...mik", normalized, runs, precision="highest")
    return mixed.reshape(x.shape)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, indices[..., None, :], axis=-1, mode="clip")


def _hadamard(x: jax.Array, block: int) -> jax.Array:
    if block == 1:
        return x
    levels = block.bit_length() - 1
    # Shrinking first, which is exact, keeps the sums in range wherever the result is.
    shrink = 2.0 ** -((levels + 1) // 2)
    y = x.astype(jnp.float32) * shrink
    for level in range(levels):
        pairs = y.reshape(*x.shape[:-1], x.shape[-1] >> (level + 1), 2, 1 << level)
        low, high = pairs[..., 0, :], pairs[..., 1, :]
        y = jnp.stack([low + high, low - high], axis=-2)
    return (y.reshape(x.shape) * (math.pow(block, -0.5) / shrink)).astype(x.dtype)
