"""Weights that enter `shard_map`, or a region whose mesh has other types of axes."""

from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxq._src.accelerate.digits import along, count, flat, merge
from jaxq._src.accelerate.held import Held
from jaxq._src.accelerate.views import NeedsFloatError, View
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.meshes import count_shards, mesh_axes


def _reshard(site: Site) -> Outcome:
    """The kernels take any split, so packed leaves follow only a change of the mesh."""
    view, mesh = site.weight(), site.out.sharding.mesh

    def cast(leaf: jax.Array) -> Any:
        if jax.typeof(leaf).sharding.mesh == mesh:
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(mesh, jax.P()))

    return Outcome(lambda held: [jax.tree.map(cast, held)], [view])


def _shard_map(site: Site) -> Outcome:
    params, mesh = site.params, site.params["mesh"]
    shards: dict[int, tuple[View, jax.P]] = {}
    for place, (view, spec) in enumerate(zip(site.views, params["in_specs"], strict=True)):
        try:
            if view is not None:
                shards[place] = _one_shard(view, spec, mesh)
        except NeedsFloatError as error:
            site.to_float([place], str(error))
    views = site.views
    local = [shards[place][0] if place in shards else None for place in range(len(views))]
    program, _ = site.enter(params["jaxpr"], local, range(len(site.eqn.outvars)))

    def run(*given: Any) -> Any:
        operands, in_specs = list(given), list(params["in_specs"])
        for place, (_, spec) in shards.items():
            view = views[place]
            assert view is not None
            held = operands[place].restacked(view, [(digit,) for digit in view.stack])
            whole: Any = jax.P()
            in_specs[place] = Held(held.matrices.leaf_specs(spec), whole, whole)
            operands[place] = _split_explicit_axes(held, in_specs[place], mesh)
        return jax.shard_map(
            program,
            mesh=mesh,
            in_specs=tuple(in_specs),
            out_specs=list(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*operands)

    return Outcome(jax.jit(run))


def _one_shard(view: View, spec: jax.P, mesh: Any) -> tuple[View, jax.P]:
    """The view that each device has, and the spec of the stored axes that gives it."""
    if view.packing:
        view = view.restacked([(digit,) for digit in view.stack])
    stored: list[Any] = [None] * len(view.storage)
    for axis, names in enumerate(mesh_axes(spec, len(view.axes))):
        if (shards := count_shards(names, mesh)) == 1:
            continue
        major, *minor = merge(view.axes[axis])
        if major.size % shards:
            raise NeedsFloatError("its shards cut across axes that a reshape has merged")
        shorter = [major._replace(size=major.size // shards)] if major.size > shards else []
        if view.packing and major.axis is not None:
            view, stored[major.axis] = _shrink(view, major.axis, major, shards), names
        view = view.with_axis(axis, (*shorter, *minor))
        view = view.noting(sharded=(*view.notes.sharded, major))
    return view, jax.P(*stored)


def _shrink(view: View, axis: int, digit: Any, shards: int) -> View:
    """Gives each device a run of the stored `axis`, which must be what splitting `digit` does."""
    assert view.packing is not None
    size = view.storage[axis]
    if digit.stride * digit.size != size or count(along(axis, flat(view.axes))) != size:
        raise NeedsFloatError("its shards are not runs of its packed inputs or channels")
    blocks = list(view.packing.blocks)
    if axis >= view.k_axis:
        blocks[axis - view.k_axis], remainder = divmod(blocks[axis - view.k_axis], shards)
        if remainder:
            raise NeedsFloatError("its shards are not whole tiles and groups")
    return view.replace(
        storage=(*view.storage[:axis], size // shards, *view.storage[axis + 1 :]),
        packing=view.packing._replace(blocks=(blocks[0], blocks[1])),
    )


def _split_explicit_axes(held: Held, specs: Held, mesh: Any) -> Any:
    """shard_map splits along Auto axes itself, but wants Explicit ones split already."""
    if not mesh.explicit_axes:
        return held

    def split(spec: jax.P, part: Any) -> Any:
        entries = mesh_axes(spec, 0)
        kept = (tuple(name for name in names if name in mesh.explicit_axes) for names in entries)
        return jax.sharding.reshard(part, NamedSharding(mesh.abstract_mesh, jax.P(*kept)))

    return jax.tree.map(split, specs, held)


RULES = {"reshard": _reshard, "shard_map": _shard_map}
