"""Makes Flax's float layers call the marked matmul, through the hooks that they offer for that."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxq._src.calibrate.marker import marked_matmul, replicate
from jaxq._src.ops.contraction import Axes, Folding, einsum_folding


def mark_layer(layer: Any, kind: type, numbers: jax.Array) -> None:
    """Changes a layer of this Flax `kind` in place. Each matrix of its kernel has a number."""
    # In a Variable of the kernel's type, so that whatever slices a stack of kernels slices it too.
    layer.matrix_numbers = nnx.clone(layer.kernel, graph=True)
    layer.matrix_numbers.set_raw_value(numbers)
    for hook in ("dot_general", "einsum_op"):
        vars(layer).pop(hook, None)
    object.__setattr__(layer, "__class__", _marked_class(layer.__class__, kind))


@functools.cache
def _marked_class(cls: type, kind: type) -> type:
    metaclass: Any = type(cls)
    # Flax's own __call__, since that of a trainable quantized layer has no hooks.
    hooks = {"__call__": kind.__call__, "dot_general": _dot_general, "einsum_op": _einsum}
    marked: type = metaclass(cls.__name__, (cls,), hooks)
    return marked


def _dot_general(
    layer: Any,
    x: jax.Array,
    kernel: jax.Array,
    dimensions: tuple[tuple[Axes, Axes], tuple[Axes, Axes]],
    **options: Any,
) -> jax.Array:
    (x_inputs, inputs), (x_batch, batch) = dimensions
    # This checks the shapes, with the float layer's own errors.
    result = jax.eval_shape(lambda: jax.lax.dot_general(x, kernel, dimensions, **options))
    x_tokens = [axis for axis in range(x.ndim) if axis not in (*x_batch, *x_inputs)]
    x = x.transpose(*x_batch, *x_tokens, *x_inputs)
    y = _contract(layer, x, kernel, Folding(kernel.shape, inputs, batch), result.dtype)
    return _shard_like(y, result)


def _einsum(
    layer: Any, equation: str, x: jax.Array, kernel: jax.Array, **options: Any
) -> jax.Array:
    folding = einsum_folding(equation, kernel.shape)
    if folding is None or folding != einsum_folding(layer.einsum_str, kernel.shape):
        return jnp.einsum(equation, x, kernel, **options)
    result = jax.eval_shape(lambda: jnp.einsum(equation, x, kernel, **options))
    x_term, kernel_term, result_term = equation.replace(" ", "").replace("->", ",").split(",")
    batch, inputs, outputs = (
        "".join(kernel_term[axis] for axis in axes)
        for axes in (folding.batch, folding.inputs, folding.outputs)
    )
    tokens = "".join(label for label in x_term if label not in kernel_term)
    x = jnp.einsum(f"{x_term}->{batch}{tokens}{inputs}", x)
    y = _contract(layer, x, kernel, folding, result.dtype)
    return _shard_like(jnp.einsum(f"{batch}{tokens}{outputs}->{result_term}", y), result)


def _contract(
    layer: Any, x: jax.Array, kernel: jax.Array, folding: Folding, dtype: Any
) -> jax.Array:
    """[*batch, *tokens, *inputs] -> [*batch, *tokens, *outputs]."""
    x, matrices = replicate(x), folding.fold(replicate(kernel))
    leading = x.shape[: -len(folding.inputs)]
    numbers = layer.matrix_numbers.get_raw_value()
    if numbers.shape != matrices.shape[:-2] or numbers.dtype != jnp.int32:
        raise ValueError(
            "calibration cannot follow a stacked kernel that is sliced or cast apart from the "
            "rest of its layer; select Variables by their type, not by their name"
        )
    y = marked_matmul(x.reshape(*leading, matrices.shape[-2]), matrices, numbers, dtype)
    return y.reshape(*leading, *folding.sizes(folding.outputs))


def _shard_like(y: jax.Array, result: Any) -> jax.Array:
    if result.sharding is not None and any(result.sharding.spec):
        y = jax.sharding.reshard(y, result.sharding)
    return y
