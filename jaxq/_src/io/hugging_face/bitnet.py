"""Hugging Face's BitNet: ternary weights with one scale for a whole matrix."""

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Describe, Layer, Settings, choice
from jaxq._src.io.repack import Rows

_PARTS = ("weight", "weight_scale")
_LEAST_SCALE = 1e-5


def bitnet_layers(shards: Shards, settings: Settings) -> tuple[list[str], Describe]:
    layer_class = choice(settings, "linear_class", ("bitlinear", "autobitlinear"), "bitlinear")
    mode = choice(settings, "quantization_mode", ("offline", "online"), "offline")
    if layer_class == "autobitlinear" and mode == "online":
        return _online_layers(shards, settings)

    def describe(prefix: str) -> Layer:
        weight, weight_scale = (prefix + part for part in _PARTS)
        quarter, k = shards.expect(weight, np.uint8, (None, None)).shape
        shards.expect(weight_scale, jnp.floating, (1,), ())

        def unpack() -> Rows:
            packed = shards.read(weight)
            digits = np.concatenate([packed >> shift & 3 for shift in range(0, 8, 2)])
            if digits.max() == 3:
                raise ValueError("it holds the code 3, which BitNet does not use")
            stored = shards.read(weight_scale).astype(np.float32)
            scale = 1 / stored if layer_class == "bitlinear" else stored
            return Rows(digits.view(np.int8) - 1, np.full((len(digits), 1), scale))

        return Layer("BitNet", _PARTS, k, 4 * quarter, "ternary", PER_CHANNEL, unpack)

    prefixes = shards.layers_with("weight")
    return [p for p in prefixes if shards.tensors[p + "weight"].dtype == np.uint8], describe


def _online_layers(shards: Shards, settings: Settings) -> tuple[list[str], Describe]:
    """Float matrices, which the model rounds on every call."""
    kept = settings.get("modules_to_not_convert") or []
    if not isinstance(kept, list) or not all(isinstance(name, str) for name in kept):
        raise ValueError("modules_to_not_convert must be a list of names")

    def is_rounded(prefix: str) -> bool:
        if len(shards.tensors[prefix + "weight"].shape) != 2 or "embed" in prefix:
            return False
        return not any(f".{name}." in f".{prefix}" for name in ("lm_head", *kept))

    def describe(prefix: str) -> Layer:
        n, k = shards.expect(prefix + "weight", jnp.floating, (None, None)).shape

        def unpack() -> Rows:
            weights = shards.read(prefix + "weight").astype(np.float32)
            scale = np.float32(np.maximum(np.abs(weights).mean(dtype=np.float64), _LEAST_SCALE))
            return Rows(
                np.rint(weights / scale).clip(-1, 1).astype(np.int8), np.full((n, 1), scale)
            )

        return Layer("BitNet, online", ("weight",), k, n, "ternary", PER_CHANNEL, unpack)

    return list(filter(is_rounded, shards.layers_with("weight"))), describe
