"""Loads the Llama example from a Hugging Face name or folder of safetensors."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from llama import AttentionFn, Llama, build_llama
from llama_config import Config, parse_config

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILE_PATTERNS = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors*"]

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


def find_folder(name_or_folder: str) -> Path:
    """Returns the folder itself, or downloads the model of that name."""
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    try:
        return Path(
            huggingface_hub.snapshot_download(name_or_folder, allow_patterns=_FILE_PATTERNS)
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name_or_folder!r} is not a folder, and Hugging Face did not serve it: {error}"
        ) from error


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


def load_model(
    folder: Path, dtype: DTypeLike, attention_fn: AttentionFn = jax.nn.dot_product_attention
) -> Llama:
    config = load_config(folder)
    files = _open_tensors(folder)

    def read(name: str) -> np.ndarray:
        if name not in files:
            raise ValueError(f"{folder} has no tensor {name}")
        return files[name].get_tensor(name)

    def weight(path: str, shape: tuple[int, ...]) -> jax.Array:
        *parents, module, kind = path.split("/")
        prefix = f"model.layers.{parents[1]}." if parents else ""
        names = [f"{prefix}{source}.weight" for source in _SOURCES[module]]
        fused = np.concatenate([read(name) for name in names])
        expected = shape[::-1] if kind == "kernel" else shape  # PyTorch stores [out, in]
        if fused.shape != expected:
            raise ValueError(
                f"{folder}: {' + '.join(names)} has shape {fused.shape}, "
                f"but config.json implies {expected}"
            )
        return jnp.asarray(fused.T if kind == "kernel" else fused)

    return build_llama(config, weight, dtype, attention_fn)


def _open_tensors(folder: Path) -> dict[str, Any]:
    """Maps each tensor's name to the open file that holds it."""
    index = folder / "model.safetensors.index.json"
    names = {"model.safetensors"}
    if index.exists():
        names = set(read_json(index).get("weight_map", {}).values())
    files = {}
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"{index} points outside its folder: {name!r}")
        try:
            file = safe_open(folder / name, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise ValueError(f"cannot read {folder / name}: {error}") from error
        files.update(dict.fromkeys(file.keys(), file))
    return files
