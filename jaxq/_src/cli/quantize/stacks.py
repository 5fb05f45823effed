"""Which way round a stack of experts is stored.

Qwen3-MoE has [experts, out, in] and gpt-oss [experts, in, out], under the same names.
"""

import re
from collections.abc import Mapping

from jaxq._src.io.source import Source
from jaxq._src.quantize.patterns import layer_of

Shape = tuple[int, ...]

AXIS_ORDERS = IN_OUT, OUT_IN = "in-out", "out-in"
# The projections from the model's width, and back to it. Each is matched in a layer's last name.
_UP = re.compile(r"(^|_)(gate|up|in|input|w1|w3|v1|wi|fc|fc1|mlp1)(_|$)")
_DOWN = re.compile(r"(^|_)(down|out|output|w2|wo|c_proj|fc2|mlp2)(_|$)")


def is_projection(name: str) -> bool:
    return _is(_UP, name) or _is(_DOWN, name)


def axis_order(
    name: str, module: Mapping[str, Shape], source: Source, given: str | None
) -> str | None:
    """None if nothing tells. `module` has the shapes of the tensor and of its siblings."""
    if source.layout == "GGUF":
        return IN_OUT
    if given is not None:
        return given
    if name.endswith("kernel"):  # Flax's name, and Flax's order.
        return IN_OUT
    if len(module[name]) != 3 or not is_projection(name):
        return None
    stacks = {other: shape[1:] for other, shape in module.items() if len(shape) == 3}
    downs = [shape for other, shape in stacks.items() if _is(_DOWN, other)]
    ups = [shape for other, shape in stacks.items() if _is(_UP, other) and not _is(_DOWN, other)]
    for width in (None, _model_width(source)):
        orders = [
            order
            for order, step in ((IN_OUT, 1), (OUT_IN, -1))
            if _fit([up[::step] for up in ups], [down[::step] for down in downs], width)
        ]
        if len(orders) == 1:
            return orders[0]
    return None


def _fit(ups: list[Shape], downs: list[Shape], width: int | None) -> bool:
    """Whether these [in, out] shapes make an MLP of that width, perhaps with gate and up fused."""
    widths = {k for k, _ in ups} | {n for _, n in downs} | ({width} if width else set())
    return len(widths) == 1 and all(n in (k, 2 * k) for _, n in ups for k, _ in downs)


def _model_width(source: Source) -> int | None:
    for config in (source.metadata.get("text_config"), source.metadata):
        for key in ("hidden_size", "d_model"):
            if isinstance(config, dict) and isinstance(width := config.get(key), int):
                return width
    return None


def _is(kind: re.Pattern[str], name: str) -> bool:
    return kind.search(layer_of(name).rpartition("/")[2]) is not None
