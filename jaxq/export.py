"""What `jax.export` needs to know about jaxq."""

from jaxq._src.ops.export import disabled_checks

__all__ = ["disabled_checks"]
