"""Quantized layers for Flax Linen, and the conversion of whole models."""

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "flax":
        raise
    raise ModuleNotFoundError(
        "jaxq.linen needs Flax: install jaxq with its `flax` extra, jaxq[flax]", name="flax"
    ) from error

from jaxq.linen.convert import pack_variables, quantize_model
from jaxq.linen.layers import Dense, DenseGeneral
from jaxq.linen.serialization import register_kernels

__all__ = ["Dense", "DenseGeneral", "pack_variables", "quantize_model"]

register_kernels()
