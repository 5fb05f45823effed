"""Joins and reorders the output channels of matrices, without changing any weight."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxq
import jaxq.nnx

Matrix = jaxq.QArray | jax.Array | np.ndarray  # [K, N]


class SideBySide(nnx.Module):
    """Layers with one input and concatenated outputs, whose weights no one matrix can hold."""

    def __init__(self, parts: list[nnx.Linear]) -> None:
        self.parts = nnx.List(parts)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([part(x) for part in self.parts], axis=-1)


def install_fused(layer: nnx.Linear, parts: list[Matrix]) -> nnx.Module:
    """Gives the abstract `layer` these columns, or returns a module to use in its place.

    Q4_K_M, for example, keeps more bits of some layers' values than of their queries and keys.
    """
    runs = [[parts[0]]]
    for part in parts[1:]:
        if _can_join(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    matrices = [run[0] if len(run) == 1 else _join(run) for run in runs]
    if len(matrices) == 1:
        return _install(layer, matrices[0])
    return SideBySide([_install(_abstract_linear(w, layer), w) for w in matrices])


def take_channels(w: Matrix, channels: np.ndarray) -> Matrix:
    return w[:, channels]


def _can_join(a: Matrix, b: Matrix) -> bool:
    if not isinstance(a, jaxq.QArray) or not isinstance(b, jaxq.QArray):
        return isinstance(a, jaxq.QArray) == isinstance(b, jaxq.QArray)
    kinds = {
        (w.format, w.group_size, w.zeros is None, jax.tree.structure(w.transform)) for w in (a, b)
    }
    shared = (jax.tree.leaves((w.transform, w.levels)) for w in (a, b))
    return len(kinds) == 1 and all(map(np.array_equal, *shared))


def _join(parts: list[Any]) -> Matrix:
    return jaxq.concatenate(parts) if isinstance(parts[0], jaxq.QArray) else jnp.hstack(parts)


def _abstract_linear(w: Matrix, like: nnx.Linear) -> nnx.Linear:
    linear = functools.partial(nnx.Linear, *w.shape, use_bias=False, param_dtype=like.param_dtype)
    return nnx.eval_shape(lambda: linear(rngs=nnx.Rngs(0)))


def _install(layer: nnx.Linear, w: Matrix) -> nnx.Linear:
    if isinstance(w, jaxq.QArray):
        jaxq.nnx.set_weights(layer, w)
    else:
        layer.kernel.set_value(w.astype(layer.param_dtype))
    return layer
