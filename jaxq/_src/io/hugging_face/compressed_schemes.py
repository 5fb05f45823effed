"""The settings of compressed-tensors: a scheme for each of its `config_groups`."""

import dataclasses
import re

from jaxq._src.formats.layout import PER_CHANNEL, ceil_div, count_groups
from jaxq._src.io.hugging_face.settings import (
    Settings,
    block_size,
    block_sizes,
    choice,
    pattern,
    refuse_unknown,
    section,
    sections,
)

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
    *("mixed-precision", "dense"),
)
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"
_KEYS = "num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"


@dataclasses.dataclass(frozen=True)
class Scheme:
    bits: int
    is_float: bool
    symmetric: bool
    channels: int  # How many share a scale; PER_CHANNEL stands for all, as it does in `block`.
    block: int
    has_global_scale: bool
    targets: tuple[re.Pattern[str], ...]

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


def read_schemes(settings: Settings) -> list[Scheme]:
    refuse_unknown(settings, ("format", "config_groups", "sparsity_config", "transform_config"))
    choice(settings, "format", _FORMATS, "dense")
    if section(settings, "sparsity_config").get("format", "dense") != "dense":
        raise ValueError("sparsity_config describes sparse tensors, which are unsupported")
    for group in sections(section(settings, "transform_config"), "config_groups").values():
        steps = group.get("apply")
        for step in steps if isinstance(steps, list) else [None]:
            location = step.get("location") if isinstance(step, dict) else None
            if location not in ("weight_input", "weight_output"):
                raise ValueError("transform_config rotates activations, which is unsupported")
    groups = sections(settings, "config_groups").values()
    return [_scheme(group) for group in groups if group.get("weights")]


def _scheme(group: Settings) -> Scheme:
    refuse_unknown(group, ("format", "weights"))
    choice(group, "format", _FORMATS, "dense")
    refuse_unknown(weights := section(group, "weights"), _KEYS)
    is_float = choice(weights, "type", ("int", "float"), "int") == "float"
    bits = choice(weights, "num_bits", (4, 8) if is_float else tuple(range(1, 9)), 8)
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == PER_CHANNEL else "group"
    strategy = choice(weights, "strategy", _STRATEGIES, implied)
    channels = PER_CHANNEL if strategy == "tensor" else 1
    block = block_size(size) if strategy.endswith("group") else PER_CHANNEL
    if strategy == "block":
        channels, block = block_sizes(weights, "block_structure")
    if is_float and bits == 4:
        choice(weights, "strategy", ("group", "tensor_group"), implied)
        choice(weights, "group_size", (16, 32, 64, 128))
    symmetric = choice(weights, "symmetric", (True,) if is_float else (False, True), True)
    targets = group.get("targets")
    patterns = tuple(
        pattern(text[3:] if text.startswith("re:") else re.escape(text) + "$", "targets")
        for text in (map(str, targets) if isinstance(targets, list) else ())
    )
    return Scheme(bits, is_float, symmetric, channels, block, strategy == "tensor_group", patterns)
