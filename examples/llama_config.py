"""A Llama's sizes, and how to read them from Hugging Face's config.json."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch of the slow rotary frequencies, under config.json's names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Config:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied_head: bool = False
    norm_epsilon: float = 1e-5
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        if self.head_dim % 2:
            raise ValueError(f"rotary embeddings need an even head size, not {self.head_dim}")


_ONLY_SUPPORTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
}


def parse_config(fields: dict[str, Any]) -> Config:
    """Reads config.json's fields, and refuses any that this model would silently get wrong."""
    for name, supported in _ONLY_SUPPORTED.items():
        if fields.get(name, supported) != supported:
            raise ValueError(f"{name} is {fields[name]!r}, but only {supported!r} is supported")

    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    width, heads = read_size(fields, "hidden_size"), read_size(fields, "num_attention_heads")
    return Config(
        vocab_size=read_size(fields, "vocab_size"),
        width=width,
        mlp_width=read_size(fields, "intermediate_size"),
        layers=read_size(fields, "num_hidden_layers"),
        heads=heads,
        kv_heads=read_size(fields, "num_key_value_heads", default=heads),
        head_dim=read_size(fields, "head_dim", default=width // heads),
        tied_head=fields.get("tie_word_embeddings", False),
        norm_epsilon=fields.get("rms_norm_eps", 1e-6),
        rope_theta=float(rope.get("rope_theta", fields.get("rope_theta", 10_000))),
        rope_scaling=_parse_rope_scaling(rope),
    )


def read_size(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    size = default if fields.get(name) is None else fields[name]
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{name} must be a positive integer, not {size!r}")
    return size


def _parse_rope_scaling(rope: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise ValueError(f"rope scaling is {kind!r}, but only 'llama3' is supported")
    try:
        return RopeScaling(*(rope[name] for name in RopeScaling.__dataclass_fields__))
    except KeyError as missing:
        raise ValueError(f"llama3 rope scaling needs {missing}") from None
