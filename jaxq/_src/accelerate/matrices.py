"""The operations that `accelerate` asks of a stack of matrices, and a QArray's answers."""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.codes import dequantize, dequantize_channels
from jaxq._src.array.qarray import QArray
from jaxq._src.array.rescaled import Rescaled
from jaxq._src.array.sharding import leaf_specs
from jaxq._src.formats.layout import TILE_N, TileFormat, ceil_div
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.ragged.api import ragged_dot


class FusionKind(NamedTuple):
    """What the matrices of one fused call share."""

    format: str
    group_size: int
    is_symmetric: bool
    activations: str | None


class Matrices(abc.ABC):
    """A pytree that stands for [*stack, K, N], and whose leaves all start with the stack's axes."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def matmul(self, x: jax.Array, out_dtype: np.dtype) -> jax.Array:
        """[*stack, tokens, K] -> [*stack, tokens, N]. Without a stack, tokens may be any axes."""

    @abc.abstractmethod
    def ragged_dot(
        self, x: jax.Array, sizes: jax.Array, out_dtype: np.dtype, precision: Any
    ) -> jax.Array:
        """[M, K] -> [M, N], for a stack with one axis."""

    @abc.abstractmethod
    def dequantize(self, dtype: np.dtype) -> jax.Array: ...

    def channels(self, ids: jax.Array) -> jax.Array:
        """[*ids, K], for one matrix."""
        return jnp.take(self.dequantize(np.dtype(np.float32)).T, ids, axis=0, mode="clip")

    def around_channels(self, start: int, stop: int) -> tuple[Self, int]:
        """Matrices with at least these channels, and the number of the first that they have."""
        return self, 0

    @property
    def blocks(self) -> tuple[int, int]:
        """The most shards that K and N can be split into. Any divisor works too."""
        return 1, 1

    @property
    def kind(self) -> FusionKind | None:
        """None if no fused call can read them."""
        return None

    def leaf_specs(self, spec: jax.P) -> Any:
        """shard_map's `in_specs`, from a spec with an entry for each of [*stack, K, N]."""
        return jax.P(*tuple(spec)[:-2])


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["qw"], meta_fields=["activations"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class PackedMatrices(Matrices):
    qw: QArray
    activations: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.qw.shape

    def matmul(self, x: jax.Array, out_dtype: np.dtype) -> jax.Array:
        return matmul(x, self.qw, activations=self.activations, out_dtype=out_dtype)

    def ragged_dot(
        self, x: jax.Array, sizes: jax.Array, out_dtype: np.dtype, precision: Any
    ) -> jax.Array:
        return ragged_dot(x, self.qw, sizes, precision, out_dtype)

    def dequantize(self, dtype: np.dtype) -> jax.Array:
        return dequantize(self.qw, dtype)

    def channels(self, ids: jax.Array) -> jax.Array:
        return dequantize_channels(self.qw, ids)

    def around_channels(self, start: int, stop: int) -> tuple[Self, int]:
        first, last = start // TILE_N * TILE_N, ceil_div(stop, TILE_N) * TILE_N
        return dataclasses.replace(self, qw=self.qw[..., first:last]), first

    @property
    def blocks(self) -> tuple[int, int]:
        k_blocks, n_blocks = self.qw._blocks
        return k_blocks if self.qw.transform is None else 1, n_blocks

    @property
    def kind(self) -> FusionKind | None:
        qw = self.qw
        if qw.transform is not None or not isinstance(qw.codec, TileFormat):
            return None
        return FusionKind(qw.format, qw.group_size, qw.zeros is None, self.activations)

    def leaf_specs(self, spec: jax.P) -> Any:
        return dataclasses.replace(self, qw=leaf_specs(self.qw, spec))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["activations"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class RescaledMatrices(Matrices):
    weights: Rescaled
    activations: str | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    def matmul(self, x: jax.Array, out_dtype: np.dtype) -> jax.Array:
        return matmul(x, self.weights, activations=self.activations, out_dtype=out_dtype)

    def ragged_dot(
        self, x: jax.Array, sizes: jax.Array, out_dtype: np.dtype, precision: Any
    ) -> jax.Array:
        @jax.checkpoint
        def multiply(x: jax.Array, weights: Rescaled) -> jax.Array:
            floats = weights.dequantize().astype(x.dtype)
            return jax.lax.ragged_dot(x, floats, sizes, precision, out_dtype)

        y: jax.Array = multiply(x, self.weights)
        return y

    def dequantize(self, dtype: np.dtype) -> jax.Array:
        return self.weights.dequantize().astype(dtype)

    def channels(self, ids: jax.Array) -> jax.Array:
        return self.weights.rows(ids)
