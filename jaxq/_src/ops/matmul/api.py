"""`matmul`: checks its arguments and brings them to the shapes that the primitive takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.rescaled import Changes, Rescaled
from jaxq._src.formats.activations import FLOAT, check_activations
from jaxq._src.ops.matmul.operands import Operands, Options
from jaxq._src.ops.matmul.primitive import matmul_op
from jaxq._src.ops.matmul.rescaled import rescaled_matmul
from jaxq._src.ops.override import forced_kernel
from jaxq._src.runtime.checks import as_array, as_float_array
from jaxq._src.runtime.meshes import explicit_sharding, mesh_axes, vary_with, with_auto_axes

_KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
_CODE_DTYPES = (jnp.int8, jnp.int16)


def matmul(
    x: ArrayLike,
    qw: QArray | Rescaled,
    bias: ArrayLike | None = None,
    activations: str | None = None,
    x_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`x @ dequantize(qw) + bias`, accumulated in float32, straight from the packed weights.

    Gradients reach a float `x`, `bias` and `x_scale`, and pass straight through the quantization
    of activations. The weights are frozen, unless `Scales.attach` has given them trainable scales.

    Args:
        x: floats [..., K]. bfloat16, float16 and float32 are used as they are; other float
            types are converted to float32. int8 or int16 is taken as already quantized, if the
            weights take such activations.
        qw: [K, N], or a stack [..., K, N], which broadcasts against `x` as in `jnp.matmul`.
        bias: floats [N], or [..., N] with the leading axes of `qw`.
        activations: quantize a float `x` first, with a scale per token and group of the weights.
            int8 weights take "int8" or "int16"; int4 weights "int8", "int4" or "fp8"; fp8
            weights "fp8"; int2 and ternary weights "int8"; and sub1 weights none. The other
            formats take "int8" or "fp8", and int3, int5 and int6 also "int16". On a GPU, for
            those and in groups of 16, the rounded `x` is multiplied as float32, which is slower.
        x_scale: what an integer `x` is multiplied by: a scalar, or one per token, as [...] or
            [..., 1].
        out_dtype: the result's float type; by default that of `x`, or float32 for an integer `x`.
        out_sharding: how the result is sharded over a mesh's Explicit axes, as in `jnp.matmul`.
            By default it follows the tokens of `x` and the channels of `qw`.

    Returns:
        [..., N].
    """
    changes = None
    if isinstance(qw, Rescaled):
        changes, qw = qw.changes, qw.base
    check_qarray(qw)
    x = as_array(x, "x")
    x_dtype, activations = resolve_activations(x.dtype, qw, activations)
    check_contraction(x.shape, qw)
    if out_dtype is None:
        out_dtype = jnp.float32 if x.dtype in _CODE_DTYPES else x.dtype
    out_dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    if not jnp.issubdtype(out_dtype, jnp.floating):
        raise TypeError(f"out_dtype must be a floating-point type, got {out_dtype}")
    if bias is not None:
        bias = broadcast_bias(as_float_array(bias, "bias"), qw)
    if x_scale is not None:
        x_scale = _per_token(as_float_array(x_scale, "x_scale"), x)
    if out_sharding is not None:
        x = _leave_to_channels(x, out_sharding)
    x, bias, x_scale = vary_with((x.astype(x_dtype), bias, x_scale), qw)
    options = Options(kernel_dtype(out_dtype), forced_kernel(), activations)
    multiply = _multiply if qw.ndim == 2 else _multiply_stack
    y = multiply(Operands(x, qw, bias, x_scale), options, changes).astype(out_dtype)
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def resolve_activations(
    x_dtype: np.dtype, qw: QArray, activations: str | None
) -> tuple[np.dtype, str]:
    """The dtype in which the kernels read x, and the type in which they multiply it."""
    if jnp.issubdtype(x_dtype, jnp.floating):
        check_activations(activations, qw.codec)
        return kernel_dtype(x_dtype), activations or FLOAT
    if x_dtype not in _CODE_DTYPES:
        raise TypeError(f"x must have a floating-point dtype, int8 or int16, got {x_dtype}")
    if activations not in (None, x_dtype.name):
        raise ValueError(
            f"an {x_dtype} x is already quantized, so activations must be None or "
            f"{x_dtype.name!r}; got {activations!r}"
        )
    check_activations(x_dtype.name, qw.codec, f"an {x_dtype} x")
    if qw.transform is not None:
        raise ValueError(
            f"qw has an input transform, which an {x_dtype} x cannot go through; pass a float x "
            f"with activations={x_dtype.name!r}"
        )
    return x_dtype, x_dtype.name


def kernel_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(dtype if dtype in _KERNEL_DTYPES else jnp.float32)


def check_contraction(x_shape: tuple[int, ...], qw: QArray) -> None:
    k, n = qw.shape[-2:]
    if x_shape[-1:] != (k,):
        hint = "; was the weight transposed? It must be [K, N]" if x_shape[-1:] == (n,) else ""
        raise ValueError(
            f"x has shape {x_shape}, but qw has shape {qw.shape} and needs x of [..., {k}]{hint}"
        )


def broadcast_bias(bias: jax.Array, qw: QArray, name: str = "bias") -> jax.Array:
    shape = qw.channel_scales.shape
    if bias.shape not in (shape, shape[-1:]):
        raise ValueError(f"{name} has shape {bias.shape}, but qw of shape {qw.shape} needs {shape}")
    return jnp.broadcast_to(bias.astype(kernel_dtype(bias.dtype)), shape)


def _per_token(x_scale: jax.Array, x: jax.Array) -> jax.Array:
    if x.dtype not in _CODE_DTYPES:
        raise ValueError(f"x_scale is only for an int8 or int16 x, but x is {x.dtype}")
    tokens = x.shape[:-1]
    if x_scale.shape not in ((), tokens, (*tokens, 1)):
        raise ValueError(
            f"x_scale has shape {x_scale.shape}, but x of shape {x.shape} needs (), {tokens} or "
            f"{(*tokens, 1)}"
        )
    return x_scale.astype(jnp.float32).reshape(tokens if x_scale.ndim else ())


def _leave_to_channels(x: jax.Array, out_sharding: NamedSharding | jax.P) -> jax.Array:
    """Gathers x over the mesh axes that are to split N, so that the weights need not be."""
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    if not isinstance(spec, jax.P):
        raise TypeError(f"out_sharding must be a NamedSharding or a PartitionSpec, got {spec!r}")
    if (sharding := explicit_sharding(x)) is None:
        return x
    channels = mesh_axes(spec, x.ndim)[-1]
    *tokens, inputs = mesh_axes(sharding.spec, x.ndim)
    kept = (tuple(axis for axis in axes if axis not in channels) for axes in tokens)
    gathered: jax.Array = jax.sharding.reshard(x, sharding.update(spec=jax.P(*kept, inputs)))
    return gathered


def _multiply(operands: Operands, options: Options, changes: Changes | None) -> jax.Array:
    """For x [*stack, *tokens, K]."""
    x, qw = operands.x, operands.qw
    if changes is not None:
        return rescaled_matmul(operands, changes, options)
    if qw.transform is not None:
        x = with_auto_axes(_transform, jax.typeof(x).sharding.spec, x, qw)
    return matmul_op(operands._replace(x=x, qw=dataclasses.replace(qw, transform=None)), options)


def _transform(x: jax.Array, qw: QArray) -> jax.Array:
    assert qw.transform is not None
    rows = x.reshape(*qw.shape[:-2], -1 if x.size else 0, x.shape[-1])
    return qw.transform.apply(rows).reshape(x.shape)


def _multiply_stack(operands: Operands, options: Options, changes: Changes | None) -> jax.Array:
    """Broadcasts as `jnp.matmul` does, without copying weights: such axes of x become tokens."""
    x, qw, bias, x_scale = operands
    rows = jnp.atleast_2d(x)
    try:
        batch = jnp.broadcast_shapes(rows.shape[:-2], qw.shape[:-2])
    except ValueError:
        raise ValueError(
            f"the leading axes of x, {x.shape}, do not broadcast with those of qw, {qw.shape}"
        ) from None
    stack = (1,) * (len(batch) + 2 - qw.ndim) + qw.shape[:-2]
    paired = [axis for axis, size in enumerate(stack) if size != 1]
    single = [axis for axis, size in enumerate(qw.shape[:-2]) if size == 1]
    qw, bias, changes = jax.tree.map(lambda leaf: jnp.squeeze(leaf, single), (qw, bias, changes))

    rows = jnp.broadcast_to(rows, (*batch, *rows.shape[-2:]))
    front = list(range(len(paired)))
    if x_scale is not None and x_scale.ndim:
        x_scale = jnp.moveaxis(jnp.broadcast_to(x_scale, rows.shape[:-1]), paired, front)
    y = _multiply(Operands(jnp.moveaxis(rows, paired, front), qw, bias, x_scale), options, changes)
    y = jnp.moveaxis(y, front, paired)
    return y[..., 0, :] if x.ndim == 1 else y


QArray._matmul = Rescaled._matmul = matmul  # For `x @ qw`.
