"""Places a QArray on a mesh by its logical axes, [..., K, N]."""

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.runtime.meshes import MeshAxes, constrain, count_shards, known_sharding, mesh_axes


def shard(qw: QArray, sharding: Sharding | jax.P) -> QArray:
    """`jaxq.shard`, for one QArray."""
    check_qarray(qw)
    if isinstance(sharding, jax.P):
        sharding = NamedSharding(current_mesh(qw.codes), sharding)
    if not isinstance(sharding, NamedSharding):
        if not isinstance(sharding, Sharding) or not sharding.is_fully_replicated:
            raise TypeError(
                f"sharding must be a NamedSharding or a PartitionSpec, got {sharding!r}"
            )
        placed: QArray = jax.device_put(qw, sharding)
        return placed
    qw = laid_out_for(qw, sharding)
    specs = leaf_specs(qw, sharding.spec, sharding.mesh)
    sharded: QArray = jax.tree.map(
        lambda leaf, spec: constrain(leaf, sharding.update(spec=spec)), qw, specs
    )
    return sharded


def laid_out_for(qw: QArray, sharding: NamedSharding) -> QArray:
    """The same weights, in the form that `shard` gives them, but not yet placed."""
    *_, inputs, channels = _logical_axes(qw, sharding.spec)
    return qw.storage.for_shards(qw, *(count_shards(a, sharding.mesh) for a in (inputs, channels)))


def leaf_specs(qw: QArray, spec: jax.P, mesh: Mesh | AbstractMesh | None = None) -> QArray:
    """`jaxq.sharding.leaf_specs`, for one QArray."""
    check_qarray(qw)
    axes = _logical_axes(qw, spec)
    if mesh is not None:
        _check_split(qw, axes, mesh)
    return qw._leaf_specs(*axes)


def sharding_of(qw: QArray) -> NamedSharding | None:
    """The sharding of `qw` by its logical axes, or None if it is not known to lie on a mesh."""
    check_qarray(qw)
    sharding = known_sharding(qw.codes)
    return None if sharding is None else sharding.update(spec=qw._logical_spec(sharding.spec))


def current_mesh(array: jax.Array) -> Mesh | AbstractMesh:
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        raise ValueError("a PartitionSpec needs a mesh: use jax.set_mesh, or pass a NamedSharding")
    return mesh if isinstance(array, jax.core.Tracer) else jax.sharding.get_mesh()


def _logical_axes(qw: QArray, spec: jax.P) -> tuple[MeshAxes, ...]:
    if not isinstance(spec, jax.P):
        raise TypeError(f"spec must be a PartitionSpec, got {spec!r}")
    if len(spec) > qw.ndim or spec.unreduced or spec.reduced or jax.P.UNCONSTRAINED in tuple(spec):
        raise ValueError(
            f"{spec} does not fit {qw!r}: it must give mesh axes or None for at most {qw.ndim} axes"
        )
    return mesh_axes(spec, qw.ndim)


def _check_split(qw: QArray, axes: tuple[MeshAxes, ...], mesh: Mesh | AbstractMesh) -> None:
    if unknown := [axis for entry in axes for axis in entry if axis not in mesh.axis_names]:
        raise ValueError(f"the mesh has no axis {unknown[0]!r}, only {mesh.axis_names}")
    *stack, k_shards, n_shards = (count_shards(entry, mesh) for entry in axes)
    *_, k, n = qw.shape
    for axis, (size, shards) in enumerate(zip(qw.shape, stack, strict=False)):
        _check_axis(qw, f"axis {axis}", size, shards, 1)
    if (step := qw.storage.input_step(qw)) is not None:
        _check_axis(qw, "K", k, k_shards, step)
    elif k_shards > 1:
        raise ValueError(
            f"{qw!r} cannot be split along K over {k_shards} devices, because a channel's codes "
            "can only be read from their start. No K would work: split N, over a number of devices "
            f"that divides {n}, or use ternary"
        )
    _check_axis(qw, "N", n, n_shards, qw.storage.channel_step)
    for name, blocks, shards in zip("KN", qw._blocks, (k_shards, n_shards), strict=True):
        if blocks % shards:
            raise ValueError(
                f"the codes of {qw!r} are not laid out for {shards} shards along {name}; place it "
                "with jaxq.shard first, outside jit"
            )


def _check_axis(qw: QArray, name: str, size: int, shards: int, step: int) -> None:
    multiple = shards * step
    if shards == 1 or size % multiple == 0:
        return
    below = size // multiple * multiple
    sizes = " or ".join(str(near) for near in (below, below + multiple) if near)
    counts = [count for count in range(2, 65) if size % (count * step) == 0]
    reason = f"each shard must be a multiple of {step}" if step > 1 else "shards must be equal"
    fitting = f", and so would {', '.join(map(str, counts))} devices" if counts else ""
    raise ValueError(
        f"{qw!r} cannot be split along {name} over {shards} devices, because {reason}. "
        f"A size of {sizes} (any multiple of {multiple}) would work in place of {size}{fitting}"
    )
