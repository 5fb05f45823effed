"""Flax NNX."""

from jaxq._src.runtime.extras import require

require("flax", "jaxq.nnx")
