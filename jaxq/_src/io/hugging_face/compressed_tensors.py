"""compressed-tensors, which llmcompressor writes: packed integers, int8 or fp8."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, count_groups
from jaxq._src.io.hugging_face.folder import Shards
from jaxq._src.io.hugging_face.layer import (
    Describe,
    Layer,
    Settings,
    block_size,
    centre,
    choice,
    read_groups,
    unpack_bits,
)
from jaxq._src.io.repack import Rows, integer_format

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
_PARTS = ("weight", *(f"weight_{p}" for p in ("packed", "shape", "scale", "zero_point", "g_idx")))


@dataclasses.dataclass(frozen=True)
class _Scheme:
    bits: int
    is_float: bool
    symmetric: bool
    channels: int  # How many share a scale; PER_CHANNEL stands for all, as it does in `block`.
    block: int

    def spans(self, n: int, k: int) -> tuple[int, int]:
        """How many channels and inputs of such a matrix share a scale."""
        return (
            self.channels if 0 < self.channels < n else n,
            self.block if 0 < self.block < k else k,
        )

    def scales_shape(self, n: int, k: int) -> tuple[int, int]:
        return count_groups(n, self.channels), count_groups(k, self.block)

    def packed_widths(self, count: int) -> tuple[int, int]:
        """Old versions let no value cross into the next word."""
        return ceil_div(count * self.bits, 32), ceil_div(count, 32 // self.bits)


def compressed_layers(shards: Shards, settings: Settings) -> tuple[list[str], Describe]:
    choice(settings, "format", _FORMATS, "dense")
    if _section(settings, "sparsity_config").get("format", "dense") != "dense":
        raise ValueError("sparsity_config describes sparse tensors, which are unsupported")
    _refuse_online_transforms(_section(settings, "transform_config"))
    groups = _section(settings, "config_groups")
    schemes = [
        _scheme(group) for name in groups if (group := _section(groups, name)).get("weights")
    ]
    bytewise = [
        prefix
        for prefix in shards.layers_with("weight")
        if shards.tensors[prefix + "weight"].dtype.itemsize == 1
    ]
    prefixes = shards.layers_with("weight_packed") + bytewise
    return prefixes, lambda prefix: _describe(shards, prefix, schemes)


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be a JSON object")
    return section


def _refuse_online_transforms(settings: Settings) -> None:
    groups = _section(settings, "config_groups")
    for name in groups:
        steps = _section(groups, name).get("apply")
        for step in steps if isinstance(steps, list) else [None]:
            location = step.get("location") if isinstance(step, dict) else None
            if location not in ("weight_input", "weight_output"):
                raise ValueError("transform_config rotates activations, which is unsupported")


def _scheme(group: Settings) -> _Scheme:
    choice(group, "format", _FORMATS, "dense")
    weights = _section(group, "weights")
    is_float = choice(weights, "type", ("int", "float"), "int") == "float"
    bits = choice(weights, "num_bits", (8,) if is_float else tuple(range(1, 9)), 8)
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == PER_CHANNEL else "group"
    strategy = choice(weights, "strategy", ("tensor", "channel", "group", "block"), implied)
    channels = PER_CHANNEL if strategy == "tensor" else 1
    block = block_size(size) if strategy == "group" else PER_CHANNEL
    if strategy == "block":
        sizes = weights.get("block_structure")
        if not isinstance(sizes, list) or len(sizes) != 2:
            raise ValueError("block_structure must list two sizes")
        channels, block = (block_size(size, "block_structure") for size in sizes)
    symmetric = choice(weights, "symmetric", (True,) if is_float else (False, True), True)
    return _Scheme(bits, is_float, symmetric, channels, block)


def _describe(shards: Shards, prefix: str, schemes: list[_Scheme]) -> Layer:
    weight, packed, shape, scale, zero_point, g_idx = (prefix + part for part in _PARTS)
    if is_packed := packed in shards.tensors:
        shards.expect(shape, np.integer, (2,))
        n, k = shards.read(shape).tolist()
        _, width = shards.expect(packed, np.int32, (n, None)).shape
        schemes = [s for s in schemes if not s.is_float and width in s.packed_widths(k)]
    else:
        is_float = shards.tensors[weight].dtype.kind not in "iub"
        dtype = jnp.float8_e4m3fn if is_float else np.int8
        n, k = shards.expect(weight, dtype, (None, None)).shape
        schemes = [s for s in schemes if s.is_float == is_float]
    stored_shape = shards.expect(scale, jnp.floating, (), (1,), (None, None)).shape
    scales_shape = stored_shape if len(stored_shape) == 2 else (1, 1)
    schemes = [s for s in schemes if s.scales_shape(n, k) == scales_shape]
    scheme = _only_match(schemes, is_packed, n, k)

    has_zeros = zero_point in shards.tensors
    zeros_packed = has_zeros and is_packed and shards.tensors[zero_point].dtype == np.int32
    if zeros_packed:
        rows, count = scales_shape
        shards.expect(zero_point, np.int32, *((size, count) for size in scheme.packed_widths(rows)))
    elif has_zeros or not scheme.symmetric:
        shards.expect(zero_point, np.generic if scheme.is_float else np.int8, stored_shape)

    def per_channel(values: np.ndarray) -> np.ndarray:
        span, _ = scheme.spans(n, k)
        return values.reshape(scales_shape).take(np.arange(n) // span, axis=0)

    def unpack() -> Rows:
        if is_packed:
            codes = _unpack(shards.read(packed), scheme, k)
        else:
            codes = _checked(shards.read(weight), scheme)
        zeros = shards.read(zero_point) if has_zeros else None
        if zeros is not None and zeros_packed:
            zeros = _unpack(zeros.T, scheme, scales_shape[0]).T
        if zeros is not None and scheme.symmetric and not zeros.astype(np.float32).any():
            zeros = None
        if zeros is not None and scheme.is_float:
            raise ValueError("it has zero points, which fp8 cannot hold")
        scales = per_channel(shards.read(scale))
        return Rows(codes, scales, None if zeros is None else per_channel(zeros))

    unused = g_idx not in shards.tensors or (shards.read(g_idx) == -1).any()
    groups = None if unused else read_groups(shards, g_idx, k, scales_shape[1])
    stored = "fp8" if scheme.is_float else f"{'packed ' if is_packed else ''}int{scheme.bits}"
    format = "fp8" if scheme.is_float else integer_format(scheme.bits)
    return Layer(stored, _PARTS, k, n, format, scheme.block, unpack, groups)


def _only_match(schemes: list[_Scheme], is_packed: bool, n: int, k: int) -> _Scheme:
    """Shapes choose a layer's scheme, since `targets` name classes that only the model knows."""
    if not schemes:
        raise ValueError("its shapes fit none of the config_groups in config.json")
    if is_packed and len({scheme.bits for scheme in schemes}) > 1:
        raise ValueError("its shapes fit several config_groups, with different num_bits")
    if len({scheme.spans(n, k) for scheme in schemes}) > 1:
        raise ValueError("its shapes fit several config_groups, with different groups or blocks")
    return max(schemes, key=lambda scheme: (scheme.bits, scheme.symmetric))


def _unpack(words: np.ndarray, scheme: _Scheme, count: int) -> np.ndarray:
    bits = scheme.bits
    if words.shape[1] == scheme.packed_widths(count)[0]:
        return centre(unpack_bits(words, bits, count), bits)
    fields = unpack_bits(words.reshape(-1, 1), bits, 32 // bits)
    return centre(fields.reshape(len(words), -1)[:, :count], bits)


def _checked(codes: Any, scheme: _Scheme) -> np.ndarray:
    if scheme.is_float:
        if (codes.view(np.uint8) & 127).max() == 127:
            raise ValueError("it holds NaN")
    elif not -(2 ** (scheme.bits - 1)) <= codes.min() <= codes.max() < 2 ** (scheme.bits - 1):
        raise ValueError(f"it holds codes that do not fit num_bits, {scheme.bits}")
    return np.asarray(codes)
