"""Decides which mesh axes split which axes of a product."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxq._src.runtime.meshes import MeshAxes, count_shards, mesh_axes

K, N = "k", "n"

Split = Mapping[str, MeshAxes]  # The mesh axes that split each named axis of a product.


@dataclasses.dataclass(frozen=True)
class Product:
    """A call of a primitive as an einsum: PartitionSpecs that hold the names of its axes.

    An axis that the result lacks is summed over, and one without a name is never split.
    """

    operands: Any  # Abstract.
    names: Any  # The same tree, of names.
    result_names: jax.P
    result_shape: tuple[int, ...]

    @staticmethod
    def factors(operands: Any) -> tuple[Any, Any]:
        """The two leaves of `operands`, or of `names`, whose shardings choose a split."""
        return operands.x, operands.qw.codes

    @property
    def blocks(self) -> dict[str, int]:
        """The most shards that each axis can be split into. Any divisor works too."""
        sizes = dict(zip(self.names.qw.codes, self.operands.qw.codes.shape, strict=True))
        sizes |= dict(zip(self.result_names, self.result_shape, strict=True))
        sizes[K], sizes[N] = self.operands.qw._blocks
        return {name: size for name, size in sizes.items() if name is not None}

    def choose_split(
        self, mesh: Mesh | AbstractMesh, of_x: jax.P, of_codes: jax.P, of_result: jax.P
    ) -> Split:
        """The weights stay where they are, unless an axis splits x and the result alike.

        That axis is for data parallelism, and packed weights that it splits are gathered.
        """
        x, weights = map(_by_name, self.factors(self.names), (of_x, of_codes))
        result = _by_name(self.result_names, of_result)
        kept = {name: axes for name, axes in x.items() if name in result}
        alike = {name: tuple(a for a in axes if a in result[name]) for name, axes in kept.items()}
        split: dict[str, MeshAxes] = {}
        blocks = self.blocks
        for wishes in (alike, weights, kept, result):
            for name, axes in wishes.items():
                for axis in axes:
                    wider = (*split.get(name, ()), axis)
                    is_free = all(axis not in taken for taken in split.values())
                    if is_free and blocks[name] % count_shards(wider, mesh) == 0:
                        split[name] = wider
        return split

    def explicit_result(self) -> NamedSharding:
        """The sharding in the result's type: x's on the axes that it keeps, else the weights'."""
        x, codes = self.operands.x.sharding, self.operands.qw.codes.sharding
        result = {
            name: axes
            for name, axes in _by_name(self.names.x, x.spec).items()
            if name in tuple(self.result_names) and axes
        }
        taken = {axis for axes in result.values() for axis in axes}
        for name, axes in _by_name(self.names.qw.codes, codes.spec).items():
            result.setdefault(name, tuple(axis for axis in axes if axis not in taken))
        mesh = codes.mesh if x.mesh.empty else x.mesh
        return NamedSharding(mesh, specs_of(self.result_names, result))

    def summed_over(self, split: Split) -> MeshAxes:
        """The mesh axes whose devices each hold a term of the result."""
        return sum(
            (axes for name, axes in split.items() if name not in tuple(self.result_names)), ()
        )


Describe = Callable[[Any, Any], Product]  # From a primitive's operands and options.


def specs_of(names: Any, split: Split) -> Any:
    """A tree of names -> one of PartitionSpecs over a mesh."""
    return jax.tree.map(lambda spec: jax.P(*(split.get(name) for name in spec)), names)


def result_aval(product: Product, dtype: Any) -> Any:
    # From x's, which has the axes that vary under shard_map.
    x, _ = product.factors(product.operands)
    return x.update(
        shape=product.result_shape, dtype=dtype, weak_type=False, sharding=product.explicit_result()
    )


def _by_name(names: jax.P, spec: jax.P) -> dict[str, MeshAxes]:
    pairs = zip(names, mesh_axes(spec, len(names)), strict=True)
    return {name: axes for name, axes in pairs if name is not None}
