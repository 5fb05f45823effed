"""The fused primitive. Under a derivative or a mesh it becomes its separate calls.

Those have every rule already, which is why `define_op` does not build it: its partitioning
would gather weights that matmul's leaves where they are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxq._src.ops.define import MappedAxis, to_front
from jaxq._src.ops.fused.lowering import lower_fused
from jaxq._src.ops.fused.operands import Operands, Options, result_types
from jaxq._src.ops.fused.unfused import unfused
from jaxq._src.runtime import compat
from jaxq._src.runtime.meshes import count_shards, explicit_sharding, vary_with

fused_primitive = Primitive("jaxq_fused_matmul")
fused_primitive.multiple_results = True


def fused_matmul(operands: Operands, options: Options) -> Sequence[jax.Array]:
    """All matrices must have one format and group size, and either all or none have zeros."""
    leaves, tree = jax.tree.flatten(operands)
    if any(map(explicit_sharding, leaves)):
        return unfused(operands, options)
    leaves = jax.tree.leaves(_floats_varying_alike(operands))
    results: list[jax.Array] = fused_primitive.bind(*leaves, tree=tree, options=options)
    return results


def _floats_varying_alike(operands: Operands) -> Operands:
    floats = vary_with(operands._replace(matrices=()), operands.matrices)
    return floats._replace(matrices=operands.matrices)


def _abstract_eval(x: Any, *_: Any, tree: Any, options: Options) -> list[Any]:
    types = result_types(x, options)
    return [x.update(shape=one.shape, dtype=one.dtype, weak_type=False) for one in types]


def _lower(platform: str, context: Any, *values: Any, tree: Any, options: Options) -> Any:
    mesh = context.avals_out[0].sharding.mesh
    devices = max(compat.device_count(context), count_shards(mesh.auto_axes, mesh))

    def run(*leaves: jax.Array) -> Sequence[jax.Array]:
        return lower_fused(platform, devices, tree.unflatten(leaves), options)

    return mlir.lower_fun(run)(context, *values)


def _as_function_of(
    places: Sequence[int], leaves: Sequence[Any], tree: Any, options: Options
) -> Callable[..., list[jax.Array]]:
    def function(*chosen: jax.Array) -> list[jax.Array]:
        given = dict(zip(places, chosen, strict=True))
        return unfused(tree.unflatten(given.get(i, x) for i, x in enumerate(leaves)), options)

    return function


def _jvp(primals: Any, tangents: Any, *, tree: Any, options: Options) -> Any:
    # As in matmul, the weights are frozen.
    floats = jax.tree.leaves(tree.unflatten(range(len(primals)))._replace(matrices=()))
    places = [place for place in floats if not isinstance(tangents[place], ad.Zero)]
    function = _as_function_of(places, primals, tree, options)
    return jax.jvp(function, [primals[p] for p in places], [tangents[p] for p in places])


def _transpose(cotangents: Any, *leaves: Any, tree: Any, options: Options) -> list[Any]:
    places = [place for place, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    function = _as_function_of(places, leaves, tree, options)
    transposed = jax.linear_transpose(function, *(leaves[place].aval for place in places))
    found = dict(zip(places, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(place) for place in range(len(leaves))]


def _batch(leaves: Any, axes: Any, *, tree: Any, options: Options) -> Any:
    operands, mapped = tree.unflatten(leaves), tree.unflatten(axes)
    if jax.tree.leaves((mapped.matrices, mapped.biases, mapped.gain)):
        function = _as_function_of(range(len(leaves)), leaves, tree, options)
        results: Sequence[jax.Array] = jax.vmap(function, tuple(axes))(*leaves)
    else:  # The mapped axis joins the tokens.
        new = MappedAxis.of(leaves, axes)
        x, residual = to_front((operands.x, operands.residual), (mapped.x, mapped.residual), new)
        results = fused_matmul(operands._replace(x=x, residual=residual), options)
    return results, [0] * len(results)


fused_primitive.def_impl(functools.partial(xla.apply_primitive, fused_primitive))
fused_primitive.def_abstract_eval(_abstract_eval)
for _platform in ("cpu", "cuda", None):
    _rule = functools.partial(_lower, _platform or "other")
    mlir.register_lowering(fused_primitive, _rule, platform=_platform)
ad.primitive_jvps[fused_primitive] = _jvp
ad.primitive_transposes[fused_primitive] = _transpose
batching.primitive_batchers[fused_primitive] = _batch
