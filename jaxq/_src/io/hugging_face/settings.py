"""Finds a checkpoint's quantization settings, and checks their values."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.io.errors import BadFileError, printable
from jaxq._src.io.hugging_face.neutral import NEUTRAL_KEYS
from jaxq._src.io.json_file import read_json
from jaxq._src.io.names import SETTINGS_FILES

Settings = dict[str, Any]  # config.json's quantization_config, or a part of it.

_CONFIG = "config.json"
_KEYS = "quantization_config", "compression_config"
_NESTED = "text_config", "language_config", "llm_config"


def read_config(folder: Path) -> Settings:
    return read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}


def find_settings(folder: Path, config: Settings, has_codes: bool) -> tuple[Path, Settings] | None:
    """The settings, with their `quant_method`, and the file that they came from.

    A file of their own counts only beside tensors that look quantized, as `has_codes` tells: ONNX's
    exporter leaves a quantize_config.json beside float weights.
    """
    file, settings = folder / _CONFIG, _in_config(config)
    if settings is not None and not isinstance(settings, dict):
        raise BadFileError(file, "quantization_config must be a JSON object")
    for name, method in SETTINGS_FILES.items() if has_codes else ():
        if not (folder / name).exists() or (settings and _method(settings) != method):
            continue
        own = read_json(folder / name)
        if isinstance(inner := own.get("quantization"), dict):  # modelopt's
            own = inner
        if settings:  # transformers copies only the keys that it knows.
            return file, own | settings | {"quant_method": method}
        if own.keys() & {"quant_method", "quant_algo", "bits", "w_bit"}:
            return folder / name, own | {"quant_method": _method({"quant_method": method} | own)}
    return None if settings is None else (file, settings | {"quant_method": _method(settings)})


def _in_config(config: Settings) -> Any:
    # MLX's converter may leave the settings of the model that it started from.
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return mlx | {"quant_method": "mlx"}
    levels = [config, *(config[key] for key in _NESTED if isinstance(config.get(key), dict))]
    return next((at[key] for at in levels for key in _KEYS if at.get(key) is not None), None)


def _method(settings: Settings) -> Any:
    if isinstance(method := settings.get("quant_method"), str):
        method = method.strip().lower().replace("_", "-")
        return "modelopt" if method.startswith("modelopt") else method.removeprefix("intel/")
    # Old versions of these writers name no method.
    implied = {"quant_algo": "modelopt", "load_in_8bit": "bitsandbytes", "mode": "mlx"}
    if method is None and settings.keys() == {"bits", "group_size"}:
        return "mlx"
    return method or next((implied[key] for key in implied if key in settings), None)


def refuse_unknown(settings: Settings, understood: Collection[str]) -> None:
    """Raises at a key that is set, and that might change the weights in a way that is not known."""
    for key, value in settings.items():
        if value and key not in understood and key not in NEUTRAL_KEYS:
            raise ValueError(
                f"the setting '{printable(key)}' is unknown to jaxq, and may change the weights; "
                "if it does not, remove it"
            )


def choice(settings: Settings, key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    """A setting that must be one of `allowed`. Letter case does not matter."""
    value = default if settings.get(key) is None else settings[key]
    folded = value.strip().lower() if isinstance(value, str) else value
    if folded not in allowed:
        options = ", ".join(str(option) for option in allowed if option is not None)
        state = "is missing" if value is None else f"'{printable(value)}' is unknown or unsupported"
        raise ValueError(f"{key} {state}; jaxq reads {options}")
    return allowed[allowed.index(folded)]


def section(settings: Settings, key: str) -> Settings:
    fields = settings.get(key) or {}
    if not isinstance(fields, dict):
        raise ValueError(f"{printable(key)} must be a JSON object")
    return fields


def sections(settings: Settings, key: str) -> dict[str, Settings]:
    """A section whose every value is a section."""
    outer = section(settings, key)
    return {name: section(outer, name) for name in outer}


def block_size(value: Any, name: str = "group_size") -> int:
    if type(value) is not int or not (value == PER_CHANNEL or 0 < value < 2**31):
        raise ValueError(f"{name} must be a positive integer or -1, got {printable(value)}")
    return value


def block_sizes(settings: Settings, key: str) -> tuple[int, int]:
    """How many channels and how many inputs share a scale."""
    sizes = settings.get(key)
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise ValueError(f"{key} must list two sizes")
    return block_size(sizes[0], key), block_size(sizes[1], key)


def pattern(text: str, key: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{key} holds an invalid regular expression: {error}") from None
