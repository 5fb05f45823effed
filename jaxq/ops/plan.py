"""Chooses how a matmul runs. The lowering follows the plan, and `explain` prints it."""

import dataclasses
import math

import numpy as np

from jaxq.array import QArray
from jaxq.ops import native

PLAIN_JAX = "plain JAX"
DEQUANTIZE = "dequantize + dot"


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: str
    reason: str


def count_tokens(x_shape: tuple[int, ...], qw: QArray) -> int:
    """M: how many rows of the primitive's x meet each matrix of `qw`."""
    return math.prod(x_shape[qw.ndim - 2 : -1])


def plan_matmul(platform: str, tokens: int, x_dtype: np.dtype, qw: QArray) -> Plan:
    if reason := native.obstacle(platform):
        return Plan(PLAIN_JAX, f"jaxq cannot use its kernels: {reason}")
    if not isinstance(tokens, int):
        tokens = 2**31  # A symbolic size takes a path that serves any size.
    cpu = native.module("cpu")
    if platform == "cpu":
        return Plan(*cpu.plan_cpu(tokens))
    *stack, k, n = qw.shape
    matrices = math.prod(stack)
    return Plan(
        *cpu.plan_cuda(
            format=qw.format,
            x_dtype=x_dtype.name,
            stack=matrices if isinstance(matrices, int) else 1,
            m=tokens,
            n=n,
            k=k,
            group_size=qw.group_size,
            has_zeros=qw.zeros is not None,
            device=native.cuda_device(),
        )
    )
