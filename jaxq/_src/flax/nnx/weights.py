"""The Variable that holds a packed kernel, and how it stands in for a Param."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.spmd import get_var_pspec
from jax.sharding import NamedSharding, Sharding

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.packing import Destination, find_sharding, pack_kernel, place
from jaxq._src.accelerate.plan import Pack


class Packed(nnx.Variable[PackedKernel]):
    """The Variable of packed weights. It is not an `nnx.Param`, so training leaves it alone.

    `layer.kernel.matrix` is the QArray, and `layer.kernel.dequantize()` the float kernel.
    """

    _belongs_to_a_jaxq_layer = True  # So `accelerate` hands the layer its kernel as it is.

    def __jax_array__(self) -> jax.Array:
        return self.get_value().__jax_array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.get_value().__array__(dtype)

    def replace(self, *args: Any, **kwargs: Any) -> Any:
        return super().replace(*map(self._for_each_leaf, args), **kwargs)

    def set_value(self, value: Any, **kwargs: Any) -> None:
        super().set_value(self._for_each_leaf(value), **kwargs)

    def _for_each_leaf(self, value: Any) -> Any:
        """Flax describes a Variable's sharding as if it held one array, which no leaf is like."""
        kernel = self.get_raw_value()
        if not isinstance(kernel, PackedKernel):
            return value
        if isinstance(value, jax.P):
            return kernel.leaf_specs(value)
        if isinstance(value, jax.ShapeDtypeStruct) and isinstance(value.sharding, NamedSharding):
            blank = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), kernel.matrix)
            return place(dataclasses.replace(kernel, matrix=blank), value.sharding, "a kernel")
        return value


def in_place_of(variable: nnx.Variable[Any], kernel: PackedKernel) -> Packed:
    """A Packed with the metadata of `variable`, less the hooks, which expect an array."""
    packed = Packed(kernel)
    # Set afterwards, or Flax would shard every leaf by the float kernel's axes.
    for name, value in variable.get_metadata(exclude_required=True).items():
        if not name.startswith("on_"):
            packed.set_metadata(name, value)
    return packed


def find_variable_sharding(variable: nnx.Variable[Any], device: Destination) -> Sharding | None:
    return find_sharding(variable.get_value(), device, get_var_pspec(variable))


def pack_variable(variable: nnx.Variable[Any], step: Pack, name: str) -> Packed:
    sharding = find_variable_sharding(variable, None)
    kernel = pack_kernel(variable.get_value(), step.folding, step.scheme, name, sharding)
    return in_place_of(variable, kernel)
