"""Language models: load one, quantized, and generate text."""

from jaxq._src.lm.language_model import LanguageModel
from jaxq._src.lm.loading import load

__all__ = ["LanguageModel", "load"]
