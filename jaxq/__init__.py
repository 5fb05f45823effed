"""Quantized matmul for JAX, straight from the packed bits."""

from jaxq.array import QArray, stack
from jaxq.codes import dequantize, from_codes, to_codes
from jaxq.ops.explain import explain
from jaxq.ops.matmul import matmul
from jaxq.ops.override import use_kernel
from jaxq.ops.ragged_dot import ragged_dot
from jaxq.quantization import quantize

__all__ = [
    "QArray",
    "dequantize",
    "explain",
    "from_codes",
    "matmul",
    "quantize",
    "ragged_dot",
    "stack",
    "to_codes",
    "use_kernel",
]
