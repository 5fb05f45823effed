"""Quantized matmul for JAX, straight from the packed bits."""

from jaxq import export
from jaxq.array import QArray, stack
from jaxq.codes import dequantize, from_codes, to_codes
from jaxq.fake_quantization import fake_quantize
from jaxq.io.own.checkpoint import load, save
from jaxq.ops.attention.api import dot_product_attention
from jaxq.ops.explain import explain
from jaxq.ops.matmul import matmul
from jaxq.ops.override import use_kernel
from jaxq.ops.ragged.api import ragged_dot
from jaxq.quantization import quantize
from jaxq.sharding import shard
from jaxq.tree import quantize_tree

__all__ = [
    "QArray",
    "dequantize",
    "dot_product_attention",
    "explain",
    "export",
    "fake_quantize",
    "from_codes",
    "load",
    "matmul",
    "quantize",
    "quantize_tree",
    "ragged_dot",
    "save",
    "shard",
    "stack",
    "to_codes",
    "use_kernel",
]
