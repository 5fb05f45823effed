"""All that jaxq reads of JAX's lowering context, whose fields are not public."""

import dataclasses
import itertools
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh


def device_count(context: mlir.LoweringRuleContext) -> int:
    """Of the program. Inside shard_map it is 1."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def is_exporting(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def for_custom_partitioning(
    context: mlir.LoweringRuleContext, mesh: AbstractMesh
) -> mlir.LoweringRuleContext:
    """A context in which custom_partitioning describes shardings in terms of `mesh`.

    It wants devices too, but only counts them. Asking JAX for the real ones would forbid every
    program that has a matmul to use an AbstractMesh, or two meshes.
    """
    devices = tuple(itertools.islice(itertools.cycle(jax.devices()), mesh.size))
    axes: Any = context.module_context.axis_context
    axes = dataclasses.replace(axes, device_assignment=devices, abstract_mesh=mesh)
    replaced: mlir.LoweringRuleContext = context.replace(
        module_context=context.module_context.replace(axis_context=axes)
    )
    return replaced
