"""Where weights, caches and rows lie on a mesh. JAX's partitioner works out the rest."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.sharding import laid_out_for, leaf_specs
from jaxq._src.lm.model.layout import Kind, Slot
from jaxq._src.runtime.meshes import MeshAxes, count_shards

_DATA = "data"  # The axis of this name splits the rows. All others split the weights.
# These read what a matrix split by its outputs has made, so one all-reduce serves each pair.
_SECOND_OF_A_PAIR = "out", "down", "experts_down"
_WEIGHTS_WORTH_SPLITTING = 2**22


def check_mesh(mesh: Any) -> Mesh | None:
    """The same devices with Auto axes. An integer stands for that many devices along one axis."""
    if type(mesh) is int:
        if not 1 <= mesh <= jax.device_count():
            raise ValueError(
                f"a mesh of {mesh} devices cannot be made of the {jax.device_count()} that JAX "
                "sees; JAX_NUM_CPU_DEVICES simulates more on a CPU"
            )
        mesh = Mesh(jax.devices()[:mesh], ("model",))
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or a number of devices, got {mesh!r}")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


@contextlib.contextmanager
def outside_the_callers_mesh() -> Iterator[None]:
    """A model lies where `load` put it. A mesh from `jax.set_mesh` would retype its arrays."""
    with jax.set_mesh(None):
        yield


def weight_shards(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size // mesh.shape.get(_DATA, 1)


def place_weight(slot: Slot, weight: Any, mesh: Mesh | None) -> Any:
    """Splits a matrix in the best way that its sizes and format allow."""
    if mesh is None:
        return jax.device_put(weight)
    for spec in _candidates(slot, mesh):
        try:
            layout = _laid_out(weight, mesh, spec)
        except ValueError:
            continue
        return _distribute(*layout, mesh)
    if weight_shards(mesh) > 1 and math.prod(slot.shape) >= _WEIGHTS_WORTH_SPLITTING:
        warnings.warn(
            f"the {slot.role} weights, of shape {slot.shape}, cannot be split over the mesh "
            f"{dict(mesh.shape)}, so each device holds all of them",
            stacklevel=2,
        )
    return replicated(weight, mesh)


def replicated(tree: Any, mesh: Mesh | None) -> Any:
    if mesh is None:
        return jax.device_put(tree)
    return _distribute(tree, jax.tree.map(lambda _: jax.P(), tree), mesh)


def cache_sharding(mesh: Mesh | None, rows: int, kv_heads: int) -> NamedSharding | None:
    """Of [rows, kv_heads]."""
    if mesh is None:
        return None
    fitting = (axes for axes in _weight_axes(mesh) if kv_heads % count_shards(axes, mesh) == 0)
    data = _DATA if _DATA in mesh.shape and rows % mesh.shape[_DATA] == 0 else None
    return NamedSharding(mesh, jax.P(data, next(fitting, None)))


def to_host(tree: Any) -> Any:
    """Every process must call it, if the arrays span several."""

    def fetch(leaf: jax.Array) -> Any:
        if leaf.is_fully_addressable:
            # JAX keeps an array's host copy for as long as the array lives, so give it a new one.
            return np.asarray(jax.device_put(leaf, may_alias=False))
        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch, tree)


def spans_processes(mesh: Mesh | None) -> bool:
    return mesh is not None and len(mesh.local_devices) < mesh.size


def _weight_axes(mesh: Mesh) -> list[MeshAxes]:
    """All together, and then each alone, the largest first."""
    axes = [axis for axis, size in mesh.shape.items() if axis != _DATA and size > 1]
    alone = sorted(axes, key=lambda axis: -mesh.shape[axis])
    return [tuple(axes), *((axis,) for axis in alone)] if axes else []


def _candidates(slot: Slot, mesh: Mesh) -> Iterator[jax.P]:
    order: tuple[int, ...] = (-2, -1) if slot.role in _SECOND_OF_A_PAIR else (-1, -2)
    if slot.kind in (Kind.TABLE, Kind.EXPERTS):
        order = 0, *order
    elif slot.kind != Kind.MATRIX:
        return
    for axes in _weight_axes(mesh):
        for axis in order:
            if slot.shape[axis] % count_shards(axes, mesh) == 0:
                yield jax.P(*[None] * (axis % len(slot.shape)), axes)


def _laid_out(weight: Any, mesh: Mesh, spec: jax.P) -> tuple[Any, Any]:
    """The weight as it must be for that split, and a spec for each of its leaves."""
    if not isinstance(weight, PackedKernel):
        return weight, spec
    spec = weight.folding.fold_spec(spec, weight.ndim)
    qw = laid_out_for(weight.matrix, NamedSharding(mesh, spec))
    specs = leaf_specs(qw, spec, mesh)
    return dataclasses.replace(weight, matrix=qw), dataclasses.replace(weight, matrix=specs)


def _distribute(tree: Any, specs: Any, mesh: Mesh) -> Any:
    """Each process copies only its own shards, and sends nothing to the others."""

    def put(leaf: Any, spec: jax.P) -> jax.Array:
        whole, sharding = np.asarray(leaf), NamedSharding(mesh, spec)
        return jax.make_array_from_callback(whole.shape, sharding, lambda i: whole[i].copy())

    return jax.tree.map(put, tree, specs)
