"""The product with weights whose scales are being trained, in plain JAX."""

import functools

import jax
import jax.numpy as jnp

from jaxq._src.array.rescaled import Changes, Rescaled
from jaxq._src.formats.activations import FLOAT
from jaxq._src.ops.matmul.lowering import finish
from jaxq._src.ops.matmul.operands import Operands, Options
from jaxq._src.quantize.fake import fake_quantize_activations


def rescaled_matmul(operands: Operands, changes: Changes, options: Options) -> jax.Array:
    x, activations = operands.x, options.activations
    if not jnp.issubdtype(x.dtype, jnp.floating):
        x, activations = x.astype(jnp.float32), FLOAT
    return finish(_dot(x, Rescaled(operands.qw, changes), activations), operands, options)


@functools.partial(jax.jit, static_argnums=2)
@functools.partial(jax.checkpoint, static_argnums=2)
def _dot(x: jax.Array, w: Rescaled, activations: str) -> jax.Array:
    """For x [*stack, *tokens, K]. The backward pass builds the floats again, and keeps none."""
    # The barrier keeps XLA from unpacking every layer's codes at once.
    x, w = jax.lax.optimization_barrier((x, w))
    if (transform := jax.lax.stop_gradient(w.base.transform)) is not None:
        x = transform.apply(x.reshape(*w.shape[:-2], -1, x.shape[-1])).reshape(x.shape)
    if activations != FLOAT:
        x = fake_quantize_activations(x, activations, w.base.group_size)
    weights, stack = w.after_transform().astype(x.dtype), tuple(range(w.ndim - 2))
    axes = ((x.ndim - 1,), (w.ndim - 2,)), (stack, stack)
    return jax.lax.dot_general(x, weights, axes, preferred_element_type=jnp.float32)
