"""Low-rank adapters beside packed weights."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.accelerate.matrices import Matrices
from jaxq._src.runtime.meshes import mesh_axes


class Adapter(NamedTuple):
    """A low-rank update, `scale * a @ b`, to a kernel's matrices."""

    a: jax.Array  # [*batch, K, rank]
    b: jax.Array  # [*batch, rank, N]
    scale: float


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["base", "lora_a", "lora_b"],
    meta_fields=["lora_scale", "is_embedding"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Adapted:
    """A packed leaf with an adapter. `accelerate` takes it for their sum, which it never builds."""

    base: Any
    lora_a: jax.Array
    lora_b: jax.Array
    lora_scale: float  # Not a leaf, so that no optimizer changes it.
    is_embedding: bool  # Files name such an adapter differently.

    @property
    def adapter(self) -> Adapter:
        return Adapter(self.lora_a, self.lora_b, self.lora_scale)

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.base.shape
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __jax_array__(self) -> jax.Array:
        raise TypeError(
            "a packed leaf with an adapter is used as an array; run the function through "
            "jaxq.accelerate, or give load_lora merge=True"
        )


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "a", "b"], meta_fields=["scale"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedMatrices(Matrices):
    base: Matrices
    a: Any
    b: Any
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def matmul(self, x: jax.Array, out_dtype: np.dtype) -> jax.Array:
        return self._add(self.base.matmul(x, out_dtype), x, jnp.matmul)

    def ragged_dot(
        self, x: jax.Array, sizes: jax.Array, out_dtype: np.dtype, precision: Any
    ) -> jax.Array:
        dot = functools.partial(jax.lax.ragged_dot, group_sizes=sizes, precision=precision)
        return self._add(self.base.ragged_dot(x, sizes, out_dtype, precision), x, dot)

    def _add(self, y: jax.Array, x: jax.Array, dot: Any) -> jax.Array:
        inner = dot(x, self.a.astype(x.dtype))
        update = dot(inner, self.b.astype(x.dtype), preferred_element_type=jnp.float32)
        total: jax.Array = y.astype(jnp.float32) + self.scale * update.astype(jnp.float32)
        return total.astype(y.dtype)

    def dequantize(self, dtype: np.dtype) -> jax.Array:
        update = self.scale * jnp.matmul(self.a, self.b, precision="highest")
        return (self.base.dequantize(np.dtype(np.float32)) + update).astype(dtype)

    def channels(self, ids: jax.Array) -> jax.Array:
        rows = jnp.take(self.b.T, ids, axis=0, mode="clip")
        return self.base.channels(ids) + self.scale * jnp.matmul(rows, self.a.T)

    def around_channels(self, start: int, stop: int) -> tuple[Self, int]:
        base, first = self.base.around_channels(start, stop)
        b = self.b[..., first : first + base.shape[-1]]
        return dataclasses.replace(self, base=base, b=b), first

    @property
    def blocks(self) -> tuple[int, int]:
        return self.base.blocks

    def leaf_specs(self, spec: jax.P) -> Any:
        *stack, k, n = mesh_axes(spec, len(self.shape))
        a, b = jax.P(*stack, k, None), jax.P(*stack, None, n)
        return AdaptedMatrices(self.base.leaf_specs(spec), a, b, self.scale)
