"""Which format each layer gets."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jaxq.array import QArray
from jaxq.formats import get_format
from jaxq.layout import PER_CHANNEL
from jaxq.quantization import resolve_group_size

# A format's name, a dict with any of Scheme's fields, or None for float.
Rule = str | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The arguments of `quantize`, checked and with defaults filled in."""

    format: str
    group_size: int
    symmetric: bool

    @classmethod
    def create(cls, format: str, group_size: int | None = None, symmetric: bool = True) -> "Scheme":
        return cls(format, resolve_group_size(get_format(format), group_size), bool(symmetric))

    @classmethod
    def of(cls, qw: QArray) -> "Scheme":
        return cls(qw.format, qw.group_size, qw.zeros is None)

    def __str__(self) -> str:
        groups = "" if self.group_size == PER_CHANNEL else f"/{self.group_size}"
        return self.format + groups + ("" if self.symmetric else " with zeros")


def parse_rule(rule: Rule, default: Scheme, name: str) -> Scheme | None:
    """A rule inherits the default's group size and symmetry only if it has the same format."""
    if rule is None:
        return None
    fields = dataclasses.asdict(default)
    options = {"format": rule} if isinstance(rule, str) else rule
    if not isinstance(options, Mapping) or not set(options) <= set(fields):
        raise ValueError(
            f"{name} must be a format's name, None, or a dict with keys among "
            f"{', '.join(fields)}; got {rule!r}"
        )
    inherited = fields if options.get("format", default.format) == default.format else {}
    try:
        return Scheme.create(**{**inherited, **options})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def parse_rules(rules: Mapping[str, Rule] | None, default: Scheme) -> dict[str, Scheme | None]:
    if rules is None:
        return {}
    if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
        raise TypeError(
            f"rules must map path patterns to formats, as in {{'*/down': 'int8'}}; got {rules!r}"
        )
    return {key: parse_rule(rule, default, f"rules[{key!r}]") for key, rule in rules.items()}


def first_match(patterns: Iterable[str], paths: Collection[str]) -> str | None:
    return next((pattern for pattern in patterns if _matches(pattern, paths)), None)


def check_patterns_match(patterns: Iterable[str], paths: Collection[str]) -> None:
    for pattern in patterns:
        if _matches(pattern, paths):
            continue
        message = f"rules[{pattern!r}] matches no Linear, LinearGeneral, Einsum or Embed layer"
        wider = first_match((f"{pattern}/*", f"*/{pattern}", f"*/{pattern}/*"), paths)
        if wider is not None:
            raise ValueError(f"{message}; did you mean {wider!r}?")
        nearest = difflib.get_close_matches(pattern, paths, n=5, cutoff=0)
        raise ValueError(f"{message}; the nearest paths are {nearest}")


def _matches(pattern: str, paths: Collection[str]) -> bool:
    # With the leading slash, "*/down" also finds a `down` at the top of the model.
    return any(fnmatchcase(root + path, pattern) for path in paths for root in ("", "/"))
