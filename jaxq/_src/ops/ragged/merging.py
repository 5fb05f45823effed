"""Brings one device's share of a ragged_dot to the single call that the kernels take."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxq._src.ops.ragged.groups import effective_sizes, experts_of_rows
from jaxq._src.ops.ragged.lowering import RaggedOperands

Multiply = Callable[[RaggedOperands], jax.Array]


def as_one_call(
    multiply: Multiply, operands: RaggedOperands, first_expert: jax.Array | None
) -> jax.Array:
    """Merges the calls of a vmap, so that an expert is read once however many of them use it.

    With `first_expert` the device holds only the experts from that one on, and the rows of all
    others give zeros.
    """
    x, qw, sizes, bias = operands
    if x.ndim == 2:
        return _own_rows(multiply, operands, first_expert)
    *calls, rows, _ = x.shape
    x = jax.lax.collapse(x, 0, -2)
    if qw.ndim == 3 and sizes.ndim == 1:
        # With the calls' rows interleaved, each group stays in one piece.
        interleaved = jax.lax.collapse(x.swapaxes(0, 1), 0, 2)
        merged = RaggedOperands(interleaved, qw, sizes.clip(0, rows) * x.shape[0], bias)
        y = _own_rows(multiply, merged, first_expert)
        y = y.reshape(rows, x.shape[0], y.shape[-1]).swapaxes(0, 1)
    else:
        sizes = jax.lax.collapse(jnp.broadcast_to(sizes, (*calls, sizes.shape[-1])), 0, -1)
        y = _sorted_by_expert(multiply, RaggedOperands(x, qw, sizes, bias), first_expert)
    return y.reshape(*calls, rows, y.shape[-1])


def _own_rows(
    multiply: Multiply, operands: RaggedOperands, first_expert: jax.Array | None
) -> jax.Array:
    """Moves the rows of this device's experts to the front, and back afterwards."""
    if first_expert is None:
        return multiply(operands)
    x, qw, sizes, bias = operands
    sizes = effective_sizes(sizes, x.shape[0])
    first_row = (sizes.cumsum() - sizes)[first_expert]
    own_sizes = jax.lax.dynamic_slice_in_dim(sizes, first_expert, qw.shape[0])
    y = multiply(RaggedOperands(jnp.roll(x, -first_row, axis=0), qw, own_sizes, bias))
    return jnp.roll(y, first_row, axis=0)


def _sorted_by_expert(
    multiply: Multiply, operands: RaggedOperands, first_expert: jax.Array | None
) -> jax.Array:
    """For x [calls, M, K] and sizes [calls, E]. The result is [calls * M, N]."""
    x, qw, sizes, bias = operands
    calls, rows, _ = x.shape
    *stack, held, _, _ = qw.shape
    sets = math.prod(stack)  # Of experts. Each serves a run of neighbouring calls.
    first = 0 if first_expert is None else first_expert

    experts = jax.vmap(lambda sizes: experts_of_rows(sizes, rows))(sizes) - first
    own_set = jnp.arange(calls, dtype=jnp.int32)[:, None] // (calls // sets)
    # Rows that meet none of this device's experts go last.
    keys = jnp.where((experts >= 0) & (experts < held), own_set * held + experts, sets * held)
    order = jnp.argsort(keys.ravel(), stable=True)

    counts = jax.lax.dynamic_slice_in_dim(effective_sizes(sizes, rows), first, held, axis=1)
    counts = counts.reshape(sets, calls // sets, held).sum(axis=1, dtype=jnp.int32)
    qw, bias = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, len(stack) + 1), (qw, bias))
    y = multiply(RaggedOperands(jax.lax.collapse(x, 0, 2)[order], qw, counts.ravel(), bias))
    return y[jnp.argsort(order)]
