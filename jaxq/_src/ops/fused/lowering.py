"""When a fused call is one launch, and the call of its handler."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import TILE_N
from jaxq._src.ops.fused.operands import Operands, Options, result_types
from jaxq._src.ops.fused.unfused import normalized, unfused
from jaxq._src.ops.handlers import call, or_empty
from jaxq._src.ops.matmul.api import kernel_dtype
from jaxq._src.ops.override import AUTO
from jaxq._src.runtime import native

MOST_PARTS = 3
_MOST_TOKENS = 16
_LEAST_ARCHITECTURE = 80


def obstacle(platform: str, devices: int, x_shape: tuple[int, ...], options: Options) -> str | None:
    """Why the call runs as separate ones, or None if it is one launch."""
    if platform != "cuda" or native.obstacle(platform):
        return "only jaxq's CUDA kernels fuse"
    reasons = {
        "the GPU is older than Ampere": native.cuda_device()[0] < _LEAST_ARCHITECTURE,
        "XLA partitions the program": devices > 1,
        "a kernel is forced": options.kernel != AUTO,
        "x is not bfloat16": options.x_dtype != jnp.bfloat16,
        f"there are more than {_MOST_TOKENS} tokens": not _is_few(math.prod(x_shape[:-1])),
        "K is not a multiple of 8": x_shape[-1] % 8,
        "a slice starts inside a tile": any(part.first % TILE_N for part in options.parts),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_few(tokens: int) -> bool:
    return isinstance(tokens, int) and 0 < tokens <= _MOST_TOKENS  # It may be symbolic.


def lower_fused(
    platform: str, devices: int, operands: Operands, options: Options
) -> Sequence[jax.Array]:
    if obstacle(platform, devices, operands.x.shape, options):
        return unfused(operands, options)
    if operands.x.dtype != jnp.bfloat16:  # A float32 residual stream must not be rounded first.
        operands = normalized(operands, options)
    x, matrices, biases, gain, residual = operands
    parts = options.parts
    is_whole = [part.channels for part in parts] == [matrices[0].shape[-1]]
    if is_whole and gain is None and residual is None:  # matmul's own kernels take a bias.
        return unfused(operands, options)
    if gain is not None and gain.dtype != jnp.bfloat16:
        gain = gain.astype(jnp.float32)
    weights = [
        operand
        for part, bias in zip(parts, biases, strict=True)
        for operand in (*matrices[part.matrix]._handler_operands(), _optional(bias))
    ]
    return call(
        "fused_matmul",
        result_types(x, options),
        *weights,
        x,
        _optional(gain),
        _optional(residual),
        workspace_bytes=16 if gain is None else 2 * x.size + 64,
        format=matrices[0].format,
        group_size=np.int64(matrices[0].group_size),
        first_channels=np.array([part.first for part in parts], np.int64),
        channels=np.array([part.channels for part in parts], np.int64),
        gate=options.gate,
        epsilon=np.float32(options.epsilon),
        gain_offset=np.float32(options.gain_offset),
    )


def _optional(array: jax.Array | None) -> jax.Array:
    present = or_empty(array, jnp.float32)
    return present.astype(kernel_dtype(present.dtype))
