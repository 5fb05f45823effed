"""The gains of the norm before each of a checkpoint's matrices, which guide their rounding."""

import functools
from collections.abc import Callable

import numpy as np

from jaxq._src.lm.model.layout import NORM, name_of
from jaxq._src.lm.sources.checkpoint import Checkpoint
from jaxq._src.lm.sources.tensors import Stored, read

_NORM_BEFORE = {
    **dict.fromkeys("qkv", "attention_norm"),
    **dict.fromkeys(("gate", "up", "experts_gate", "experts_up", "experts_gate_up"), "mlp_norm"),
    "out": "attended_norm",
    "down": "hidden_norm",
}


def find_gains(checkpoint: Checkpoint) -> dict[str, Callable[[], np.ndarray]]:
    """By the name of a matrix in the file, a function that reads its gains [..., K]."""
    config, found = checkpoint.config, {}
    first_parts = {slot.name: parts[0] for slot, parts in checkpoint.tensors}
    for slot, parts in checkpoint.tensors:
        name = NORM if slot.role == "head" else ""
        if slot.role in _NORM_BEFORE:
            name = name_of(config, slot.layer, _NORM_BEFORE[slot.role])
        if (norm := first_parts.get(name)) is not None and norm.entry.format is None:
            for part in parts:
                shape, offset = part.entry.shape[:-1], config.architecture.gain_offset
                found[part.name] = functools.partial(_read_gains, norm, offset, shape)
    return dict(found)


def _read_gains(norm: Stored, offset: float, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(read(norm).astype(np.float32) + offset, shape)
