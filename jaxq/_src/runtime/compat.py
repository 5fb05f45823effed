"""All that jaxq uses of JAX's private parts."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.mlir import _lowerings
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh


def device_count(context: mlir.LoweringRuleContext) -> int:
    """Of the program. Inside shard_map it is 1."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def common_lowering(primitive: Primitive) -> Callable[..., Any]:
    """JAX's own rule, for the platforms that have no other."""
    return _lowerings[primitive].rule


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def for_custom_partitioning(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """custom_partitioning wants the program's devices, but only counts them.

    Asking JAX for the real ones would forbid every program that has a matmul to use an
    AbstractMesh, or two meshes.
    """
    axes: Any = context.module_context.axis_context
    axes = dataclasses.replace(axes, device_assignment=_stand_ins(axes.num_devices))
    replaced: mlir.LoweringRuleContext = context.replace(
        module_context=context.module_context.replace(axis_context=axes)
    )
    return replaced


def decode_shardings(arrays: Sequence[Any]) -> tuple[Mesh, list[jax.P]]:
    """A mesh, and the specs on it of the shardings that XLA chose for `arrays`.

    The user's mesh is not always known. One with axes of prime sizes, in the right order, has all
    its shardings, and those over a part of an axis too.
    """
    chosen = [array.sharding._to_xla_hlo_sharding(array.ndim) for array in arrays]
    devices = _stand_ins(len(arrays[0].sharding._device_assignment))
    for sizes in _prime_factorizations(len(devices)):
        mesh = Mesh(np.reshape(devices, sizes), tuple(f"axis{i}" for i in range(len(sizes))))
        try:
            return mesh, [parse_flatten_op_sharding(sharding, mesh)[0] for sharding in chosen]
        except (AssertionError, KeyError, ValueError):
            continue
    raise ValueError(f"x, the weights and the result must be sharded over one mesh, got {chosen}")


def _stand_ins(count: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(itertools.cycle(jax.devices()), count))


def _prime_factorizations(number: int) -> Iterator[tuple[int, ...]]:
    """In every order."""
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % smaller for smaller in range(2, factor)):
            yield from ((factor, *rest) for rest in _prime_factorizations(number // factor))
