"""What `qw.T` is: the same packed weights, seen as [N, K]."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxq._src.array import indexing
from jaxq._src.array.refusals import RefusesFloatOperations
from jaxq._src.runtime.checks import as_array, as_float_array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transposed(RefusesFloatOperations):
    """`qw.T @ x` runs the kernels of `x @ qw`. `x @ qw.T` is the product of its gradient."""

    mT: Any  # noqa: N815  # The QArray, whose module imports this one.

    @property
    def T(self) -> Any:  # noqa: N802
        return self.mT.T.mT  # Which refuses a stack.

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, k, n = self.mT.shape
        return (*stack, n, k)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        dtype: np.dtype = self.mT.dtype
        return dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Self:
        stack, channels, inputs = indexing.spell_out(key, self.shape)
        return type(self)(indexing.index(self.mT, stack, inputs, channels))

    def __iter__(self) -> Any:
        return (matrix.mT for matrix in self.mT)

    def __matmul__(self, x: ArrayLike) -> jax.Array:
        x = as_array(x, "x")
        self._check(x, axis=-2, size=self.shape[-1])
        y: jax.Array = x @ self.mT if x.ndim == 1 else (x.mT @ self.mT).mT
        return y

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        x = as_float_array(x, "x")
        self._check(x, axis=-1, size=self.shape[-2])
        y: jax.Array = _contract_channels(jnp.atleast_2d(x), self.mT)
        return y[..., 0, :] if x.ndim == 1 else y

    def __repr__(self) -> str:
        return f"{self.mT!r}.mT"

    def _check(self, x: jax.Array, axis: int, size: int) -> None:
        if x.ndim == 0 or x.shape[max(axis, -x.ndim)] != size:
            raise ValueError(f"x has shape {x.shape}, but {self!r} needs {size} along axis {axis}")


@jax.jit  # Which drops the forward product.
def _contract_channels(x: jax.Array, qw: Any) -> jax.Array:
    *stack, k, n = qw.shape
    tokens = (*jnp.broadcast_shapes(x.shape[:-2], tuple(stack)), x.shape[-2])
    x = jnp.broadcast_to(x, (*tokens, n))
    rows = jnp.broadcast_to(jnp.zeros_like(x).sum(axis=-1, keepdims=True), (*tokens, k))
    _, transpose = jax.vjp(lambda rows: rows @ qw, rows)
    y: jax.Array = transpose(x)[0]
    return y
