"""The weights that a model has: their roles in the decoder, their names and their shapes.

A model's parameters are one flat dict, under the names that transformers gives them.
"""

import enum
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from jaxq._src.lm.model.config import Config, Layer

Params = dict[str, Any]  # By name. A value is an array, or packed.
Weights = dict[str, Any]  # By role, for one layer or for all that is outside the layers.

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_OUTER_NAMES = {"embedding": EMBEDDING, "norm": NORM, "head": HEAD}
LAYER_NAMES = {
    "attention_norm": "input_layernorm.weight",
    "q": "self_attn.q_proj.weight",
    "k": "self_attn.k_proj.weight",
    "v": "self_attn.v_proj.weight",
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
    "sinks": "self_attn.sinks",
    "attended_norm": "self_attn.attn_sub_norm.weight",
    "out": "self_attn.o_proj.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "gate": "mlp.gate_proj.weight",
    "up": "mlp.up_proj.weight",
    "hidden_norm": "mlp.ffn_sub_norm.weight",
    "down": "mlp.down_proj.weight",
    "mlp_post_norm": "post_feedforward_layernorm.weight",
    "router": "mlp.router.weight",
    # Experts have either the first of these, or the next two.
    "experts_gate_up": "mlp.experts.gate_up_proj",
    "experts_gate": "mlp.experts.gate_proj",
    "experts_up": "mlp.experts.up_proj",
    "experts_down": "mlp.experts.down_proj",
}


class Kind(enum.Enum):
    VECTOR = enum.auto()  # A norm's gains, or sinks. They stay in float32.
    BIAS = enum.auto()
    TABLE = enum.auto()  # [vocabulary, width]
    ROUTER = enum.auto()  # [experts, width], since XLA is slow to sum down so few columns.
    MATRIX = enum.auto()  # [K, N]
    EXPERTS = enum.auto()  # [experts, K, N]

    @property
    def has_inputs_last(self) -> bool:
        return self in (Kind.TABLE, Kind.ROUTER)


class Slot(NamedTuple):
    name: str
    role: str
    kind: Kind
    shape: tuple[int, ...]

    @property
    def layer(self) -> int:
        """Its index, for a weight that is in one."""
        return int(self.name.split(".")[2])


def name_of(config: Config, index: int, role: str) -> str:
    """Of a weight of the layer with that index."""
    if role.endswith("_bias"):
        matrix = name_of(config, index, role.removesuffix("_bias"))
        return matrix.removesuffix("weight") + "bias" if "experts" not in role else f"{matrix}_bias"
    return f"model.layers.{index}.{config.architecture.names.get(role) or LAYER_NAMES[role]}"


def slots(config: Config, present: Container[str] = ()) -> Iterator[Slot]:
    """Every weight. A layer's experts have gate and up apart if `present` names them so."""
    yield Slot(EMBEDDING, "embedding", Kind.TABLE, (config.vocabulary, config.width))
    for index, layer in enumerate(config.layers):
        is_apart = name_of(config, index, "experts_gate") in present
        for role, (kind, shape) in _layer_shapes(config, layer, is_apart).items():
            yield Slot(name_of(config, index, role), role, kind, shape)
    yield Slot(NORM, "norm", Kind.VECTOR, (config.width,))
    if not config.has_tied_head:
        yield Slot(HEAD, "head", Kind.MATRIX, (config.width, config.vocabulary))


def by_role(config: Config, params: Mapping[str, Any]) -> tuple[Weights, list[Weights]]:
    """The weights outside the layers, and each layer's."""
    layers: list[Weights] = [{} for _ in config.layers]
    outer: Weights = {}
    for slot in slots(config, params):
        home = outer if slot.role in _OUTER_NAMES else layers[slot.layer]
        home[slot.role] = params[slot.name]
    return outer, layers


def _layer_shapes(
    config: Config, layer: Layer, is_apart: bool
) -> dict[str, tuple[Kind, tuple[int, ...]]]:
    width, hidden, experts = config.width, config.mlp_width, config.experts
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    matrices = {"q": (width, queries), "k": (width, keys), "v": (width, keys)}
    matrices |= {"out": (queries, width)}
    biased = list(matrices) if config.has_attention_bias else []
    shapes: dict[str, tuple[Kind, tuple[int, ...]]] = {}
    if experts is not None and layer.has_experts:
        shapes["router"] = Kind.ROUTER, (experts.total, width)
        stacks = {"experts_gate_up": (width, 2 * experts.width)}
        if is_apart:
            stacks = dict.fromkeys(("experts_gate", "experts_up"), (width, experts.width))
        stacks["experts_down"] = experts.width, width
        shapes |= {role: (Kind.EXPERTS, (experts.total, *kn)) for role, kn in stacks.items()}
        biased += stacks if config.architecture.has_gpt_oss_experts else ()
    else:
        matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        biased += ("gate", "up", "down") if config.has_mlp_bias else ()
    shapes = {role: (Kind.MATRIX, shape) for role, shape in matrices.items()} | shapes

    sizes = dict.fromkeys(("q_norm", "k_norm"), config.head_dim)
    sizes |= {"sinks": config.heads, "attended_norm": queries, "hidden_norm": hidden}
    biases = (f"{role}_bias" for role in biased)
    for role in ("attention_norm", "mlp_norm", *config.architecture.extra_roles, *biases):
        if not role.endswith("_bias"):
            shapes[role] = Kind.VECTOR, (sizes.get(role, width),)
        elif (matrix := role.removesuffix("_bias")) in shapes:
            kind, (*stack, rows, columns) = shapes[matrix]
            shapes[role] = Kind.BIAS, (*stack, rows if kind.has_inputs_last else columns)
    return shapes
