"""When a fused call is one launch, and the call of its handler."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.activations import FLOAT
from jaxq._src.formats.layout import TILE_N
from jaxq._src.ops.fused.operands import NO_GATE, Operands, Options, result_types
from jaxq._src.ops.fused.unfused import normalized, unfused
from jaxq._src.ops.handlers import call, or_empty
from jaxq._src.ops.matmul.api import kernel_dtype
from jaxq._src.ops.matmul.plan import plan_matmul
from jaxq._src.ops.override import AUTO
from jaxq._src.runtime import native

MOST_PARTS = 3
_MOST_TOKENS, _MOST_CPU_TOKENS = 16, 2**30
# Up to this many, a GEMM multiplies the parts together. With more, each fills the GPU.
_MOST_TOKENS_TOGETHER = 256
_LEAST_ARCHITECTURE = 80
_TOO_MANY_TOKENS = f"there are more than {_MOST_TOKENS} tokens"


def describe_launches(
    platform: str, devices: int, x_shape: tuple[int, ...], options: Options
) -> str:
    reason = _obstacle(platform, devices, x_shape, options)
    if _multiplies_together(reason, x_shape, options):
        return f"one launch for the matmuls, and XLA's for the rest, because {reason}"
    return f"separate calls, because {reason}" if reason else "one launch"


def _obstacle(
    platform: str, devices: int, x_shape: tuple[int, ...], options: Options
) -> str | None:
    """Why the call is not one launch, or None if it is."""
    if native.obstacle(platform):
        return "jaxq's kernels cannot run"
    reasons = {
        "XLA partitions the program": devices > 1,
        "a kernel is forced": options.kernel != AUTO,
        "a slice starts inside a tile": any(part.first % TILE_N for part in options.parts),
    }
    if platform == "cpu":
        dtypes = (
            options.x_dtype,
            options.out_dtype or jnp.float32,
            *(p.dtype for p in options.parts),
        )
        reasons |= {
            "its types are not of 16 or 32 bits": any(kernel_dtype(one) != one for one in dtypes),
            "its size is symbolic or huge": not _has_at_most(_MOST_CPU_TOKENS, x_shape),
        }
    else:
        reasons |= {
            "the GPU is older than Ampere": native.oldest_cuda_architecture() < _LEAST_ARCHITECTURE,
            "x is quantized": options.activations is not None,
            "x is not bfloat16": options.x_dtype != jnp.bfloat16,
            "K is not a multiple of 8": bool(x_shape[-1] % 8),
            _TOO_MANY_TOKENS: not _has_at_most(_MOST_TOKENS, x_shape),
        }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _multiplies_together(obstacle: str | None, x_shape: tuple[int, ...], options: Options) -> bool:
    several = len(options.parts) > 1
    return obstacle == _TOO_MANY_TOKENS and several and _has_at_most(_MOST_TOKENS_TOGETHER, x_shape)


def _has_at_most(limit: int, x_shape: tuple[int, ...]) -> bool:
    tokens = math.prod(x_shape[:-1])
    return isinstance(tokens, int) and 0 < tokens <= limit  # It may be symbolic.


def lower_fused(
    platform: str, devices: int, operands: Operands, options: Options
) -> Sequence[jax.Array]:
    if obstacle := _obstacle(platform, devices, operands.x.shape, options):
        together = _multiplies_together(obstacle, operands.x.shape, options)
        return unfused(operands, options, _multiply_together if together else None)
    if operands.x.dtype != options.x_dtype:  # A float32 residual stream must not be rounded first.
        operands = normalized(operands, options)
    is_whole = [part.channels for part in options.parts] == [operands.matrices[0].shape[-1]]
    if is_whole and operands.gain is None and operands.residual is None:
        return unfused(operands, options)  # matmul's own kernels take a bias.
    return _call_handler(platform, operands, options)


def _multiply_together(operands: Operands, options: Options) -> Sequence[jax.Array]:
    products_only = dataclasses.replace(options, gate=NO_GATE, out_dtype=None)
    return _call_handler("cuda", operands._replace(residual=None), products_only)


def _workspace_bytes(operands: Operands, options: Options) -> int:
    """For a GEMM's partial sums, or for normed tokens. It is never empty."""
    x = operands.x
    if _has_at_most(_MOST_TOKENS, x.shape):
        return 16 if operands.gain is None else 2 * x.size + 64
    gemms = {"wgmma" if has_wgmma else "mma" for *_, has_wgmma in native.cuda_cards()}
    tokens, channels = math.prod(x.shape[:-1]), sum(part.channels for part in options.parts)
    plans = (
        plan_matmul("cuda", tokens, x.dtype, operands.matrices[0], FLOAT, gemm, False, channels)
        for gemm in gemms
    )
    return max(16, *(plan.workspace_bytes for plan in plans))


def _call_handler(platform: str, operands: Operands, options: Options) -> Sequence[jax.Array]:
    x, matrices, biases, gain, residual = operands
    parts = options.parts
    if gain is not None and gain.dtype != jnp.bfloat16:
        gain = gain.astype(jnp.float32)
    weights = [
        operand
        for part, bias in zip(parts, biases, strict=True)
        for operand in (*matrices[part.matrix]._handler_operands(), _optional(bias))
    ]
    own: dict[str, Any] = {"activations": options.activations or FLOAT}
    if platform == "cuda":
        own = {"workspace_bytes": _workspace_bytes(operands, options)}
    return call(
        "fused_matmul",
        result_types(x, options),
        *weights,
        x,
        _optional(gain),
        _optional(residual),
        **own,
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
