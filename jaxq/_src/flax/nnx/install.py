"""Turns one float layer into a quantized one, in place."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.accelerate.plan import Pack
from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.flax.nnx.layers import QUANTIZED
from jaxq._src.flax.nnx.survey import KINDS, Site
from jaxq._src.flax.nnx.weights import Packed, in_place_of
from jaxq._src.formats.activations import check_activations


def set_weights(layer: nnx.Module, qw: QArray, *, activations: str | None = None) -> None:
    """Makes a Linear, LinearGeneral, Einsum or Embed layer multiply by `qw`, in place.

    The layer may be float or quantized, and concrete or abstract: its weights are never read.

    Args:
        layer: the layer to change.
        qw: [..., K, N], with the kernel's input axes merged into K and its output axes into N.
            For an Embed that is [features, num_embeddings].
        activations: as in `jaxq.matmul`.
    """
    if not isinstance(layer, KINDS):
        raise TypeError(
            f"layer must be a Linear, LinearGeneral, Einsum or Embed, got {type(layer).__name__}"
        )
    site = Site(layer)
    if not site.is_packed and (obstacle := site.obstacle()) is not None:
        raise ValueError(f"this layer cannot hold packed weights: {obstacle}")
    folding = site.weights.folding if site.is_packed else site.folding()
    if folding is None:
        raise ValueError("this layer cannot hold packed weights: it is not a matmul")
    check_qarray(qw)
    check_activations(activations, qw.codec)
    expected = site.kernel.shape[: -len(folding.shape)] + folding.folded_shape
    if qw.shape != expected:
        raise ValueError(f"qw has shape {qw.shape}, but this layer needs {expected}")
    packed = PackedKernel(qw, folding, jnp.dtype(site.kernel.dtype), activations)
    install(site, in_place_of(site.weights, packed))


def install(site: Site, weights: Packed) -> None:
    """In place, so that every reference to the layer sees the change, whatever holds it."""
    setattr(site.layer, site.attribute, weights)
    if "rounding" in vars(site.layer):
        del site.layer.rounding
    object.__setattr__(site.layer, "__class__", _quantized_class(site.layer.__class__))


def make_trainable(site: Site, rounding: Pack) -> None:
    """The layer keeps its float Param, and rounds it on every call."""
    site.layer.rounding = rounding
    object.__setattr__(site.layer, "__class__", _quantized_class(site.layer.__class__))


@functools.cache
def _quantized_class(cls: type) -> type:
    """For a user's subclass of a Flax layer, a class that also keeps the subclass's methods."""
    if cls in QUANTIZED:
        return QUANTIZED[cls]
    if issubclass(cls, tuple(QUANTIZED.values())) or not issubclass(cls, KINDS):
        return cls

    def reduce(layer: Any) -> tuple[Any, ...]:
        return _new_layer, (cls,), vars(layer)  # pickle cannot find the new class by its name.

    base = next(quantized for kind, quantized in QUANTIZED.items() if issubclass(cls, kind))
    metaclass: Any = type(cls)
    namespace = {"__reduce__": reduce, "__module__": __name__}
    mixed: type = metaclass(cls.__name__, (cls, base), namespace)
    return mixed


def _new_layer(cls: type) -> Any:
    return object.__new__(_quantized_class(cls))
