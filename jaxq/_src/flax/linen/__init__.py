"""Flax Linen."""

from jaxq._src.runtime.extras import require

require("flax.linen", "jaxq.linen")
