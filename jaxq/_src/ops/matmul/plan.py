"""Chooses how a matmul runs. The lowering follows the plan, and `explain` prints it."""

import dataclasses
import functools
import math

import jax
import numpy as np

from jaxq._src.array.qarray import QArray
from jaxq._src.formats.activations import FLOAT
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.runtime import native

PLAIN_JAX = "plain JAX"
DEQUANTIZE = "dequantize + dot"

_CODE_PRODUCT_FORMATS = ("int8", "int4", "fp8", "int2", "ternary")
_SMALLEST_CODE_PRODUCT_GROUP = 32  # An 8-bit mma sums this many inputs, which share their scales.
_FIRST_WITH_TENSOR_CORES = 75
_NOT_BYTES = ("fp8", "nf4", "sub1")  # Whose levels are not small integers.


@dataclasses.dataclass(frozen=True)
class Plan:
    kernel: str
    reason: str
    workspace_bytes: int = 0


def count_tokens(x_shape: tuple[int, ...], qw: QArray) -> int:
    """M: how many rows of the primitive's x meet each matrix of `qw`."""
    return math.prod(x_shape[qw.ndim - 2 : -1])


def rounds_in_jax(platform: str, qw: QArray, activations: str, kernel: str) -> bool:
    """Whether x is first turned into the float32 values that its codes stand for."""
    # The CPU's kernels take every pair.
    in_kernel = platform == "cpu" and kernel != "dequantize" and not native.obstacle(platform)
    return activations != FLOAT and not in_kernel and not _has_code_product(qw)


def _has_code_product(qw: QArray) -> bool:
    """As `takes` in cc/formats/formats.h."""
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
    channels: int | None = None,
    card: native.Card | None = None,
) -> Plan:
    """Raises ValueError if `kernel` names one that cannot serve the call.

    `channels` stands for N in a fused call of several matrices like `qw`. The plan names the
    kernel of `card`, or else of the first GPU, and its workspace serves every GPU.
    """
    if reason := native.obstacle(platform):
        return Plan(PLAIN_JAX, f"jaxq cannot use its kernels: {reason}")
    if kernel == "dequantize":
        return Plan(DEQUANTIZE, "it was asked for")
    # A symbolic size is planned as a large one, whose workspace serves any.
    m = tokens if isinstance(tokens, int) else 2**20
    if platform == "cpu":
        return _plan_for_cpu(m, x_dtype, qw, activations)
    *stack, k, n = qw.shape
    matrices = math.prod(stack)

    def plan(card: native.Card, kernel: str = kernel) -> Plan:
        name, reason, staged_per_token, exchange_bytes = native.module("cpu").plan_cuda(
            format=qw.format,
            x_dtype=x_dtype.name,
            activations=activations,
            kernel=kernel,
            stack=max(matrices, 1) if isinstance(matrices, int) else 1,
            m=m,
            n=channels or n,
            k=k,
            group_size=qw.group_size,
            has_zeros=qw.zeros is not None,
            device=card,
            ragged=ragged,
        )
        x_matrices = 1 if ragged else matrices
        # The handler rounds a matrix's tokens up to a multiple of 4.
        staged_bytes = staged_per_token and staged_per_token * x_matrices * (tokens + 3)
        return Plan(
            DEQUANTIZE if name == "dequantize" else name, reason, exchange_bytes + staged_bytes
        )

    plans = native.for_cuda_cards(plan)
    if any(own.kernel != DEQUANTIZE for own in plans.values()):
        # One program serves every card. Its handler then takes a fused kernel on all of them.
        for other, own in plans.items():
            if own.kernel == DEQUANTIZE:
                plans[other] = plan(
                    other, "mma" if other[0] >= _FIRST_WITH_TENSOR_CORES else "dp4a"
                )
    named = next(iter(plans.values())) if card is None else plans.get(card) or plan(card)
    sizes = (own.workspace_bytes for own in plans.values())
    return dataclasses.replace(named, workspace_bytes=functools.reduce(jax.core.max_dim, sizes))


def _plan_for_cpu(m: int, x_dtype: np.dtype, qw: QArray, activations: str) -> Plan:
    def plan(fits_bytes: bool) -> Plan:
        traits = x_dtype.name == "bfloat16", qw.zeros is not None, fits_bytes
        return Plan(*native.module("cpu").plan_cpu(m, activations, qw.format, *traits))

    usual = plan(fits_bytes=qw.format not in _NOT_BYTES)
    # The handler looks at a matrix's own table, which may be traced here.
    if qw.levels is None or (other := plan(fits_bytes=False)) == usual:
        return usual
    condition = f"if the table is int8 times a power of two, as IQ4's is, and else {other.kernel}"
    return Plan(usual.kernel, f"{usual.reason} {condition}")
