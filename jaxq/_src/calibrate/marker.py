"""Matrices whose products can be found again in a jaxpr, with the numbers of those they read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxq._src.accelerate.matrices import Matrices
from jaxq._src.ops.ragged.groups import as_group_sizes, experts_of_rows

NO_MATRIX = -1  # The number in a branch that is not taken, and after a ragged dot's last group.

# Takes x [*slots, *tokens, K], the matrices' numbers [*slots], and the product with their floats.
# It gives that product, which so stands wherever calibration cannot pause, as in a `while_loop`.
marked_p = Primitive("jaxq_calibrated_matmul")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MarkedMatrices(Matrices):
    weights: jax.Array  # [*stack, K, N]
    numbers: jax.Array  # int32 [*stack]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    def matmul(self, x: jax.Array, out_dtype: np.dtype) -> jax.Array:
        floats = jnp.matmul(x, self.weights.astype(x.dtype), preferred_element_type=out_dtype)
        y: jax.Array = marked_p.bind(x, self.numbers, floats, is_ragged=False)
        return y

    def ragged_dot(
        self, x: jax.Array, sizes: jax.Array, out_dtype: np.dtype, precision: Any
    ) -> jax.Array:
        floats = jax.lax.ragged_dot(x, self.weights.astype(x.dtype), sizes, precision, out_dtype)
        experts = experts_of_rows(as_group_sizes(sizes, len(self.numbers)), len(x))
        numbers = jnp.take(self.numbers, experts, mode="fill", fill_value=NO_MATRIX)
        y: jax.Array = marked_p.bind(x, numbers, floats, is_ragged=True)
        return y

    def dequantize(self, dtype: np.dtype) -> jax.Array:
        return self.weights.astype(dtype)


def replicate(array: jax.Array) -> jax.Array:
    """Gathers a traced array whose type is sharded. Calibration works on whole matrices."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    whole: jax.Array = jax.sharding.reshard(array, sharding.update(spec=jax.P()))
    return whole


def _last(x: Any, numbers: Any, floats: Any, *, is_ragged: bool) -> Any:
    return floats


marked_p.def_impl(_last)
marked_p.def_abstract_eval(_last)
mlir.register_lowering(marked_p, mlir.lower_fun(_last, multiple_results=False))
ad.defjvp(marked_p, None, None, lambda tangent, *_, **__: tangent)
