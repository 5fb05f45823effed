"""Turns a GGUF file's metadata into the config.json of the model that it was converted from."""

from typing import Any

import numpy as np

from jaxq._src.io.source import Source
from jaxq._src.lm.model.settings import Settings

EMBEDDING, ROPE_DIVISORS = "token_embd.weight", "rope_freqs.weight"

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granitemoe",
}
_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_FIELDS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
_HEAD_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_OTHER_KEYS = *_HEAD_SIZES, "vocab_size", "rope.scaling.type", "rope.scaling.finetuned"
_NEUTRAL: dict[str, list[int]] = {
    "attention.causal": [True],
    "expert_gating_func": [1],  # A softmax.
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_shared_feed_forward_length": [0],
}
_GEMMA3_27B_LAYERS = 62


def config_fields(source: Source) -> dict[str, Any]:
    metadata = {key: _plain(value) for key, value in source.metadata.items()}
    name = Settings(metadata).choice("general.architecture", _MODEL_TYPES)
    own = {k.removeprefix(f"{name}."): v for k, v in metadata.items() if k.startswith(f"{name}.")}
    keys = Settings(own, name)
    keys.refuse_others([*_FIELDS, *_ROPE_FIELDS, *_OTHER_KEYS, *_NEUTRAL])
    for key, values in _NEUTRAL.items():
        keys.choice(key, values, values[0])
    if "moe" not in name and name != "gpt-oss":
        keys.choice("expert_count", [0], 0)
    if EMBEDDING not in source:
        raise ValueError(f"it has no tensor {EMBEDDING}")

    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size(_HEAD_SIZES[0], width // heads)
    for key in _HEAD_SIZES:
        keys.choice(key, [head_dim], head_dim)
    fields: dict[str, Any] = {
        "model_type": _MODEL_TYPES[name],
        "vocab_size": source.entries[EMBEDDING].shape[-1],
        "head_dim": head_dim,
        "num_key_value_heads": heads,
        "sliding_window": None,
        "tie_word_embeddings": "output.weight" not in source,
        "attention_bias": "blk.0.attn_output.bias" in source,
        "mlp_bias": "blk.0.ffn_down.bias" in source,
        "norm_topk_prob": True,
        "rope_scaling": _rope_scaling(keys, source),
    }
    # To llama.cpp, 0 means that a setting is absent.
    given = {field: own[key] for key, field in _FIELDS.items() if key in own}
    fields |= {field: v for field, v in given.items() if v is False or not np.array_equal(v, 0)}
    if name == "llama" and fields["sliding_window"]:
        fields["model_type"] = "mistral"
    if name == "gemma3":  # The file does not say, and llama.cpp too goes by the model's size.
        is_27b = keys.size("block_count") == _GEMMA3_27B_LAYERS
        fields["query_pre_attn_scalar"] = width / heads if is_27b else head_dim
    if name == "gpt-oss" and fields["rope_scaling"]["rope_type"] == "yarn":
        fields["rope_scaling"]["truncate"] = keys.flag("rope.scaling.yarn_truncate")
    return fields


def _rope_scaling(keys: Settings, source: Source) -> dict[str, Any]:
    usual = "none" if keys.get("rope.scaling.factor") is None else "linear"
    kind = keys.choice("rope.scaling.type", ["none", "linear", "yarn"], usual)
    if ROPE_DIVISORS in source:
        keys.choice("rope.scaling.type", ["none"], usual)
        return {"rope_type": "divisors", "divisors": np.asarray(source[ROPE_DIVISORS]).tolist()}
    if kind == "none":
        return {"rope_type": "default"}
    return {"rope_type": kind} | {field: keys.get(key) for key, field in _ROPE_FIELDS.items()}


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
