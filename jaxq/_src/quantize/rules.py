"""Which format each layer gets."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from jaxq._src.formats import get_format
from jaxq._src.formats.activations import check_activations
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.quantize.rounding import check_symmetric, resolve_group_size

# A format's name, a dict with any of Scheme's fields, or None for float.
Rule = str | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The arguments of `quantize` and `matmul`, checked and with defaults filled in."""

    format: str
    group_size: int
    symmetric: bool
    activations: str | None

    @classmethod
    def create(
        cls,
        format: str,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str | None = None,
    ) -> "Scheme":
        codec = get_format(format)
        check_symmetric(codec, symmetric)
        check_activations(activations, codec)
        return cls(format, resolve_group_size(codec, group_size), bool(symmetric), activations)

    @property
    def weights_only(self) -> "Scheme":
        return dataclasses.replace(self, activations=None)

    def __str__(self) -> str:
        groups = "" if self.group_size == PER_CHANNEL else f"/{self.group_size}"
        zeros = "" if self.symmetric else " with zeros"
        activations = "" if self.activations is None else f", {self.activations} activations"
        return self.format + groups + zeros + activations


def parse_rule(rule: Rule, default: Scheme, name: str) -> Scheme | None:
    """A rule inherits the default's activations, and the rest only if it has the same format."""
    if rule is None:
        return None
    fields = dataclasses.asdict(default)
    options = {"format": rule} if isinstance(rule, str) else rule
    if not isinstance(options, Mapping) or not set(options) <= set(fields):
        raise ValueError(
            f"{name} must be a format's name, None, or a dict with keys among "
            f"{', '.join(fields)}; got {rule!r}"
        )
    same_format = options.get("format", default.format) == default.format
    inherited = fields if same_format else {"activations": default.activations}
    try:
        return Scheme.create(**{**inherited, **options})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def check_rules(rules: Mapping[str, Rule], default: Scheme) -> None:
    """Checks what each rule says itself. The activations that it inherits depend on the layer."""
    if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
        raise TypeError(
            f"rules must map path patterns to formats, as in {{'*/down': 'int8'}}; got {rules!r}"
        )
    for pattern, rule in rules.items():
        parse_rule(rule, default.weights_only, f"rules[{pattern!r}]")


def first_match(patterns: Iterable[str], paths: Collection[str]) -> str | None:
    return next((pattern for pattern in patterns if _matches(pattern, paths)), None)


def check_patterns_match(
    patterns: Iterable[str], paths: Collection[str], kind: str, argument: str = "rules"
) -> None:
    """`kind` says what the paths lead to, and `argument` where the patterns came from."""
    for pattern in patterns:
        if _matches(pattern, paths):
            continue
        message = f"{argument}[{pattern!r}] matches no {kind}"
        wider = first_match((f"{pattern}/*", f"*/{pattern}", f"*/{pattern}/*"), paths)
        if wider is not None:
            raise ValueError(f"{message}; did you mean {wider!r}?")
        nearest = difflib.get_close_matches(pattern, paths, n=5, cutoff=0)
        raise ValueError(f"{message}; the nearest paths are {nearest}")


def _matches(pattern: str, paths: Collection[str]) -> bool:
    # With the leading slash, "*/down" also finds a `down` at the top of the model.
    return any(fnmatchcase(root + path, pattern) for path in paths for root in ("", "/"))
