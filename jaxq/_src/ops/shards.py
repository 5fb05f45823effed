"""How the two primitives are split over devices, and what each device computes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.activations import FLOAT, quantize_groups
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.ops.matmul.lowering import finish, lower_matmul
from jaxq._src.ops.matmul.operands import Operands, Options, result_shape, token_axes
from jaxq._src.ops.ragged import lowering as ragged_lowering
from jaxq._src.ops.ragged.groups import effective_sizes
from jaxq._src.ops.ragged.lowering import RaggedOperands, RaggedOptions, lower_ragged_dot
from jaxq._src.ops.split import K, N, Product, Split
from jaxq._src.runtime.meshes import MeshAxes

_EXPERTS = "experts"
_FLOAT32 = np.dtype(np.float32)


def describe_matmul(operands: Operands, options: Options) -> Product:
    stack = [f"stack{axis}" for axis in range(operands.qw.ndim - 2)]
    rows = [*stack, *(f"tokens{axis}" for axis in token_axes(operands))]
    inputs, outputs = (N, K) if options.transposed else (K, N)
    names = (
        jax.P(*rows, inputs),
        operands.qw._leaf_specs(*stack, K, N),
        jax.tree.map(lambda _: jax.P(*stack, N), operands.bias),
        jax.tree.map(lambda scale: jax.P(*rows[: scale.ndim]), operands.x_scale),
    )
    shape = result_shape(operands, options)
    return Product(operands, Operands._make(names), jax.P(*rows, outputs), shape)


def matmul_shard(
    platform: str, operands: Operands, options: Options, _: Split, summed_over: MeshAxes
) -> jax.Array:
    if not summed_over:
        return lower_matmul(platform, operands, options)
    x, qw, x_scale = operands.x, operands.qw, operands.x_scale
    activations = options.activations
    quantizes = activations != FLOAT and jnp.issubdtype(x.dtype, jnp.floating)
    if quantizes and qw.group_size == PER_CHANNEL:  # A token's scale needs every device's inputs.
        codes, scales = quantize_groups(x, activations, summed_over)
        x, x_scale = codes.astype(_holder_of_codes(options)), scales[..., 0]
        activations = FLOAT if activations == "fp8" else x.dtype.name
    in_float32 = dataclasses.replace(options, out_dtype=_FLOAT32, activations=activations)
    term = lower_matmul(platform, Operands(x, qw), in_float32)
    return finish(jax.lax.psum(term, summed_over), operands._replace(x_scale=x_scale), options)


def describe_ragged_dot(operands: RaggedOperands, options: RaggedOptions) -> Product:
    """Rows are never split, since which of them an expert takes is known only at run time."""
    inputs, outputs = (N, K) if options.transposed else (K, N)
    names = jax.P(None, inputs), operands.qw._leaf_specs(_EXPERTS, K, N), jax.P(None)
    shape = ragged_lowering.result_shape(operands, options)
    return Product(operands, RaggedOperands._make(names), jax.P(None, outputs), shape)


def ragged_dot_shard(
    platform: str,
    operands: RaggedOperands,
    options: RaggedOptions,
    split: Split,
    summed_over: MeshAxes,
) -> jax.Array:
    if not summed_over:
        return lower_ragged_dot(platform, operands, options)
    x, qw, sizes = operands
    in_float32 = dataclasses.replace(options, out_dtype=_FLOAT32)
    if _EXPERTS in split:
        # The rows of this device's experts move to the front. The others give zeros.
        by_device = effective_sizes(sizes, x.shape[0]).reshape(-1, qw.shape[0])
        device = jax.lax.axis_index(split[_EXPERTS])
        totals = by_device.sum(axis=1)
        first = (totals.cumsum() - totals)[device]
        own = RaggedOperands(jnp.roll(x, -first, axis=0), qw, by_device[device])
        term = jnp.roll(lower_ragged_dot(platform, own, in_float32), first, axis=0)
    else:
        term = lower_ragged_dot(platform, operands, in_float32)
    y: jax.Array = jax.lax.psum(term, summed_over)
    return y.astype(options.out_dtype)


def _holder_of_codes(options: Options) -> np.dtype:
    """A type of x that the kernels take, and that holds the activations' codes exactly."""
    if options.activations == "fp8":
        return options.out_dtype if options.out_dtype == jnp.bfloat16 else _FLOAT32
    return np.dtype(np.int16 if options.activations == "int16" else np.int8)
