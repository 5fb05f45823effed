"""Linen's dense layers with packed kernels."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype

from jaxq._src.accelerate.adapters import Adapted
from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.accelerate.plan import Pack
from jaxq._src.array.qarray import QArray
from jaxq._src.flax.linen.boxes import convert_parameter, unbox
from jaxq._src.flax.linen.calls import call_layer, find_folding, stored_kernel
from jaxq._src.formats import get_format
from jaxq._src.formats.activations import check_activations
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rounding import warn_if_too_dense
from jaxq._src.quantize.rules import Scheme

FLOAT_KERNEL_WARNING = "a quantized layer was given a float kernel"


class Dense(nn.Dense):
    """`nn.Dense` with a frozen, packed kernel. It takes Flax's arguments, and these keywords.

    Attributes:
        format: as in `jaxq.quantize`, and so are `group_size` and `symmetric`. `init` draws the
            kernel that Flax's layer would, and quantizes it.
        activations: as in `jaxq.matmul`.
        trainable: keep the kernel in float, and round it on every call, with a straight-through
            gradient. `pack_variables` packs it after training.
    """

    _: dataclasses.KW_ONLY
    format: str = "int4"
    group_size: int | None = None
    symmetric: bool = True
    activations: str | None = None
    trainable: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call(self, inputs, super().__call__)


class DenseGeneral(nn.DenseGeneral):
    """`nn.DenseGeneral` with a frozen, packed kernel, and the keywords of `jaxq.linen.Dense`."""

    _: dataclasses.KW_ONLY
    format: str = "int4"
    group_size: int | None = None
    symmetric: bool = True
    activations: str | None = None
    trainable: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call(self, inputs, super().__call__)


def find_custom_hook(layer: Any) -> str | None:
    """An attribute through which Flax's layer is made to compute something else."""
    hooks = {"dot_general": jax.lax.dot_general, "dot_general_cls": None}
    for hook, default in (hooks | {"promote_dtype": promote_dtype}).items():
        if getattr(layer, hook, None) not in (None, default):
            return hook
    return None


def _call(
    layer: Dense | DenseGeneral, inputs: jax.Array, float_call: Callable[[jax.Array], Any]
) -> jax.Array:
    if isinstance(layer.use_bias, str):
        raise TypeError(f"format is a keyword here: write format={layer.use_bias!r}")
    if (hook := find_custom_hook(layer)) is not None:
        raise ValueError(f"a quantized layer cannot use a custom {hook}")
    scheme = Scheme.create(layer.format, layer.group_size, layer.symmetric, layer.activations)
    folding, kernel = find_folding(layer, inputs), stored_kernel(layer)
    assert folding is not None
    if kernel is None:
        float_call(inputs)  # Makes the parameters, or says why it cannot.
        drawn: Any = layer.get_variable("params", "kernel")
        step = Pack(folding, scheme)
        parameter = convert_parameter(drawn, step, layer.trainable, "kernel_init's result")
        layer.put_variable("params", "kernel", parameter)
        if isinstance(kernel := unbox(parameter), PackedKernel):
            warn_if_too_dense(kernel.matrix)

    def prepared(stored: Any) -> Kernel:
        own = stored if isinstance(stored, Kernel) else _as_kernel(layer, stored, folding, scheme)
        return _with_activations(own, layer.activations)

    if isinstance(kernel, Adapted):
        return call_layer(layer, dataclasses.replace(kernel, base=prepared(kernel.base)), inputs)
    return call_layer(layer, prepared(kernel), inputs)


def _as_kernel(
    layer: Dense | DenseGeneral, stored: Any, folding: Folding, scheme: Scheme
) -> Kernel:
    """For params that hold a bare QArray, or float weights."""
    name = "/".join((*layer.path, "kernel"))
    if isinstance(stored, QArray):
        if stored.shape != folding.folded_shape:
            raise ValueError(f"{name!r} is {stored!r}, but this call needs {folding.folded_shape}")
        return PackedKernel(stored, folding, jnp.dtype(layer.param_dtype), None)
    if not hasattr(stored, "shape"):
        raise TypeError(
            f"{name!r} must be a kernel, a QArray or an array, got {type(stored).__name__}; to "
            "load a trainable kernel, pass the model's variables as `like`"
        )
    if not layer.trainable:
        warnings.warn(
            f"{FLOAT_KERNEL_WARNING}, which it rounds on every call and is slow; pack the "
            "variables once with jaxq.linen.quantize_model",
            stacklevel=4,
        )
    shape = stored.shape[-len(folding.shape) :]
    return TrainableKernel(stored, dataclasses.replace(folding, shape=shape), scheme)


def _with_activations(kernel: Kernel, activations: str | None) -> Kernel:
    """A layer's `activations` serve a kernel that names none itself."""
    if activations is None or kernel.scheme.activations is not None:
        return kernel
    check_activations(activations, get_format(kernel.scheme.format))
    if isinstance(kernel, PackedKernel):
        return dataclasses.replace(kernel, activations=activations)
    scheme = dataclasses.replace(kernel.scheme, activations=activations)
    return dataclasses.replace(kernel, scheme=scheme)
