"""Presents a GGUF file of a Llama as the Hugging Face checkpoint that it was converted from."""

import dataclasses

import numpy as np

from fusing import Matrix, take_channels
from jaxq.io import Source
from llama import rotary_frequencies
from llama_config import Config, RopeScaling, read_size

_EMBEDDING, _HEAD, _ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_OUTER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


class GgufLlama:
    def __init__(self, source: Source) -> None:
        self._source = source
        try:
            self.config = _read_config(source)
        except ValueError as error:
            raise ValueError(f"{source.path}: {error}") from error
        names = _OUTER_NAMES | {
            f"model.layers.{index}.{theirs}": f"blk.{index}.{ours}"
            for index in range(min(self.config.layers, len(source)))
            for theirs, ours in _LAYER_NAMES.items()
        }
        self._names = {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in names.items()}
        if unused := sorted(source.keys() - {*self._names.values(), _ROPE_DIVISORS}):
            raise ValueError(f"{source.path} has {unused[0]!r}, for which this Llama has no place")

    def __contains__(self, name: str) -> bool:
        return self._names.get(name) in self._source

    def __getitem__(self, name: str) -> Matrix:
        w, size = self._source[self._names[name]], self.config.head_dim
        if (
            not name.endswith(("q_proj.weight", "k_proj.weight"))
            or w.ndim != 2
            or w.shape[1] % size
        ):
            return w
        # llama.cpp rotates neighbouring channels of a head, where we rotate its two halves.
        channels = np.arange(w.shape[1]).reshape(-1, size // 2, 2).swapaxes(1, 2)
        return take_channels(w, channels.ravel())


def _read_config(source: Source) -> Config:
    fields = source.metadata
    for name, supported in {
        "general.architecture": "llama",
        "llama.rope.scaling.type": "none",
        "llama.expert_count": 0,
    }.items():
        if fields.get(name, supported) != supported:
            raise ValueError(f"{name} is {fields[name]!r}, but only {supported!r} is supported")
    if _EMBEDDING not in source:
        raise ValueError(f"it has no tensor {_EMBEDDING}")
    width = read_size(fields, "llama.embedding_length")
    heads = read_size(fields, "llama.attention.head_count")
    head_dim = read_size(fields, "llama.attention.key_length", default=width // heads)
    if read_size(fields, "llama.rope.dimension_count", default=head_dim) != head_dim:
        raise ValueError("llama.rope.dimension_count must be the size of a head")
    config = Config(
        vocab_size=source.entries[_EMBEDDING].shape[-1],
        width=width,
        mlp_width=read_size(fields, "llama.feed_forward_length"),
        layers=read_size(fields, "llama.block_count"),
        heads=heads,
        kv_heads=read_size(fields, "llama.attention.head_count_kv", default=heads),
        head_dim=head_dim,
        tied_head=_HEAD not in source,
        norm_epsilon=fields.get("llama.attention.layer_norm_rms_epsilon", 1e-5),
        rope_theta=fields.get("llama.rope.freq_base", 10_000.0),
    )
    if _ROPE_DIVISORS in source:
        return _with_rope_scaling(config, np.asarray(source[_ROPE_DIVISORS]))
    return config


def _with_rope_scaling(config: Config, divisors: np.ndarray) -> Config:
    """GGUF keeps only the result of the scaling. From Llama 3.1 on, only its factor varies."""
    scaling = RopeScaling(float(divisors.max()), 1.0, 4.0, 8192)
    scaled = dataclasses.replace(config, rope_scaling=scaling)
    expected = rotary_frequencies(config) / rotary_frequencies(scaled)
    if divisors.shape != expected.shape or not np.allclose(divisors, expected, rtol=1e-4):
        raise ValueError(f"{_ROPE_DIVISORS} is not Llama 3.1's scaling, the only one supported")
    return scaled
