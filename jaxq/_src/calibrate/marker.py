"""A matmul that can be found again in a jaxpr, with the numbers of the matrices that it reads."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

NO_MATRIX = -1  # The number in a branch that is not taken.

marked_p = Primitive("jaxq_calibrated_matmul")


def marked_matmul(x: jax.Array, w: jax.Array, numbers: jax.Array, dtype: DTypeLike) -> jax.Array:
    """[*batch, *tokens, K] @ [*batch, K, N], where `numbers` is int32 [*batch]."""
    y: jax.Array = marked_p.bind(x, w, numbers, dtype=jnp.dtype(dtype))
    return y


def replicate(array: jax.Array) -> jax.Array:
    """Gathers a traced array whose type is sharded. Calibration works on whole matrices."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    whole: jax.Array = jax.sharding.reshard(array, sharding.update(spec=jax.P()))
    return whole


def _multiply(x: jax.Array, w: jax.Array, numbers: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    """What runs where calibration cannot pause, such as in a `while_loop`."""
    tokens = math.prod(x.shape[numbers.ndim : -1])
    y = jnp.matmul(x.reshape(*numbers.shape, tokens, x.shape[-1]), w, preferred_element_type=dtype)
    return y.reshape(*x.shape[:-1], w.shape[-1])


def _abstract_eval(x: Any, w: Any, numbers: Any, *, dtype: DTypeLike) -> Any:
    return x.update(shape=(*x.shape[:-1], w.shape[-1]), dtype=dtype, weak_type=False)


def _batch(
    operands: tuple[jax.Array, ...], axes: tuple[Any, ...], *, dtype: DTypeLike
) -> tuple[jax.Array, int]:
    x, w, numbers = operands
    if axes[1] is None and axes[2] is None:  # More tokens for the same matrices.
        x = jnp.moveaxis(x, axes[0], numbers.ndim)
        return marked_matmul(x, w, numbers, dtype), numbers.ndim
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    x, w, numbers = (batching.bdim_at_front(operand, axis, size) for operand, axis in pairs)
    return marked_matmul(x, w, numbers, dtype), 0


marked_p.def_impl(_multiply)
marked_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(marked_p, mlir.lower_fun(_multiply, multiple_results=False))
batching.primitive_batchers[marked_p] = _batch
