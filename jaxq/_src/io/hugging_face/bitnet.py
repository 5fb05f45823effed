"""Hugging Face's BitNet: ternary weights with one scale for a whole matrix."""

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.io.codes import Codes
from jaxq._src.io.columns import centre, columns
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import Layer, Layers, layer_name, part_of, read_scales
from jaxq._src.io.hugging_face.settings import Settings, choice, pattern, refuse_unknown
from jaxq._src.io.repack import Quantized, Reader

_LEAST_SCALE = 1e-5


def bitnet_layers(shards: Shards, settings: Settings) -> Layers:
    refuse_unknown(settings, ("linear_class", "quantization_mode"))
    layer_class = choice(settings, "linear_class", ("bitlinear", "autobitlinear"), "bitlinear")
    mode = choice(settings, "quantization_mode", ("offline", "online"), "offline")
    if layer_class == "autobitlinear" and mode == "online":
        return _online_layers(shards, settings)

    def describe(name: str) -> Layer:
        quarter, k = shards.expect(name, np.uint8, (None, None)).shape
        shards.expect(weight_scale := part_of(name, "weight_scale"), jnp.floating, (1,), ())

        def open() -> Reader:
            packed, stored = shards.read(name), read_scales(shards, weight_scale)
            scale = 1 / stored if layer_class == "bitlinear" else stored

            def read(_: int, channels: slice) -> Codes:
                field, rows = np.divmod(np.arange(channels.start, channels.stop), quarter)
                digits = columns(packed[rows]) >> (2 * field).astype(np.uint8) & 3
                if digits.max() == 3:
                    raise ValueError("it holds the code 3, which BitNet does not use")
                return Codes(centre(digits, 1), np.full((1, len(rows)), scale))

            return read

        weights = Quantized("BitNet", (k, 4 * quarter), "ternary", PER_CHANNEL, open)
        return Layer(weights, (name, weight_scale))

    return shards.weights_of(np.uint8), describe


def _online_layers(shards: Shards, settings: Settings) -> Layers:
    """Float matrices, which the model rounds on every call."""
    key = "modules_to_not_convert"
    kept = ["lm_head"] if settings.get(key) is None else settings[key]
    if not isinstance(kept, list) or not all(isinstance(name, str) for name in kept):
        raise ValueError(f"{key} must be a list of names")
    # Each is a regular expression that matches up to a dot or the end, or else a literal ending.
    starts = [pattern(rf"(?:{text})(?:(?<=\.)|(?=\.|$))", key) for text in kept]

    def is_rounded(name: str) -> bool:
        layer = layer_name(name)
        if len(shards.tensors[name].shape) != 2 or "embed" in layer:
            return False
        return not layer.endswith(tuple(kept)) and not any(start.match(layer) for start in starts)

    def describe(name: str) -> Layer:
        n, k = shards.expect(name, jnp.floating, (None, None)).shape

        def open() -> Reader:
            rows = shards.read(name)
            total = sum(np.abs(row.astype(np.float64)).sum() for row in rows)
            scale = np.float32(np.maximum(total / rows.size, _LEAST_SCALE))

            def read(_: int, channels: slice) -> Codes:
                codes = np.rint(rows[channels].astype(np.float32) / scale).clip(-1, 1)
                trits = columns(codes.astype(np.int8).view(np.uint8))
                return Codes(trits, np.full((1, len(codes)), scale))

            return read

        return Layer(Quantized("BitNet, online", (k, n), "ternary", PER_CHANNEL, open), (name,))

    return list(filter(is_rounded, shards.weights_with("weight"))), describe
