"""A call's axes by name, and which mesh axes split them."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxq._src.runtime.meshes import MeshAxes, count_shards, mesh_axes

Split = Mapping[str, MeshAxes]  # The mesh axes that split each named axis.


class Result(NamedTuple):
    names: jax.P
    shape: tuple[int, ...]
    dtype: DTypeLike


class Shard(NamedTuple):
    """Where one device's part of a call runs."""

    platform: str  # "cpu", "cuda" or "other"
    split: Split
    summed_over: MeshAxes  # The devices along these each compute a term, and must add them up.


@dataclasses.dataclass(frozen=True)
class Signature:
    """A call as an einsum, with PartitionSpecs that hold the names of axes.

    An axis that no result has is summed over, and one without a name is never split. An operand is
    referred to by its path in `operands`, such as "qw.codes".
    """

    operands: Any  # A tree of abstract arrays.
    names: Any  # The same tree, of names.
    # A path stands for a result with that operand's type and sharding, such as an updated buffer.
    results: tuple[Result | str, ...]
    moving: str  # The activations, which are cheap to send to other devices.
    resident: str  # The weights or the cache, which should stay where they are.
    # The most shards that an axis can be split into, where that is not its size.
    max_shards: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def deciders(self, tree: Any) -> tuple[Any, Any]:
        """The moving and the resident leaf of a tree like `operands`."""
        return _leaf(tree, self.moving), _leaf(tree, self.resident)

    @property
    def result_names(self) -> tuple[jax.P, ...]:
        return tuple(_leaf(self.names, r) if isinstance(r, str) else r.names for r in self.results)

    @property
    def result_types(self) -> list[Any]:
        return [self._type_of(result) for result in self.results]

    @property
    def blocks(self) -> dict[str, int]:
        """The most shards that each axis can be split into. Any divisor works too."""
        names = *jax.tree.leaves(self.names), *self.result_names, _leaf(self.names, self.resident)
        types = *jax.tree.leaves(self.operands), *self.result_types, self.deciders(self.operands)[1]
        # Where sizes differ the resident's counts, so it comes last. In attention "heads" thus has
        # the size of the keys' heads, and a shard holds all the query heads that share one.
        sizes = {
            name: size
            for spec, aval in zip(names, types, strict=True)
            for name, size in zip(spec, aval.shape, strict=True)
            if name is not None
        }
        return sizes | dict(self.max_shards)

    def is_summed(self, name: str) -> bool:
        return all(name not in tuple(names) for names in self.result_names)

    def choose_split(
        self, mesh: Mesh | AbstractMesh, of_moving: jax.P, of_resident: jax.P, of_result: jax.P
    ) -> Split:
        """Gives each mesh axis to at most one named axis, so that as little as possible moves.

        A mesh axis that splits the moving operand and the first result alike is for data
        parallelism. It keeps doing so, even if that means gathering packed weights. Every other
        goes where the resident has it, else where the moving operand or the result has it.
        """
        moving, resident = map(_by_name, self.deciders(self.names), (of_moving, of_resident))
        result = _by_name(self.result_names[0], of_result)
        kept = {name: axes for name, axes in moving.items() if name in result}
        alike = {name: tuple(a for a in axes if a in result[name]) for name, axes in kept.items()}
        split: dict[str, MeshAxes] = {}
        blocks = self.blocks
        for wishes in (alike, resident, kept, result):
            for name, axes in wishes.items():
                for axis in axes:
                    wider = (*split.get(name, ()), axis)
                    is_free = all(axis not in taken for taken in split.values())
                    if is_free and blocks[name] % count_shards(wider, mesh) == 0:
                        split[name] = wider
        return split

    def _type_of(self, result: Result | str) -> Any:
        meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(self.operands)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        # Each starts from an operand's type, which has the axes that vary under shard_map.
        if isinstance(result, str):
            aval = _leaf(self.operands, result)
            return aval.update(weak_type=False, sharding=aval.sharding.update(mesh=mesh))
        sharding = NamedSharding(mesh, self._explicit_spec(result.names))
        return _leaf(self.operands, self.moving).update(
            shape=result.shape, dtype=np.dtype(result.dtype), weak_type=False, sharding=sharding
        )

    def _explicit_spec(self, names: jax.P) -> Any:
        """A result is split as the activations on the axes that it keeps, else as the resident."""
        specs = (aval.sharding.spec for aval in self.deciders(self.operands))
        moving, resident = map(_by_name, self.deciders(self.names), specs)
        split = {name: axes for name, axes in moving.items() if name in tuple(names) and axes}
        taken = {axis for axes in split.values() for axis in axes}
        for name, axes in resident.items():
            split.setdefault(name, tuple(axis for axis in axes if axis not in taken))
        return specs_of(names, split)


def specs_of(names: Any, split: Split) -> Any:
    """A tree of names -> one of PartitionSpecs over a mesh."""
    return jax.tree.map(lambda spec: jax.P(*(split.get(name) for name in spec)), names)


def _leaf(tree: Any, path: str) -> Any:
    return operator.attrgetter(path)(tree)


def _by_name(names: jax.P, spec: jax.P) -> dict[str, MeshAxes]:
    pairs = zip(names, mesh_axes(spec, len(names)), strict=True)
    return {name: axes for name, axes in pairs if name is not None}
