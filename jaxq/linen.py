"""Quantized layers for Flax Linen, and the conversion of whole models."""

from jaxq._src.flax.linen.convert import pack_variables, quantize_model
from jaxq._src.flax.linen.layers import Dense, DenseGeneral

__all__ = ["Dense", "DenseGeneral", "pack_variables", "quantize_model"]
