"""Each row's bias, for where the kernels do not add it."""

import math

import jax
import jax.numpy as jnp

from jaxq._src.ops.ragged.groups import experts_of_rows
from jaxq._src.runtime.meshes import with_auto_axes


def bias_of_rows(bias: jax.Array, sizes: jax.Array, y: jax.Array) -> jax.Array:
    """bias [*stack, E, N] -> float32 like the result y [*stack, *calls, M, N]."""
    return with_auto_axes(_spread, jax.typeof(y).sharding.spec, bias, sizes, y)


def _spread(bias: jax.Array, sizes: jax.Array, y: jax.Array) -> jax.Array:
    stack, rows = bias.shape[:-2], y.shape[:-1]
    experts = jnp.vectorize(lambda one: experts_of_rows(one, rows[-1]), signature="(e)->(m)")(sizes)
    experts = jnp.broadcast_to(experts, rows).reshape(*stack, math.prod(rows[len(stack) :]), 1)
    # A product, since the gradient of a gather would add up in any order on a GPU.
    is_own = experts == jax.lax.broadcast_to_rank(jnp.arange(bias.shape[-2]), experts.ndim)
    spread = jnp.matmul(is_own.astype(jnp.float32), bias.astype(jnp.float32), precision="highest")
    return jnp.where(experts < bias.shape[-2], spread, 0).reshape(y.shape)
