"""A model's sizes and settings, and how to read them from transformers' config.json."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxq._src.lm.model.architectures import ARCHITECTURES, Architecture
from jaxq._src.lm.model.rotary import Rope, parse_rope
from jaxq._src.lm.model.settings import Settings

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 4096
# Any other value of these would need a decoder that is not here.
_ONLY_SUPPORTED = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "attn_logit_softcapping": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "clip_qkv": None,
}
# These hold only for an architecture that has a default for them, and are refused in the others.
_PARTICULAR = {
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "attention_multiplier": None,
    "query_pre_attn_scalar": None,
    "final_logit_softcapping": None,
    "rope_local_base_freq": None,
    "sliding_window": None,
    "norm_topk_prob": True,
}


class Layer(NamedTuple):
    """What differs between a model's layers. Those that are equal share a compiled program."""

    window: int | None
    rope: int  # An index into the Config's `ropes`.
    has_experts: bool


class Experts(NamedTuple):
    total: int
    chosen: int  # For each token.
    width: int
    normalizes: bool  # Whether the weights of the chosen experts add up to 1.
    swiglu: tuple[float, float] | None  # gpt-oss's slope and limit.


@dataclasses.dataclass(frozen=True)
class Config:
    model_type: str
    vocabulary: int
    context: int  # The most tokens in a sequence.
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[Layer, ...] = dataclasses.field(repr=False)
    ropes: tuple[Rope, ...] = dataclasses.field(repr=False)
    experts: Experts | None
    activation: str
    epsilon: float
    has_tied_head: bool
    has_attention_bias: bool
    has_mlp_bias: bool
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float
    logit_cap: float | None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.model_type]


def parse_config(fields: Mapping[str, Any]) -> Config:
    """Refuses, by name, an architecture or a setting that the decoder would get wrong."""
    model_type = Settings(fields).choice("model_type", [*ARCHITECTURES, "gemma3"])
    if model_type == "gemma3":  # It also sees images. This is its text model.
        model_type = "gemma3_text"
        tied = {name: fields[name] for name in ("tie_word_embeddings",) if name in fields}
        fields = tied | Settings(fields.get("text_config"), "text_config").fields
    architecture = ARCHITECTURES[model_type]
    settings = Settings({**architecture.defaults, **fields, **architecture.fixed})
    others = {name: v for name, v in _PARTICULAR.items() if name not in architecture.defaults}
    for name, supported in (_ONLY_SUPPORTED | others).items():
        settings.choice(name, [supported], supported)

    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    head_dim = settings.size("head_dim", width // heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"it must divide the {heads} heads")
    if head_dim % 2 or head_dim > 4096:
        raise settings.error("head_dim", "a head must have an even size of at most 4096")
    ropes = _read_ropes(settings, architecture, head_dim)
    activation = (
        "hidden_activation" if "hidden_activation" in architecture.defaults else "hidden_act"
    )
    attention_scale = settings.number("query_pre_attn_scalar", head_dim) ** -0.5
    cap = "final_logit_softcapping"
    return Config(
        model_type=model_type,
        vocabulary=settings.size("vocab_size"),
        context=ropes[0].context,
        width=width,
        mlp_width=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=_read_layers(settings, architecture, len(ropes)),
        ropes=ropes,
        experts=_read_experts(settings, architecture) if architecture.has_experts else None,
        activation=settings.choice(activation, ACTIVATIONS, "silu"),
        epsilon=settings.number("rms_norm_eps", 1e-6),
        has_tied_head=settings.flag("tie_word_embeddings"),
        has_attention_bias=settings.flag("attention_bias"),
        has_mlp_bias=settings.flag("mlp_bias"),
        embedding_scale=settings.number(
            "embedding_multiplier", width**0.5 if architecture.scales_embeddings else 1
        ),
        attention_scale=settings.number("attention_multiplier", attention_scale),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
        logit_cap=None if settings.get(cap) is None else settings.number(cap),
    )


def _read_ropes(settings: Settings, architecture: Architecture, head_dim: int) -> tuple[Rope, ...]:
    """That of full attention, and then any other for layers with a window."""
    context = settings.size("max_position_embeddings", 2048)
    theta = settings.number("rope_theta", 1e4)
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    name = "rope_parameters" if settings.get("rope_parameters") else "rope_scaling"
    rope = Settings(settings.get(name, architecture.defaults.get(name, {})), name)
    if settings.get("rope_local_base_freq") is None:
        return (parse_rope(rope, theta, head_dim, context),)
    local = Settings({})
    if rope.fields.keys() & {_FULL, _SLIDING}:
        rope.refuse_others([_FULL, _SLIDING])
        rope, local = (Settings(rope.get(kind, {}), f"{name}.{kind}") for kind in (_FULL, _SLIDING))
    return (
        parse_rope(rope, theta, head_dim, context),
        parse_rope(local, settings.number("rope_local_base_freq"), head_dim, context),
    )


def _read_layers(settings: Settings, architecture: Architecture, ropes: int) -> tuple[Layer, ...]:
    if (count := settings.size("num_hidden_layers")) > _MOST_LAYERS:
        raise settings.error("num_hidden_layers", f"at most {_MOST_LAYERS} are supported")
    is_windowed = architecture.is_windowed
    has_window = is_windowed is not None and settings.get("sliding_window") is not None
    usual = [is_windowed and has_window and is_windowed(settings, i) for i in range(count)]
    kinds = settings.get("layer_types", [_SLIDING if one else _FULL for one in usual])
    known = [_FULL, _SLIDING] if has_window else [_FULL]
    if not isinstance(kinds, list) or len(kinds) != count or any(k not in known for k in kinds):
        raise settings.error("layer_types", f"each of {count} layers needs {' or '.join(known)}")
    if not isinstance(dense := settings.get("mlp_only_layers", []), list):
        raise settings.error("mlp_only_layers", "it must be a list")
    step = settings.size("decoder_sparse_step", 1)
    return tuple(
        Layer(
            window=settings.size("sliding_window") if kind == _SLIDING else None,
            rope=ropes - 1 if kind == _SLIDING else 0,
            has_experts=architecture.has_experts and i not in dense and (i + 1) % step == 0,
        )
        for i, kind in enumerate(kinds)
    )


def _read_experts(settings: Settings, architecture: Architecture) -> Experts:
    total = settings.size("num_local_experts", settings.get("num_experts"))
    if (chosen := settings.size("num_experts_per_tok")) > total:
        raise settings.error("num_experts_per_tok", f"there are only {total} experts")
    swiglu = None
    if architecture.has_gpt_oss_experts:
        swiglu = settings.number("swiglu_alpha"), settings.number("swiglu_limit")
    width = settings.size("moe_intermediate_size", settings.size("intermediate_size"))
    return Experts(total, chosen, width, settings.flag("norm_topk_prob", True), swiglu)
