"""Orthogonal maps that some checkpoints apply to a matrix's input."""

import dataclasses
import math

import jax
import jax.numpy as jnp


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
        """The inverse of `apply`, which is also its transpose."""
        x = self._flip(_hadamard(x, self.hadamard_block))
        return x if self.permutation is None else _take(x, jnp.argsort(self.permutation))

    def _flip(self, x: jax.Array) -> jax.Array:
        return x if self.signs is None else x * self.signs[..., None, :].astype(x.dtype)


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
