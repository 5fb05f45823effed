"""adapter_config.json."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from jaxq._src.io.errors import BadFileError
from jaxq._src.io.json_file import read_json

# These describe the adapter, steer its training, or choose layers, which the tensors name anyway.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "lora_dropout", "runtime_config", "velora_config", "megatron_core"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("fan_in_fan_out", "target_modules_to_tie", "qalora_group_size"),
    # What these do is decided by init_lora_weights.
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
)
# The other ways to start, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclasses.dataclass(frozen=True)
class Settings:
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    # Exceptions, for the modules whose names end in a regular expression.
    rank_pattern: Mapping[str, int] = dataclasses.field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = dataclasses.field(default_factory=dict)
    ensure_weight_tying: bool = False  # Whether a tied head shares its embedding's adapter.

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / _divisor(self.rank(module), self.use_rslora)

    @classmethod
    def giving(cls, ranks: Mapping[str, int], scales: Mapping[str, float], rslora: bool) -> Self:
        """The settings under which each module has this rank and this scale."""
        alphas = {name: _tidy(scales[name] * _divisor(r, rslora)) for name, r in ranks.items()}
        (r, rank_pattern), (alpha, alpha_pattern) = map(_usual_and_others, (ranks, alphas))
        return cls(r, alpha, rslora, rank_pattern, alpha_pattern)

    def to_json(self, **others: Any) -> str:
        fields = {"peft_type": "LORA", **dataclasses.asdict(self), **others}
        return json.dumps(fields, indent=2) + "\n"


def read_settings(path: Path) -> Settings:
    fields = {name: value for name, value in read_json(path).items() if value is not None}
    if (kind := fields.pop("peft_type", None)) != "LORA":
        raise BadFileError(path, f"its peft_type is {kind!r}, and jaxq reads only 'LORA'")
    if (start := fields.pop("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise BadFileError(
            path,
            f"its init_lora_weights is {start!r}, so it is not for the base model's own weights; "
            "convert it with save_pretrained's path_initial_model_for_weight_conversion",
        )
    known = {f.name: fields.pop(f.name) for f in dataclasses.fields(Settings) if f.name in fields}
    # PEFT writes every setting that it has, and a feature that is off is empty or false.
    if unknown := [
        f"{name}={value!r}"
        for name, value in fields.items()
        if value and name not in _WITHOUT_EFFECT and (name, value) != ("bias", "none")
    ]:
        raise BadFileError(path, f"jaxq reads plain LoRA, but this sets {', '.join(unknown)}")
    for name, value in known.items():
        if not _is_valid(name, value):
            raise BadFileError(path, f"its {name} cannot be {value!r}")
    return Settings(**known)


def _is_valid(name: str, value: Any) -> bool:
    if name in ("use_rslora", "ensure_weight_tying"):
        return isinstance(value, bool)
    if name == "r":
        return type(value) is int and value > 0
    if name == "lora_alpha":
        return type(value) in (int, float) and math.isfinite(value)
    usual = "r" if name == "rank_pattern" else "lora_alpha"
    return isinstance(value, dict) and all(
        _is_pattern(pattern) and _is_valid(usual, own) for pattern, own in value.items()
    )


def _is_pattern(pattern: str) -> bool:
    try:
        _compile(pattern)
    except re.error:
        return False
    return True


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")


def _first_match(patterns: Mapping[str, float], module: str, default: float) -> float:
    return next((v for key, v in patterns.items() if _compile(key).fullmatch(module)), default)


def _divisor(rank: int, rslora: bool) -> float:
    return math.sqrt(rank) if rslora else rank


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def _usual_and_others(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    return usual, {f"^{re.escape(name)}": own for name, own in values.items() if own != usual}
