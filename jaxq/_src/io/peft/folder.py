"""Reads and writes a folder's adapters, by the names of their modules."""

import collections
import errno
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq._src.io.errors import BadFileError, PathLike
from jaxq._src.io.hub import locate
from jaxq._src.io.peft.settings import Settings, read_settings
from jaxq._src.io.safetensors_file import SafetensorsFile
from jaxq._src.io.safetensors_writer import write_safetensors

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_OF_LAYER = "lora_A.weight", "lora_B.weight"  # [rank, inputs] and [outputs, rank]
_OF_EMBEDDING = "lora_embedding_A", "lora_embedding_B"  # [rank, rows] and [features, rank]
_BASE = "base_layer.weight"  # PEFT adds it for an embedding or a head, which may have been resized.
_PARTS = "|".join(map(re.escape, (*_OF_LAYER, *_OF_EMBEDDING, _BASE)))
_TENSOR = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.({_PARTS})")


class Update(NamedTuple):
    """`scale * a @ b`, for one matrix [K, N]. That of an embedding is [features, rows]."""

    a: np.ndarray
    b: np.ndarray
    scale: float
    is_embedding: bool
    base: np.ndarray | None = None  # The matrix itself, if the file has it.


def find_weights(path_or_name: PathLike, revision: str | None, token: str | bool | None) -> Path:
    path = Path(path_or_name)
    if path.is_dir() and not (path / _WEIGHTS).exists():
        is_pickled = (path / "adapter_model.bin").exists()
        hint = "; save it again with safe_serialization=True" if is_pickled else ""
        raise FileNotFoundError(errno.ENOENT, f"The folder has no {_WEIGHTS}{hint}", str(path))
    if path.name == _SETTINGS:
        return locate(path.with_name(_WEIGHTS), revision, token)
    if not path.is_file() and path.suffix != ".safetensors":
        is_text = isinstance(path_or_name, str)  # Only text can be a name on the Hub.
        path_or_name = f"{path_or_name}/{_WEIGHTS}" if is_text else path / _WEIGHTS
    return locate(path_or_name, revision, token, also=[_SETTINGS])


def read_updates(weights: Path) -> tuple[dict[str, Update], Settings]:
    settings, file = read_settings(weights.with_name(_SETTINGS)), SafetensorsFile(weights)
    modules: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name in file.tensors:
        if (match := _TENSOR.fullmatch(name)) is None or match[2] in modules[match[1]]:
            raise BadFileError(weights, f"tensor {name!r} is no part of a plain LoRA adapter")
        tensor = file.read(name)
        if tensor.ndim != 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
            found = f"{tensor.dtype}{list(tensor.shape)}"
            raise BadFileError(weights, f"tensor {name!r} is {found}, and not a matrix of floats")
        modules[match[1]][match[2]] = tensor = tensor.astype(np.float32)
        if not np.isfinite(tensor).all():
            raise BadFileError(weights, f"tensor {name!r} holds NaN or Inf")
    if not modules:
        raise BadFileError(weights, "it holds no tensors")
    updates = {name: _as_update(name, parts, settings, weights) for name, parts in modules.items()}
    return updates, settings


def _as_update(name: str, parts: dict[str, np.ndarray], settings: Settings, path: Path) -> Update:
    base = parts.pop(_BASE, None)
    is_embedding = not parts.keys().isdisjoint(_OF_EMBEDDING)
    pair = _OF_EMBEDDING if is_embedding else _OF_LAYER
    if parts.keys() != set(pair):
        found = " and ".join(parts) or "neither"
        raise BadFileError(path, f"module {name!r} needs {' and '.join(pair)}, but has {found}")
    first, second = (parts[part] for part in pair)
    if not len(first) == second.shape[1] == settings.rank(name):
        raise BadFileError(
            path,
            f"module {name!r} has factors of shapes {first.shape} and {second.shape}, but "
            f"{_SETTINGS} gives it rank {settings.rank(name)}",
        )
    a, b = (second, first) if is_embedding else (first.T, second.T)
    return Update(a, b, settings.scale(name), is_embedding, None if base is None else base.T)


def write_updates(folder: Path, updates: Mapping[str, Update], rslora: bool, **fields: Any) -> None:
    ranks = {name: len(update.b) for name, update in updates.items()}
    scales = {name: update.scale for name, update in updates.items()}
    text = Settings.giving(ranks, scales, rslora).to_json(target_modules=list(updates), **fields)
    folder.mkdir(parents=True, exist_ok=True)
    with write_safetensors(folder / _WEIGHTS) as writer:
        writer.metadata = {"format": "pt"}
        for name, (a, b, _, is_embedding, _) in updates.items():
            parts, tensors = (_OF_EMBEDDING, (b, a)) if is_embedding else (_OF_LAYER, (a.T, b.T))
            for part, tensor in zip(parts, tensors, strict=True):
                writer.add(f"{_PREFIX}{name}.{part}", tensor)
    (folder / _SETTINGS).write_text(text, encoding="utf-8")
