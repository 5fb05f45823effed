"""Lowers a primitive so that each device computes its own shard.

Left to itself, XLA gathers all the operands of a custom call on every device.
"""

import functools
import importlib.metadata
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxq._src.ops.signature import Shard, Signature, Split, specs_of
from jaxq._src.runtime import compat, native
from jaxq._src.runtime.meshes import count_shards, explicit_sharding, typed_like
from jaxq._src.runtime.native import LAYOUT_VERSION

Results = tuple[jax.Array, ...]
OnEachDevice = Callable[[Any, Split], Results]  # From a device's operands.

_USE_EXPLICIT = "Make those axes Explicit, or put them under shard_map,"


def register_lowerings(
    primitive: Primitive,
    describe: Callable[[Any, Any], Signature],
    lower_shard: Callable[[Any, Any, Shard], Results],
) -> None:
    """Both functions take the operands and the options."""

    def lower(platform: str, context: Any, *values: Any, tree: Any, options: Any) -> Any:
        signature = describe(tree.unflatten(context.avals_in), options)
        results = tuple(context.avals_out)

        def compute(operands: Any, split: Split) -> Results:
            summed = sum((axes for name, axes in split.items() if signature.is_summed(name)), ())
            return lower_shard(operands, options, Shard(platform, split, summed))

        mesh = results[0].sharding.mesh
        devices = compat.device_count(context)
        has_auto_axes = mesh.empty or count_shards(mesh.auto_axes, mesh) > 1
        is_split = any(any(aval.sharding.spec) for aval in context.avals_in)
        moving, _ = signature.deciders(signature.operands)
        is_symbolic = any(map(jax.export.is_symbolic_dim, moving.shape))
        if is_symbolic and mesh.manual_axes and platform != "other":
            raise ValueError(  # JAX would crash when it loads the program.
                f"{primitive.name} cannot be exported with a symbolic size inside shard_map, "
                "where JAX cannot fill the size in; export a program for each size"
            )
        if devices > 1 and has_auto_axes and not compat.is_exporting(context):
            context = compat.for_custom_partitioning(context)
            call = f"{primitive.name} {_release()} {native.obstacle(platform)} {tree} {options}"
            run = functools.partial(_by_partitioner, signature, compute, results, call)
        else:
            if has_auto_axes and devices > 1:
                _warn_of_gathers(primitive, "Auto axes in an exported program", _USE_EXPLICIT)
            elif has_auto_axes and mesh.manual_axes:
                _warn_of_gathers(primitive, "Auto axes inside shard_map", _USE_EXPLICIT)
            elif is_split and is_symbolic and devices > 1:
                _warn_of_gathers(primitive, "a mesh with symbolic sizes", "Export each size")
            run = functools.partial(_whole, compute, results)
            if is_split and not is_symbolic:
                run = functools.partial(_by_types, signature, compute, results)
        return mlir.lower_fun(lambda *leaves: run(tree.unflatten(leaves)))(context, *values)

    for platform in ("cpu", "cuda", None):
        rule = functools.partial(lower, platform or "other")
        mlir.register_lowering(primitive, rule, platform=platform)


def _whole(compute: OnEachDevice, results: Sequence[Any], operands: Any) -> Results:
    """For a single device, or the same work on each."""

    def gather(leaf: jax.Array) -> Any:
        if (sharding := explicit_sharding(leaf)) is None:
            return leaf
        return jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))

    return tuple(map(typed_like, compute(jax.tree.map(gather, operands), {}), results))


def _by_types(
    signature: Signature, compute: OnEachDevice, results: Sequence[Any], operands: Any
) -> Results:
    """For Explicit axes, whose shardings are known already."""
    mesh = results[0].sharding.mesh
    deciding = *signature.deciders(signature.operands), results[0]
    split = signature.choose_split(mesh, *(aval.sharding.spec for aval in deciding))
    specs = specs_of(signature.names, split)
    with jax.sharding.use_abstract_mesh(mesh):
        values = jax.shard_map(
            lambda local: compute(local, split),
            in_specs=(specs,),
            out_specs=specs_of(signature.result_names, split),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(jax.sharding.reshard(operands, specs))
        return tuple(jax.sharding.reshard(values, tuple(aval.sharding.spec for aval in results)))


def _by_partitioner(
    signature: Signature, compute: OnEachDevice, results: Sequence[Any], call: str, operands: Any
) -> Results:
    """For Auto axes: XLA propagates shardings by a rule, and then asks for one device's program."""

    def partition(_: Mesh, arguments: Sequence[Any], wanted: Sequence[Any]) -> tuple[Any, ...]:
        mesh, chosen = compat.decode_shardings([*signature.deciders(arguments[0]), wanted[0]])
        split = signature.choose_split(mesh, *chosen)
        specs = specs_of((signature.result_names, (signature.names,)), split)

        def on_each_device(local: Any) -> Results:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return compute(local, split)

        return mesh, on_each_device, *jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    # Only the types of this function's results are used.
    partitioned = custom_partitioning(lambda _: tuple(jnp.empty(r.shape, r.dtype) for r in results))
    rule = _sharding_rule(signature)
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The key of the persistent cache covers this program, but not the one that `partition` gives.
    with set_xla_metadata(jaxq_call=call):
        values: Results = partitioned(operands)
    if results[0].sharding.mesh.explicit_axes:
        values = jax.sharding.reshard(values, tuple(aval.sharding for aval in results))
    return values


def _sharding_rule(signature: Signature) -> SdyShardingRule:
    """Tells Shardy, XLA's partitioner, which axes belong together and how far they can be split.

    It describes an axis as a product of factors. Here the first is the most shards that the axis
    can have, and is shared by name. What remains of the size gets a factor that nothing shares.
    """
    blocks = signature.blocks
    sizes: dict[str, int] = {}
    whole: set[str] = set()
    fresh = (f"rest{index}" for index in itertools.count())

    def factors(name: str | None, size: int) -> str | CompoundFactor:
        if name is None or blocks[name] <= 1:
            return next(fresh)
        if blocks[name] == size:
            whole.add(name)
            return name
        rest = next(fresh)
        sizes.update({name: blocks[name], rest: size // blocks[name]})
        return CompoundFactor(name, rest)

    def mapping(names: jax.P, aval: Any) -> ArrayMapping:
        return ArrayMapping(*itertools.starmap(factors, zip(names, aval.shape, strict=True)))

    names = jax.tree.leaves(signature.names)
    operands = tuple(map(mapping, names, jax.tree.leaves(signature.operands)))
    results = tuple(map(mapping, signature.result_names, signature.result_types))
    # Shardy wants these in the order in which they first appear.
    named = dict.fromkeys(itertools.chain(*names))
    summed = (name for name in named if blocks.get(name, 1) > 1 and signature.is_summed(name))
    stated: dict[str, Any] = {name: size for name, size in sizes.items() if name not in whole}
    return SdyShardingRule(operands, results, reduction_factors=tuple(summed), **stated)


@functools.cache
def _release() -> str:
    try:
        return f"{importlib.metadata.version('jaxq')} layout {LAYOUT_VERSION}"
    except importlib.metadata.PackageNotFoundError:  # It runs from its sources.
        return f"layout {LAYOUT_VERSION}"


def _warn_of_gathers(primitive: Primitive, over: str, cure: str) -> None:
    warnings.warn(
        f"{primitive.name} cannot be partitioned over {over}, so each device gathers the sharded "
        f"operands. {cure} to avoid that.",
        RuntimeWarning,
        stacklevel=2,
    )
