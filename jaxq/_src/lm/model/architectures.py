"""The architectures, as rows of settings and names. config.json's `model_type` chooses one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxq._src.lm.model.settings import Settings

IsWindowed = Callable[[Settings, int], bool]  # Of a layer, by its index.


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    """By default, Llama. The roles of weights are those of `layout.LAYER_NAMES`."""

    # What transformers assumes where config.json is silent.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Settings that another architecture obeys, and that this one's code ignores or fixes.
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_windowed: IsWindowed | None = None  # For when there is no list of `layer_types`.
    extra_roles: tuple[str, ...] = ()  # Of a layer's norms, biases and sinks.
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of roles, if unusual.
    gain_offset: float = 0.0  # A norm multiplies by its gain plus this.
    scales_embeddings: bool = False  # By the root of the width.
    has_experts: bool = False
    # Gate and up alternate along N, their SwiGLU is clamped, and float stacks are stored [E, K, N].
    has_gpt_oss_experts: bool = False
    permutes_gguf_heads: bool = False  # GGUF pairs neighbouring channels of queries and keys.


def _if_enabled(settings: Settings, _: int) -> bool:
    return settings.flag("use_sliding_window")


def _if_enabled_and_late(settings: Settings, index: int) -> bool:
    return _if_enabled(settings, index) and index >= settings.size("max_window_layers", 28, least=0)


def _all_but_every(period: int) -> IsWindowed:
    return lambda settings, index: (index + 1) % settings.size("sliding_window_pattern", period) > 0


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
_HEAD_NORMS = "q_norm", "k_norm"
_GRANITE = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1.0
)
_GEMMA3 = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "final_logit_softcapping": None,
}
_GPT_OSS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 1.5e5,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_MISTRAL = Architecture(
    {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    is_windowed=lambda *_: True,
    permutes_gguf_heads=True,
)

ARCHITECTURES = {
    "llama": Architecture(permutes_gguf_heads=True),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Architecture(
        _QWEN,
        fixed={"attention_bias": False},
        is_windowed=_if_enabled_and_late,
        extra_roles=("q_bias", "k_bias", "v_bias"),
    ),
    "qwen3": Architecture(
        _QWEN | {"head_dim": 128}, is_windowed=_if_enabled_and_late, extra_roles=_HEAD_NORMS
    ),
    "qwen3_moe": Architecture(
        _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
        is_windowed=_if_enabled,
        extra_roles=_HEAD_NORMS,
        has_experts=True,
    ),
    "gemma3_text": Architecture(
        _GEMMA3,
        is_windowed=_all_but_every(6),
        extra_roles=(*_HEAD_NORMS, "attention_post_norm", "mlp_post_norm"),
        names={
            "attention_post_norm": "post_attention_layernorm.weight",
            "mlp_norm": "pre_feedforward_layernorm.weight",
        },
        gain_offset=1.0,
        scales_embeddings=True,
    ),
    "gpt_oss": Architecture(
        _GPT_OSS,
        fixed={"hidden_act": "silu"},
        is_windowed=_all_but_every(2),
        extra_roles=("sinks", "router_bias"),
        has_experts=True,
        has_gpt_oss_experts=True,
    ),
    "granite": Architecture(_GRANITE, permutes_gguf_heads=True),
    "granitemoe": Architecture(
        _GRANITE | {"num_experts_per_tok": 2}, has_experts=True, permutes_gguf_heads=True
    ),
    "bitnet": Architecture(
        {"hidden_act": "relu2", "rms_norm_eps": 1e-5, "rope_theta": 5e5, "num_key_value_heads": 5},
        extra_roles=("attended_norm", "hidden_norm"),
    ),
}
