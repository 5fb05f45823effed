"""`matmul`: checks its arguments and brings them to the shapes that the primitive takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxq.array import QArray, check_qarray
from jaxq.checks import as_float_array
from jaxq.ops.operands import Operands, Options
from jaxq.ops.primitive import bind

_KERNEL_DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)


def matmul(
    x: ArrayLike, qw: QArray, bias: ArrayLike | None = None, *, out_dtype: DTypeLike | None = None
) -> jax.Array:
    """`x @ dequantize(qw) + bias`, accumulated in float32, straight from the packed weights.

    Gradients reach `x` and `bias`. The weights are frozen: their gradient is zero.

    Args:
        x: floats [..., K]. bfloat16, float16 and float32 are used as they are; other float
            types are converted to float32.
        qw: [K, N], or a stack [..., K, N], which broadcasts against `x` as in `jnp.matmul`.
        bias: floats [N], or [..., N] with the leading axes of `qw`.
        out_dtype: the result's float type; by default that of `x`.

    Returns:
        [..., N].
    """
    check_qarray(qw)
    x = as_float_array(x, "x")
    _check_contraction(x.shape, qw)
    out_dtype = jax.dtypes.canonicalize_dtype(x.dtype if out_dtype is None else out_dtype)
    if not jnp.issubdtype(out_dtype, jnp.floating):
        raise TypeError(f"out_dtype must be a floating-point type, got {out_dtype}")
    if bias is not None:
        bias = _broadcast_bias(as_float_array(bias, "bias"), qw)
    operands = Operands(x.astype(_kernel_dtype(x.dtype)), qw, bias)
    multiply = _multiply if qw.ndim == 2 else _multiply_stack
    return multiply(operands, Options(_kernel_dtype(out_dtype))).astype(out_dtype)


def _kernel_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(dtype if dtype in _KERNEL_DTYPES else jnp.float32)


def _check_contraction(x_shape: tuple[int, ...], qw: QArray) -> None:
    k, n = qw.shape[-2:]
    if x_shape[-1:] != (k,):
        hint = "; was the weight transposed? It must be [K, N]" if x_shape[-1:] == (n,) else ""
        raise ValueError(
            f"x has shape {x_shape}, but qw has shape {qw.shape} and needs x of [..., {k}]{hint}"
        )


def _broadcast_bias(bias: jax.Array, qw: QArray) -> jax.Array:
    shape = qw.channel_scales.shape
    if bias.shape not in (shape, shape[-1:]):
        raise ValueError(f"bias has shape {bias.shape}, but qw of shape {qw.shape} needs {shape}")
    return jnp.broadcast_to(bias.astype(_kernel_dtype(bias.dtype)), shape)


def _multiply(operands: Operands, options: Options) -> jax.Array:
    """For x [*stack, *tokens, K]."""
    x, qw, _ = operands
    if qw.transform is not None:
        rows = x.reshape(*qw.shape[:-2], -1 if x.size else 0, x.shape[-1])
        x = qw.transform.apply(rows).reshape(x.shape)
    return bind(operands._replace(x=x, qw=dataclasses.replace(qw, transform=None)), options)


def _multiply_stack(operands: Operands, options: Options) -> jax.Array:
    """Broadcasts as `jnp.matmul` does, without copying weights: such axes of x become tokens."""
    x, qw, bias = operands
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
    qw, bias = jax.tree.map(lambda leaf: jnp.squeeze(leaf, single), (qw, bias))

    rows = jnp.broadcast_to(rows, (*batch, *rows.shape[-2:]))
    front = list(range(len(paired)))
    y = _multiply(Operands(jnp.moveaxis(rows, paired, front), qw, bias), options)
    y = jnp.moveaxis(y, front, paired)
    return y[..., 0, :] if x.ndim == 1 else y
