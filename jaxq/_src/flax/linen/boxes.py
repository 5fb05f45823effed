"""Linen keeps a parameter's sharding metadata in a box around it."""

from typing import Any

import jax
from flax import linen as nn
from flax.core import meta
from flax.linen.spmd import logical_to_mesh_axes

from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.accelerate.packing import Destination, find_sharding, pack_kernel_quietly
from jaxq._src.accelerate.plan import Pack


class PartitionedKernel(nn.Partitioned[PackedKernel]):  # type: ignore[no-untyped-call]
    """Its names are for the float kernel's axes. Its specs are for the packed leaves."""

    def unbox(self, apply_constraint: bool = True) -> PackedKernel:
        kernel: PackedKernel = self.value
        return kernel

    def get_partition_spec(self) -> Any:
        names = [*self.names, *[None] * (self.value.ndim - len(self.names))]
        folding, stack = self.value.folding, len(self.value.stack_shape)
        # Logical names cannot be joined, so axes that merge into K or N go by the first one's.
        for merged in (folding.inputs, folding.outputs):
            for axis in [axis for axis in merged if names[stack + axis] is not None][1:]:
                names[stack + axis] = None
        return self.replace_boxed(self.value.leaf_specs(jax.P(*names)))

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Any:
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), self.get_partition_spec())


def is_parameter(node: Any) -> bool:
    """An `is_leaf` for trees of variables."""
    return isinstance(node, meta.AxisMetadata | Kernel)


def unbox(parameter: Any) -> Any:
    """Without the sharding constraint that Flax's own would apply."""
    if isinstance(parameter, nn.Partitioned):
        return parameter.value
    return parameter.unbox() if isinstance(parameter, meta.AxisMetadata) else parameter


def float_weights(parameter: Any) -> Any:
    kernel = unbox(parameter)
    return kernel.weights if isinstance(kernel, TrainableKernel) else kernel


def find_parameter_sharding(parameter: Any, device: Destination) -> Any:
    spec = None
    if isinstance(parameter, nn.Partitioned):
        spec = jax.P(*parameter.names)
        is_logical = isinstance(parameter, nn.LogicallyPartitioned)
        rules = getattr(parameter, "rules", None) or nn.get_logical_axis_rules()
        if is_logical or (rules and isinstance(parameter, PartitionedKernel)):
            spec = logical_to_mesh_axes(parameter.names, rules)
    return find_sharding(float_weights(parameter), device, spec)


def convert_parameter(
    parameter: Any, step: Pack, trainable: bool, name: str, device: Destination = None
) -> Any:
    """A float or trainable kernel, boxed or not, as a packed or trainable one."""
    weights = float_weights(parameter)
    kernel: Kernel
    if trainable:
        kernel = TrainableKernel(weights, step.folding, step.scheme)
    else:
        sharding = find_parameter_sharding(parameter, device)
        kernel = pack_kernel_quietly(weights, step.folding, step.scheme, name, sharding)
    if isinstance(parameter, nn.Partitioned) and not trainable:
        return PartitionedKernel(kernel, parameter.names, parameter.mesh)
    return parameter.replace_boxed(kernel) if isinstance(parameter, meta.AxisMetadata) else kernel
