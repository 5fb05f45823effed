"""Small tools for arrays that lie on a mesh."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

Tree = TypeVar("Tree")
MeshAxes = tuple[Hashable, ...]  # Those that split one axis of an array.


def mesh_axes(spec: jax.P, rank: int) -> tuple[MeshAxes, ...]:
    """`spec` with a tuple for each of an array's axes."""
    entries = (*spec, *[None] * (rank - len(spec)))
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in entries)


def count_shards(axes: MeshAxes, mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def known_sharding(array: Any) -> NamedSharding | None:
    """How `array` lies on a mesh. Of a traced one, only a split over Explicit axes is known."""
    if isinstance(array, jax.core.Tracer):
        return explicit_sharding(array)
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def explicit_sharding(array: Any) -> NamedSharding | None:
    """The sharding in the type of `array`, if that splits it."""
    sharding: NamedSharding = jax.typeof(array).sharding
    return sharding if any(sharding.spec) else None


def constrain(array: Any, sharding: NamedSharding) -> Any:
    """Places an array, a traced one or a ShapeDtypeStruct, on a mesh with any types of axes."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    if not isinstance(array, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            return jax.device_put(array, sharding)
    if explicit := sharding.mesh.explicit_axes:
        array = jax.sharding.reshard(array, _only(sharding, explicit))
    if auto := sharding.mesh.auto_axes:
        array = jax.lax.with_sharding_constraint(array, _only(sharding, auto))
    return array


def typed_like(array: jax.Array, aval: Any) -> jax.Array:
    """`array` with the explicit sharding of `aval`, as a tangent or a cotangent must have."""
    if jax.typeof(array).sharding.spec == aval.sharding.spec:
        return array
    mesh = jax.typeof(array).sharding.mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    resharded: jax.Array = jax.sharding.reshard(array, NamedSharding(mesh, aval.sharding.spec))
    return resharded


def with_auto_axes(function: Callable[..., Tree], out_specs: Any, *arguments: Any) -> Tree:
    """Calls `function`. Where Explicit axes would refuse its reshapes, XLA partitions it."""
    sharding = next(filter(None, map(explicit_sharding, jax.tree.leaves(arguments))), None)
    if sharding is None:
        return function(*arguments)
    return in_auto_mesh(sharding.mesh.abstract_mesh, function, out_specs, *arguments)


def in_auto_mesh(
    mesh: AbstractMesh, function: Callable[..., Tree], out_specs: Any, *arguments: Any
) -> Tree:
    """Calls `function` with every Explicit axis of `mesh` made Auto."""
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        result: Tree = _call_with_auto_axes(function, mesh.explicit_axes, out_specs, *arguments)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _call_with_auto_axes(function: Any, axes: Any, out_specs: Any, *arguments: Any) -> Any:
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_specs)(*arguments)


def vary_with(arrays: Tree, others: Any) -> Tree:
    """Under shard_map, a replicated array meets each device's weights, so its gradient is a sum."""
    leaves = jax.tree.leaves((arrays, others))
    varying = frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))

    def vary(array: jax.Array) -> jax.Array:
        if missing := varying - jax.typeof(array).manual_axis_type.varying:
            array = jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying")
        return array

    return jax.tree.map(vary, arrays) if varying else arrays


def _only(sharding: NamedSharding, kept: MeshAxes) -> NamedSharding:
    entries = mesh_axes(sharding.spec, 0)
    spec = jax.P(*(tuple(axis for axis in axes if axis in kept) for axes in entries))
    return NamedSharding(sharding.mesh, spec)
