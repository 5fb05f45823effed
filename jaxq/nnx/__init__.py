"""Quantized layers for Flax NNX, and the conversion of whole models."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ModuleNotFoundError(
        "jaxq.nnx needs Flax: install jaxq with its `flax` extra, jaxq[flax]", name="flax"
    ) from error

from jaxq.nnx.convert import pack_model, quantize_model
from jaxq.nnx.experts import Experts
from jaxq.nnx.install import set_weights
from jaxq.nnx.layers import Linear
from jaxq.nnx.lora import add_lora, merge_lora
from jaxq.nnx.weights import Packed

__all__ = [
    "Experts",
    "Linear",
    "Packed",
    "add_lora",
    "merge_lora",
    "pack_model",
    "quantize_model",
    "set_weights",
]
