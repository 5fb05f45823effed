"""Decides what becomes of each layer, before any weight is touched."""

import abc
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.rules import Policy, Scheme, Weight


class Layer(abc.ABC):
    """A layer of a model, in either kind of Flax."""

    paths: list[str]  # Every path that leads to it.

    @property
    def name(self) -> str:
        return self.paths[0] or "(model)"

    @property
    def attribute(self) -> str:
        return "embedding" if self.is_embedding else "kernel"

    @property
    def description(self) -> str:
        return f"the {self.attribute} of layer {self.name!r}"

    @property
    def is_packed(self) -> bool:
        return isinstance(self.kernel, PackedKernel)

    @property
    @abc.abstractmethod
    def is_embedding(self) -> bool: ...

    @property
    @abc.abstractmethod
    def kernel(self) -> Any:
        """The float array or the PackedKernel."""

    @property
    @abc.abstractmethod
    def tie(self) -> Hashable:
        """Equal for layers that share their kernel."""

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why a packed kernel could change what this float layer computes, if it could."""

    @abc.abstractmethod
    def folding(self) -> Folding | None:
        """For a float layer without an obstacle. None if it is not a matmul."""

    def _check_kernel(self, declared: tuple[int, ...]) -> str | None:
        """The obstacle in a kernel that should have the `declared` shape, or be a stack of such."""
        dtype, shape = self.kernel.dtype, self.kernel.shape
        if not jnp.issubdtype(dtype, jnp.floating):
            return f"its {self.attribute} is {dtype}"
        if 0 in shape:
            return f"its {self.attribute} is empty"
        if len(shape) != len(declared) and shape[-len(declared) :] != declared:
            return f"its {self.attribute} has shape {shape}, which does not end in {declared}"
        return None


AnyLayer = TypeVar("AnyLayer", bound=Layer)


@dataclasses.dataclass(frozen=True)
class Pack:
    folding: Folding
    scheme: Scheme

    def shape_of(self, kernel: Any) -> tuple[int, ...]:
        """[*stack, *batch, K, N]"""
        return (*kernel.shape[: -len(self.folding.shape)], *self.folding.folded_shape)


@dataclasses.dataclass(frozen=True)
class Keep:
    reason: str
    unexpected: bool = False  # The caller asked for something else, and should be told.


def plan_layers(
    layers: Sequence[AnyLayer], policy: Policy, kinds: str
) -> dict[AnyLayer, Pack | Keep]:
    """`kinds` names the layers' classes, for errors."""
    weights = {layer: Weight(layer.paths, layer.is_embedding, layer.tie) for layer in layers}
    choices = policy.choose(weights, kinds)
    return {layer: _plan_layer(layer, choice.scheme) for layer, choice in choices.items()}


def _plan_layer(layer: Layer, scheme: Scheme | None) -> Pack | Keep:
    if layer.is_packed:
        present = layer.kernel.scheme
        return Keep(f"already {present}", unexpected=scheme not in (None, present))
    if scheme is None:
        return Keep("skipped")
    if (obstacle := layer.obstacle()) is not None:
        return Keep(obstacle, unexpected=True)
    folding = layer.folding()
    return Keep("not a matmul") if folding is None else Pack(folding, scheme)
