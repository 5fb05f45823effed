"""Checks on users' arguments that several entry points share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def as_array(value: ArrayLike, name: str) -> jax.Array:
    try:
        with jax.ensure_compile_time_eval():  # Keeps constants concrete, for `require`.
            array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}") from error
    # Without jax_enable_x64, JAX wraps 64-bit integers around.
    narrowed = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.itemsize == 8
    if narrowed and not np.array_equal(value, array):
        raise ValueError(f"{name} holds integers that do not fit {array.dtype}")
    return array


def as_float_array(value: ArrayLike, name: str) -> jax.Array:
    array = as_array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {array.dtype}")
    return array


def check_matrix(array: jax.Array, name: str) -> None:
    if array.ndim < 2 or 0 in array.shape:
        raise ValueError(f"{name} must have shape [..., K, N] and not be empty, got {array.shape}")


def require(array: jax.Array, holds: Callable[[jax.Array], jax.Array], message: str) -> None:
    """Raises unless `holds` is true of every element. Traced values cannot be checked."""
    if not isinstance(array, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            if not holds(array).all():
                raise ValueError(message)


@jax.jit
def is_finite_float32(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array.astype(jnp.float32)).all()
