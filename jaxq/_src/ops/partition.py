"""Lowers a primitive so that each device multiplies its own shard.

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

from jaxq._src.ops.split import Describe, Product, Split, specs_of
from jaxq._src.runtime import compat, native
from jaxq._src.runtime.meshes import count_shards, explicit_sharding, typed_like
from jaxq._src.runtime.native import LAYOUT_VERSION

Multiply = Callable[[Any, Split], jax.Array]

_USE_EXPLICIT = "Make those axes Explicit, or put them under shard_map,"


def register_lowerings(
    primitive: Primitive, describe: Describe, lower_shard: Callable[..., jax.Array]
) -> None:
    """`lower_shard(platform, operands, options, split, summed_over)` serves one device."""

    def lower(platform: str, context: Any, *values: Any, tree: Any, options: Any) -> Any:
        product = describe(tree.unflatten(context.avals_in), options)
        x, _ = product.factors(product.operands)
        (result,) = context.avals_out

        def multiply(operands: Any, split: Split) -> jax.Array:
            return lower_shard(platform, operands, options, split, product.summed_over(split))

        mesh = result.sharding.mesh
        devices = compat.device_count(context)
        has_auto_axes = mesh.empty or count_shards(mesh.auto_axes, mesh) > 1
        is_split = any(any(aval.sharding.spec) for aval in context.avals_in)
        is_symbolic = any(map(jax.export.is_symbolic_dim, x.shape))
        if is_symbolic and mesh.manual_axes and platform != "other":
            raise ValueError(  # JAX would crash when it loads the program.
                f"{primitive.name} cannot be exported with a symbolic size inside shard_map, "
                "where JAX cannot fill the size in; export a program for each size"
            )
        if devices > 1 and has_auto_axes and not compat.is_exporting(context):
            context = compat.for_custom_partitioning(context)
            call = f"{primitive.name} {_release()} {native.obstacle(platform)} {tree} {options}"
            run = functools.partial(_by_partitioner, product, multiply, result, call)
        else:
            if has_auto_axes and devices > 1:
                _warn_of_gathers(primitive, "Auto axes in an exported program", _USE_EXPLICIT)
            elif has_auto_axes and mesh.manual_axes:
                _warn_of_gathers(primitive, "Auto axes inside shard_map", _USE_EXPLICIT)
            elif is_split and is_symbolic and devices > 1:
                _warn_of_gathers(primitive, "a mesh with symbolic sizes", "Export each size")
            run = functools.partial(_whole, multiply, result)
            if is_split and not is_symbolic:
                run = functools.partial(_by_types, product, multiply, result)
        rule = mlir.lower_fun(lambda *leaves: run(tree.unflatten(leaves)), multiple_results=False)
        return rule(context, *values)

    for platform in ("cpu", "cuda", None):
        rule = functools.partial(lower, platform or "other")
        mlir.register_lowering(primitive, rule, platform=platform)


def _whole(multiply: Multiply, result: Any, operands: Any) -> jax.Array:
    """For a single device, or the same work on each."""

    def gather(leaf: jax.Array) -> Any:
        if (sharding := explicit_sharding(leaf)) is None:
            return leaf
        return jax.sharding.reshard(leaf, sharding.update(spec=jax.P()))

    return typed_like(multiply(jax.tree.map(gather, operands), {}), result)


def _by_types(product: Product, multiply: Multiply, result: Any, operands: Any) -> jax.Array:
    """For Explicit axes, whose shardings are known already."""
    mesh, of_result = result.sharding.mesh, result.sharding.spec
    x, codes = product.factors(product.operands)
    split = product.choose_split(mesh, x.sharding.spec, codes.sharding.spec, of_result)
    specs = specs_of(product.names, split)
    with jax.sharding.use_abstract_mesh(mesh):
        y = jax.shard_map(
            lambda local: multiply(local, split),
            in_specs=(specs,),
            out_specs=specs_of(product.result_names, split),
            axis_names=set(mesh.explicit_axes),
            check_vma=False,
        )(jax.sharding.reshard(operands, specs))
        resharded: jax.Array = jax.sharding.reshard(y, of_result)
    return resharded


def _by_partitioner(
    product: Product, multiply: Multiply, result: Any, call: str, operands: Any
) -> jax.Array:
    """For Auto axes: XLA propagates shardings by a rule, and then asks for one device's program."""

    def partition(_: Mesh, arguments: Sequence[Any], wanted: Any) -> tuple[Any, ...]:
        mesh, chosen = compat.decode_shardings([*product.factors(arguments[0]), wanted])
        split = product.choose_split(mesh, *chosen)
        specs = specs_of((product.result_names, (product.names,)), split)

        def on_each_device(local: Any) -> jax.Array:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return multiply(local, split)

        return mesh, on_each_device, *jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)

    # Only the type of this function's result is used.
    partitioned = custom_partitioning(lambda _: jnp.empty(result.shape, result.dtype))
    rule = _sharding_rule(product)
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The key of the persistent cache covers this program, but not the one that `partition` gives.
    with set_xla_metadata(jaxq_call=call):
        y: jax.Array = partitioned(operands)
    if result.sharding.mesh.explicit_axes:
        y = jax.sharding.reshard(y, result.sharding)
    return y


def _sharding_rule(product: Product) -> SdyShardingRule:
    """Each axis is its blocks, which may be split, times the length of one, which may not."""
    blocks = product.blocks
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

    def mapping(names: jax.P, shape: tuple[int, ...]) -> ArrayMapping:
        return ArrayMapping(*itertools.starmap(factors, zip(names, shape, strict=True)))

    pairs = zip(jax.tree.leaves(product.names), jax.tree.leaves(product.operands), strict=True)
    operands = tuple(mapping(names, aval.shape) for names, aval in pairs)
    result = mapping(product.result_names, product.result_shape)
    # Shardy wants these in the order in which they first appear.
    named = dict.fromkeys(itertools.chain(*jax.tree.leaves(product.names)))
    summed = (n for n in named if blocks.get(n, 1) > 1 and n not in tuple(product.result_names))
    stated: dict[str, Any] = {name: size for name, size in sizes.items() if name not in whole}
    return SdyShardingRule(operands, (result,), reduction_factors=tuple(summed), **stated)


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
