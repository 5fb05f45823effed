"""Places a QArray on a mesh by its logical axes, [..., K, N]."""

from jaxq._src.accelerate.placing import leaf_specs, shard, sharding_of

__all__ = ["leaf_specs", "shard", "sharding_of"]
