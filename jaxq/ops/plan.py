"""Chooses how a matmul runs. The lowering follows the plan, and `explain` prints it."""

import dataclasses
import math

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


def plan_matmul(platform: str, tokens: int, qw: QArray) -> Plan:
    if reason := native.obstacle(platform):
        return Plan(PLAIN_JAX, f"jaxq cannot use its kernels: {reason}")
    if not isinstance(tokens, int):
        tokens = 2**31  # A symbolic size takes a path that serves any size.
    k, n = qw.shape[-2:]
    cpu = native.module("cpu")
    if platform == "cpu":
        return Plan(*cpu.plan_cpu(tokens))
    return Plan(*cpu.plan_cuda(qw.format, tokens, n, k, _architecture()))


def _architecture() -> int:
    """The local GPUs' compute capability times ten; without any, the H100's."""
    devices = native.cuda_devices()
    return round(10 * float(devices[0].compute_capability)) if devices else 90
