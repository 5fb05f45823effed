"""What Hugging Face's quantized layouts share: a layer's weights are several tensors."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.io.errors import printable
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.repack import Quantized

Option = TypeVar("Option")


class Layer(NamedTuple):
    weights: Quantized
    parts: tuple[str, ...]  # The tensors that it is made of, if they are there.

    def with_parts(self, *parts: str) -> "Layer":
        return Layer(self.weights, self.parts + parts)

    def with_weights(self, **changes: Any) -> "Layer":
        return Layer(dataclasses.replace(self.weights, **changes), self.parts)


# The names of a checkpoint's quantized weights, and a function that checks and describes each.
Layers = tuple[list[str], Callable[[str], Layer]]


def part_of(weights: str, part: str) -> str:
    """The name of another tensor of the layer whose weights have this name."""
    return weights.removesuffix("weight") + part


def layer_name(weights: str) -> str:
    return weights.removesuffix("weight").removesuffix(".")


def first_fit(options: Iterable[Option], describe: Callable[[Option], Layer]) -> Layer:
    """The layer by the first option that its tensors fit. If none does, the first one's error."""
    errors = []
    for option in options:
        try:
            return describe(option)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def in_order_of(layer: Layer, shards: Shards, g_idx: str) -> Layer:
    """Heeds the optional tensor that gives each input's group."""
    if g_idx not in shards.tensors:
        return layer
    k, block = layer.weights.shape[-2], layer.weights.block
    shards.expect(g_idx, np.integer, (k,))
    blocks = np.array(shards.read(g_idx))
    ordered = np.arange(k) // (k if block == PER_CHANNEL else block)
    if blocks.min() < 0 or blocks.max() > ordered[-1]:
        raise ValueError(f"'{printable(g_idx)}' must hold groups from 0 to {ordered[-1]}")
    if (blocks != ordered).any():
        layer = layer.with_weights(blocks=blocks)
    return layer.with_parts(g_idx)


def read_scales(shards: Shards, name: str) -> np.ndarray:
    """A small tensor of scales, as float32."""
    return finite(shards.read(name).astype(np.float32), name)


def finite(scales: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(scales).all():
        raise ValueError(f"'{printable(name)}' holds a scale that is NaN or Inf")
    return scales


def scale_columns(rows: np.ndarray, name: str) -> np.ndarray:
    """Scales [n, blocks] of any float type -> float32 [blocks, n]."""
    return finite(rows.T.astype(np.float32, order="C"), name)
