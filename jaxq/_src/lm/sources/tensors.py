"""Finds a model's weights among a checkpoint's tensors, however their writer named them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.hugging_face.neutral import NEUTRAL_PARTS
from jaxq._src.io.source import Entry, Source, copy_from_file
from jaxq._src.lm.model import layout
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.layout import Kind, Slot
from jaxq._src.lm.sources import gguf_config

# Each is applied in turn. They cover transformers' older names, multimodal models and MLX.
_RENAMINGS = (
    (r"^language_model\.", ""),
    (r"^model\.language_model\.", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.(gate|router\.layer)\.", ".mlp.router."),
    (r"\.mlp\.input_linear\.", ".mlp.experts.gate_up_proj."),
    (r"\.mlp\.output_linear\.", ".mlp.experts.down_proj."),
    (r"\.switch_mlp\.", ".experts."),
    (r"(\.experts\.[\w.]+)\.weight$", r"\1"),
    (r"(\.experts\.[\w.]+)\.bias$", r"\1_bias"),
)
# Other models in the same file, and what can be computed from the settings.
_UNUSED = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.|\.rotary_emb\.inv_freq$")
_OF_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)")
_GGUF_OUTER = {
    gguf_config.EMBEDDING: layout.EMBEDDING,
    "output_norm.weight": layout.NORM,
    "output.weight": layout.HEAD,
}
_GGUF_ROLES = {
    "attn_norm": "attention_norm",
    "attn_q": "q",
    "attn_k": "k",
    "attn_v": "v",
    "attn_q_norm": "q_norm",
    "attn_k_norm": "k_norm",
    "attn_sinks": "sinks",
    "attn_output": "out",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
    "post_ffw_norm": "mlp_post_norm",
    "ffn_gate_inp": "router",
    "ffn_gate_up_exps": "experts_gate_up",
    "ffn_gate_exps": "experts_gate",
    "ffn_up_exps": "experts_up",
    "ffn_down_exps": "experts_down",
}


class Stored(NamedTuple):
    """A tensor, which loads with its matrices as [K, N]. So a table is [width, vocabulary]."""

    name: str  # In the file.
    entry: Entry


Found = list[tuple[Slot, list[Stored]]]  # One tensor for a slot, or one for each of its experts.


def find_tensors(source: Source, config: Config) -> Found:
    """Raises unless each weight is there in its shape, and each tensor has a use."""
    is_gguf = gguf_config.EMBEDDING in source  # Also when `jaxq quantize` has rewritten the file.
    tensors: dict[str, dict[int | None, Stored]] = {}
    for stored_name, entry in source.entries.items():
        name = _from_gguf(config, stored_name) if is_gguf else _renamed(stored_name)
        expert = None
        if match := _OF_ONE_EXPERT.fullmatch(name):
            name, expert = match[1] + match[3], int(match[2])
        if not _is_unused(name):
            if expert in tensors.setdefault(name, {}):
                raise BadFileError(source.path, f"it has two tensors for {printable(name)}")
            tensors[name][expert] = Stored(stored_name, entry)
    if config.has_tied_head and layout.HEAD in tensors:
        tensors.setdefault(layout.EMBEDDING, tensors.pop(layout.HEAD))

    found = []
    for slot in list(layout.slots(config, tensors)):
        parts = tensors.pop(slot.name, {})
        is_split = bool(parts) and slot.kind in (Kind.EXPERTS, Kind.BIAS) and list(parts) != [None]
        wanted = range(slot.shape[0]) if is_split else [None]
        if set(parts) != set(wanted):
            which = f" for each of {len(wanted)} experts" if is_split else ""
            raise BadFileError(source.path, f"it has no tensor {slot.name}{which}")
        shape = slot.shape[1:] if is_split else slot.shape
        oriented = [
            _oriented(parts[i], slot, config, "GGUF" if is_gguf else source.layout) for i in wanted
        ]
        for name, entry in oriented:
            _check(source, name, entry, shape[::-1] if slot.kind.has_inputs_last else shape)
        found.append((slot, oriented))
    for parts in tensors.values():
        name = next(iter(parts.values())).name
        cause = f"it has '{printable(name)}', for which a {config.model_type} model has no place"
        raise BadFileError(source.path, cause)
    return found


def is_stored_transposed(config: Config, slot: Slot) -> bool:
    """Whether a float weight's last two axes are swapped in a file of jaxq's, from its slot's."""
    if slot.kind == Kind.EXPERTS:
        return not config.architecture.has_gpt_oss_experts
    return slot.kind.has_inputs_last


def read(stored: Stored) -> Any:
    """A QArray, or a NumPy array that does not hold on to the file."""
    tensor = stored.entry.load()
    return copy_from_file(tensor) if isinstance(tensor, np.ndarray) else tensor


def _is_unused(name: str) -> bool:
    """Scales for activations and caches have no use, since jaxq finds its own for each token."""
    is_scale = not name.endswith("bias") and any(
        NEUTRAL_PARTS.fullmatch(".".join(name.split(".")[-count:])) for count in (1, 2)
    )
    return is_scale or name == gguf_config.ROPE_DIVISORS or _UNUSED.search(name) is not None


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _from_gguf(config: Config, name: str) -> str:
    if not (match := re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", name)):
        return _GGUF_OUTER.get(name, name)
    has_post_norm = "attention_post_norm" in config.architecture.extra_roles
    roles = {"post_attention_norm": "attention_post_norm" if has_post_norm else "mlp_norm"}
    if (role := (_GGUF_ROLES | roles).get(match[2])) is None:
        return name
    return layout.name_of(config, int(match[1]), role + ("_bias" if match[3] == "bias" else ""))


def _oriented(stored: Stored, slot: Slot, config: Config, kind: str) -> Stored:
    """Undoes what the writer of that kind of file did to the tensor."""
    entry, architecture, is_gguf = stored.entry, config.architecture, kind == "GGUF"

    def then(change: Callable[[Any], Any], shape: tuple[int, ...] = entry.shape) -> Stored:
        changed = dataclasses.replace(entry, shape=shape, load=lambda: change(read(stored)))
        return Stored(stored.name, changed)

    # The readers leave a float stack as it is stored, except in the layouts of GGUF and MLX.
    is_upright = entry.format or is_gguf or (kind == "MLX" and ".switch_" in stored.name)
    is_as_stored = len(entry.shape) == 3 and not is_upright
    if is_as_stored and (is_stored_transposed(config, slot) or stored.name.endswith(".weight")):
        return then(lambda tensor: tensor.mT, (*entry.shape[:-2], *entry.shape[:-3:-1]))
    if is_gguf and architecture.permutes_gguf_heads and slot.role in ("q", "k", "q_bias", "k_bias"):
        # llama.cpp rotates neighbouring channels of a head, where we rotate its two halves.
        channels = np.arange(slot.shape[-1]).reshape(-1, config.head_dim // 2, 2).mT.ravel()
        return then(lambda tensor: tensor[..., channels])
    if is_gguf and architecture.gain_offset and slot.role.endswith("norm"):
        return then(lambda gains: gains.astype(np.float32) - architecture.gain_offset)
    return stored


def _check(source: Source, name: str, entry: Entry, shape: tuple[int, ...]) -> None:
    cause = None
    if entry.shape != shape:
        cause = f"has shape {entry.shape}, but the model's settings imply {shape}"
    elif entry.format is None and re.match(r"u?int|i\d|bool|complex|float8", entry.stored.lower()):
        cause = f"is {entry.stored}, without the settings that would say how to decode it"
    if cause is not None:
        raise BadFileError(source.path, f"'{printable(name)}' {cause}")
