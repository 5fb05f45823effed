"""Sends tokens to their experts and adds up the results, in plain JAX."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

# (rows sorted by expert, how many each expert has) -> a result for each row, and zeros past those.
Network = Callable[[jax.Array, jax.Array], jax.Array]

_MOST_COMPARED_ROWS = 32


def mix(
    network: Network, experts: int, x: jax.Array, choices: jax.Array, weights: jax.Array
) -> jax.Array:
    """x [*tokens, K], and choices and their weights [*tokens, top] -> float32 [*tokens, N]."""
    *leading, top = choices.shape
    tokens = math.prod(leading)
    is_expert = (choices >= 0) & (choices < experts)
    keys = jnp.where(is_expert, choices, experts).ravel()
    order, places = _sort(keys)
    sizes = (keys[:, None] == jnp.arange(experts)[None]).sum(axis=0, dtype=jnp.int32)
    # Both gathers are permutations, so that their gradients have no sums to make in any order.
    rows = jnp.repeat(x.reshape(tokens, x.shape[-1]), top, axis=0)
    y = _permuted(network(_permuted(rows, order), sizes), places).astype(jnp.float32)
    weights = jnp.where(is_expert, weights.astype(jnp.float32), 0)
    return (y.reshape(*choices.shape, y.shape[-1]) * weights[..., None]).sum(axis=-2)


def _sort(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row that a stable sort brings to each place, and each row's place."""
    (rows,) = keys.shape
    ids = jnp.arange(rows, dtype=jnp.int32)
    if not isinstance(rows, int) or not 0 < rows <= _MOST_COMPARED_ROWS:
        order = jnp.argsort(keys, stable=True)
        return order, jnp.zeros_like(ids).at[order].set(ids, unique_indices=True)
    # Comparisons join the kernels around them, and a few rows are bound by launches.
    own, others = keys[:, None], keys[None]
    places = ((others < own) | ((others == own) & (ids[None] < ids[:, None]))).sum(axis=1)
    return (places[None] == ids[:, None]).argmax(axis=1), places


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")
