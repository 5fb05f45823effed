"""Rotates a matrix's inputs, which spreads outliers among the weights and the activations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.array.transform import InputTransform

_LONGEST_RUN = 1024  # Each doubling is another pass over the activations.
_SHORTEST_RUN = 4  # A shorter one spreads next to nothing.


def check_rotatable(k: int, name: str) -> None:
    if k % _SHORTEST_RUN:
        raise ValueError(
            f"{name} has {k} inputs, but rotate needs a multiple of {_SHORTEST_RUN}; give it a "
            "rule with 'rotate': False"
        )


@functools.cache
def rotation_for(k: int) -> InputTransform:
    """The same for all matrices of K inputs, so that those with one input rotate it once."""
    # Without random signs, a run of equal values would become one outlier.
    signs = np.random.default_rng(k).choice(np.array([-1, 1], np.int8), k)
    return InputTransform(signs=signs, hadamard_block=min(k & -k, _LONGEST_RUN))  # type: ignore[arg-type]


@jax.jit
def rotate_weights(w: jax.Array) -> jax.Array:
    """[..., K, N] -> the float32 weights that give the same products from rotated inputs."""
    rows = w.astype(jnp.float32).mT
    return rotation_for(w.shape[-2]).apply(rows.reshape(-1, w.shape[-2])).reshape(rows.shape).mT


def with_rotation(qw: QArray) -> QArray:
    """Makes rotated weights stand for the original ones again."""
    *stack, k, _ = qw.shape
    broadcast = np.tile if isinstance(qw.codes, np.ndarray) else jnp.tile
    transform = jax.tree.map(lambda signs: broadcast(signs, (*stack, 1)), rotation_for(k))
    return dataclasses.replace(qw, transform=transform)
