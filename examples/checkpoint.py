"""Loads the Llama example from a Hugging Face checkpoint or a GGUF file, float or quantized."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxq.io
import jaxq.nnx
from fusing import Matrix, install_fused
from gguf_llama import GgufLlama
from llama import AttentionFn, Llama
from llama_config import Config, parse_config

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The checkpoint's tensors behind each of our modules; several are fused along their outputs.
_SOURCES = {
    "embed": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "lm_head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def find_model(name: str) -> Path:
    """Returns the folder or file itself, or downloads "owner/model" or "owner/model/file.gguf"."""
    try:
        return jaxq.io.open_source(jaxq.io.download(name)).path
    except OSError as error:
        raise ValueError(str(error)) from error


def folder_of(checkpoint: Path) -> Path:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return fields


def load_config(folder: Path) -> Config:
    fields = read_json(folder / "config.json")
    try:
        return parse_config(fields)
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'}: {error}") from error


def is_quantized(path: Path) -> bool:
    return any(entry.format for entry in jaxq.io.open_source(path).entries.values())


def load_model(
    path: Path, dtype: DTypeLike, attention_fn: AttentionFn = jax.nn.dot_product_attention
) -> Llama:
    """Quantized tensors stay packed. The others, and the activations, are in `dtype`."""
    source = jaxq.io.open_source(path)
    tensors: Mapping[str, Matrix] | GgufLlama
    if source.layout == "GGUF":
        tensors = GgufLlama(source)
        config = tensors.config
    else:
        tensors, config = source, load_config(folder_of(source.path))

    def fill(parent: nnx.Module, module: str, prefix: str = "") -> None:
        names = [f"{prefix}{name}.weight" for name in _SOURCES[module]]
        for name in names:
            if name not in tensors:
                raise ValueError(f"{path} has no tensor {name}")
        try:
            _fill(parent, module, [tensors[name] for name in names])
        except _ShapeError as error:
            raise ValueError(f"{path}: {' + '.join(names)} {error}") from None

    if config.layers > len(source):
        raise ValueError(f"{path} has too few tensors for {config.layers} layers")
    model = nnx.eval_shape(
        lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0), attention_fn=attention_fn)
    )
    for module in ("embed", "norm") if config.tied_head else ("embed", "norm", "lm_head"):
        fill(model, module)
    for index, layer in enumerate(model.layers):
        for module in ("attention_norm", "qkv", "out", "mlp_norm", "gate_up", "down"):
            fill(layer, module, f"model.layers.{index}.")
    return model


class _ShapeError(Exception):
    pass


def _fill(parent: nnx.Module, module: str, parts: list[Matrix]) -> None:
    layer = getattr(parent, module)
    if isinstance(layer, nnx.RMSNorm):
        _check_shapes(parts, layer.scale.shape)
        layer.scale.set_value(jnp.asarray(parts[0], layer.scale.dtype))
    elif isinstance(layer, nnx.Linear):
        _check_shapes(parts, layer.kernel.shape)
        setattr(parent, module, install_fused(layer, parts))
    else:
        _check_shapes(parts, layer.embedding.shape[::-1])
        if isinstance(table := parts[0], jaxq.QArray):
            jaxq.nnx.set_weights(layer, table)
        else:
            layer.embedding.set_value(table.T.astype(layer.embedding.dtype))


def _check_shapes(parts: list[Matrix], fused: tuple[int, ...]) -> None:
    shapes = [part.shape for part in parts]
    alike = all(len(shape) == len(fused) and shape[:-1] == fused[:-1] for shape in shapes)
    if not alike or sum(shape[-1] for shape in shapes) != fused[-1]:
        found = " + ".join(map(str, shapes))
        raise _ShapeError(f"has shape {found}, but the model's settings imply {fused}")
