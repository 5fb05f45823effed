"""Quantized matmul for JAX, straight from the packed bits."""

from jaxq import export, io, sharding  # noqa: F401
from jaxq._src import old_paths  # noqa: F401
from jaxq._src.accelerate.placing import dequantize, shard
from jaxq._src.accelerate.reporting import report
from jaxq._src.accelerate.running import accelerate
from jaxq._src.accelerate.scales import Scales
from jaxq._src.accelerate.tree import quantize_tree
from jaxq._src.array.codes import to_codes
from jaxq._src.array.from_codes import from_codes
from jaxq._src.array.joining import concatenate, stack
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.pack import pack
from jaxq._src.io.own.checkpoint import load, save
from jaxq._src.ops import scan as _scan  # noqa: F401
from jaxq._src.ops.attention.api import dot_product_attention
from jaxq._src.ops.cached.api import cached_attention
from jaxq._src.ops.cached.cache import KVCache
from jaxq._src.ops.experts.api import expert_mlp
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.ops.matmul.explain import explain
from jaxq._src.ops.override import use_kernel
from jaxq._src.ops.ragged.api import ragged_dot
from jaxq._src.quantize.fake import fake_quantize
from jaxq._src.quantize.rounding import quantize

__all__ = [
    "KVCache",
    "QArray",
    "Scales",
    "accelerate",
    "cached_attention",
    "concatenate",
    "dequantize",
    "dot_product_attention",
    "expert_mlp",
    "explain",
    "export",
    "fake_quantize",
    "from_codes",
    "load",
    "matmul",
    "pack",
    "quantize",
    "quantize_tree",
    "ragged_dot",
    "report",
    "save",
    "shard",
    "stack",
    "to_codes",
    "use_kernel",
]
