"""Quantized layers for Flax NNX, and the conversion of whole models."""

from jaxq._src.flax.nnx.convert import pack_model, quantize_model
from jaxq._src.flax.nnx.experts import Experts
from jaxq._src.flax.nnx.install import set_weights
from jaxq._src.flax.nnx.layers import Linear
from jaxq._src.flax.nnx.lora import add_lora, merge_lora
from jaxq._src.flax.nnx.mixture import expert_mlp
from jaxq._src.flax.nnx.weights import Packed

__all__ = [
    "Experts",
    "Linear",
    "Packed",
    "add_lora",
    "expert_mlp",
    "merge_lora",
    "pack_model",
    "quantize_model",
    "set_weights",
]
