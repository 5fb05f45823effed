"""Chooses how a matmul runs. The lowering follows the plan, and `explain` prints it."""

import dataclasses
import math

import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.runtime import native

PLAIN_JAX = "plain JAX"
DEQUANTIZE = "dequantize + dot"

_CODE_PRODUCT_FORMATS = ("int8", "int4", "fp8", "int2", "ternary")
_SMALLEST_CODE_PRODUCT_GROUP = 32  # An 8-bit mma sums this many inputs, which share their scales.


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: str
    reason: str
    workspace_bytes: int = 0


def count_tokens(x_shape: tuple[int, ...], qw: QArray) -> int:
    """M: how many rows of the primitive's x meet each matrix of `qw`."""
    return math.prod(x_shape[qw.ndim - 2 : -1])


def has_code_product(qw: QArray) -> bool:
    """Whether kernels multiply its codes by those of activations: `takes` in cc/formats/formats.h.

    Other weights meet the float32 values that quantized activations stand for.
    """
    groups_suit = qw.group_size == PER_CHANNEL or qw.group_size >= _SMALLEST_CODE_PRODUCT_GROUP
    return qw.format in _CODE_PRODUCT_FORMATS and groups_suit


def plan_matmul(
    platform: str,
    tokens: int,
    x_dtype: np.dtype,
    qw: QArray,
    activations: str,
    kernel: str,
    ragged: bool = False,
) -> Plan:
    """Raises ValueError if `kernel` names one that cannot serve the call."""
    if reason := native.obstacle(platform):
        return Plan(PLAIN_JAX, f"jaxq cannot use its kernels: {reason}")
    if kernel == "dequantize":
        return Plan(DEQUANTIZE, "it was asked for")
    # A symbolic size is planned as a large one, whose workspace serves any.
    m = tokens if isinstance(tokens, int) else 2**20
    cpu = native.module("cpu")
    if platform == "cpu":
        return Plan(*cpu.plan_cpu(m, activations, format=qw.format))
    *stack, k, n = qw.shape
    matrices = math.prod(stack)
    name, reason, workspace_per_token = cpu.plan_cuda(
        format=qw.format,
        x_dtype=x_dtype.name,
        activations=activations,
        kernel=kernel,
        stack=max(matrices, 1) if isinstance(matrices, int) else 1,
        m=m,
        n=n,
        k=k,
        group_size=qw.group_size,
        has_zeros=qw.zeros is not None,
        device=native.cuda_device(),
        ragged=ragged,
    )
    x_matrices = 1 if ragged else matrices
    # The handler rounds a matrix's tokens up to a multiple of 4.
    workspace_bytes = workspace_per_token and workspace_per_token * x_matrices * (tokens + 3)
    return Plan(DEQUANTIZE if name == "dequantize" else name, reason, workspace_bytes)
