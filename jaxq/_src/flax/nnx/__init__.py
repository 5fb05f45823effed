"""Flax NNX."""

from jaxq._src.runtime.extras import require

require("flax.nnx", "jaxq.nnx")
