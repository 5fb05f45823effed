"""The rotation that Bonsai 2's GGUF files describe in their `prism.hadamard` keys."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq._src.array.transform import InputTransform
from jaxq._src.io.errors import printable
from jaxq._src.io.gguf.file import is_power_of_two

_PREFIX = "prism.hadamard."
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def find_rotations(
    metadata: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, InputTransform]:
    """The transform, with NumPy leaves [K], of each rotated tensor. Shapes are [..., N, K]."""
    keys = {key.removeprefix(_PREFIX): v for key, v in metadata.items() if key.startswith(_PREFIX)}
    if "version" not in keys:
        return {}
    version = _one_of(keys, "version", 1, 2)
    _one_of(keys, "transform", "normalized-sylvester-walsh-hadamard")
    _one_of(keys, "axis", "input-last-dimension")
    keys = {"tied_output": False, "gdn_v_grouped": False, "inverse_weight_names": []} | keys
    if _one_of(keys, "tied_output", version == 2) and _HEAD in shapes:
        raise ValueError(f"{_PREFIX}tied_output is set, but the file has {_HEAD}")
    if not is_power_of_two(block := keys.get("block_size", 0)):
        raise ValueError(f"{_PREFIX}block_size must be a power of two, got {printable(block)}")
    explicit = _one_of(keys, "sign_mode", "identity", "explicit") == "explicit"
    signs = _sign_vectors(keys, block) if explicit else {}
    regrouped = _one_of(keys, "gdn_v_grouped", False, True)

    rotations = {}
    for name in _rotated_names(keys):
        shape, label = shapes.get(name, ()), f"{_PREFIX[:-1]} rotates '{printable(name)}'"
        if len(shape) < 2 or 0 in shape:
            raise ValueError(f"{label}, but the file has no such matrix")
        if (k := shape[-1]) % block:
            raise ValueError(f"{label}, but block_size, {block}, does not divide its {k} inputs")
        if explicit and k not in signs:
            raise ValueError(f"{label}, but sign_widths lacks its width, {k}")
        order: Any = _head_order(metadata, k) if regrouped and "ssm_out" in name else None
        rotations[name] = InputTransform(order, signs.get(k), block)
    return rotations


def _one_of(keys: dict[str, Any], key: str, *allowed: Any) -> Any:
    value = keys.get(key)
    if not isinstance(value, int | str) or value not in allowed:
        options = " or ".join(map(repr, allowed))
        raise ValueError(f"{_PREFIX}{key} is {printable(value)}, but jaxq supports only {options}")
    return value


def _rotated_names(keys: dict[str, Any]) -> list[str]:
    """An embedding's inverse rotation is what `dequantize` does to any rotated matrix."""
    names, inverse = keys.get("weight_names"), keys["inverse_weight_names"]
    if not _are_names(names) or not names or len(set(names)) < len(names):
        raise ValueError(f"{_PREFIX}weight_names must list one or more names, without repeats")
    if not _are_names(inverse) or inverse not in ([], [_EMBEDDING]):
        raise ValueError(f"{_PREFIX}inverse_weight_names may hold only {_EMBEDDING}")
    return [*names, *inverse]


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _sign_vectors(keys: dict[str, Any], block: int) -> dict[int, Any]:
    widths, values = (np.asarray(keys.get(key, ())) for key in ("sign_widths", "sign_values"))
    sizes = widths.tolist() if widths.dtype.kind in "iu" and widths.ndim == 1 else []
    if not sizes or len(set(sizes)) < len(sizes) or any(n < 1 or n % block for n in sizes):
        raise ValueError(f"{_PREFIX}sign_widths must list distinct multiples of {block}")
    if values.dtype.kind not in "iu" or values.shape != (sum(sizes),) or (abs(values) != 1).any():
        raise ValueError(f"{_PREFIX}sign_values must hold {sum(sizes)} values, each 1 or -1")
    return dict(zip(sizes, np.split(values.astype(np.int8), np.cumsum(sizes[:-1])), strict=True))


def _head_order(metadata: dict[str, Any], k: int) -> np.ndarray:
    """From llama.cpp's order of value heads to the one in which the rotation was made."""
    prefix = f"{printable(metadata.get('general.architecture'))}.ssm."
    heads, groups = (metadata.get(prefix + key, 0) for key in ("time_step_rank", "group_count"))
    if any(type(n) is not int or n < 1 for n in (heads, groups)) or heads % groups or k % heads:
        raise ValueError(
            f"{_PREFIX}gdn_v_grouped needs {prefix}group_count to divide {prefix}time_step_rank, "
            f"and that to divide {k}"
        )
    return np.arange(k, dtype=np.int32).reshape(heads // groups, groups, -1).swapaxes(0, 1).ravel()
