"""What `jax.export` needs to know about jaxq."""

from jaxq._src.accelerate import serialization  # noqa: F401
from jaxq._src.ops.export import disabled_checks

__all__ = ["disabled_checks"]
