"""How attention is split over devices: by batch and by heads, so that none waits for another."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxq._src.ops.attention.operands import Operands, Options
from jaxq._src.ops.split import Product

_HEADS = "heads"


class _Attention(Product):
    @staticmethod
    def factors(operands: Any) -> tuple[Any, Any]:
        return operands.query, operands.key

    @property
    def blocks(self) -> dict[str, int]:
        sizes = dict(zip(self.result_names, self.result_shape, strict=True))
        # Query heads stay with the head of keys that they share.
        sizes |= dict(zip(self.names.key, self.operands.key.shape, strict=True))
        return {name: size for name, size in sizes.items() if name is not None}

    def explicit_result(self) -> NamedSharding:
        """The queries' sharding, on the mesh of whichever operand has one."""
        meshes = (aval.sharding.mesh for aval in jax.tree.leaves(self.operands))
        own: NamedSharding = self.operands.query.sharding
        return own.update(mesh=next((mesh for mesh in meshes if not mesh.empty), own.mesh))


def describe_attention(operands: Operands, _: Options) -> Product:
    batch = [f"batch{axis}" for axis in range(operands.query.ndim - 3)]
    query = jax.P(*batch, None, _HEADS, None)
    # Every device needs a lone head of keys, so the query heads can be split in any way.
    key = jax.P(*batch, None, None if operands.key.shape[-2] == 1 else _HEADS, None)
    lengths = jax.tree.map(lambda _: jax.P(*batch), operands[3:])
    return _Attention(
        operands, Operands._make((query, key, key, *lengths)), query, operands.query.shape
    )
