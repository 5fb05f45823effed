"""Which format each weight gets: the one engine behind every function and command with rules."""

import collections
import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxq._src.formats import get_format
from jaxq._src.formats.activations import check_activations
from jaxq._src.formats.layout import PER_CHANNEL
from jaxq._src.quantize.patterns import Patterns, layer_of
from jaxq._src.quantize.rounding import check_symmetric

# A format's name, a dict with any of Scheme's fields, or None for float.
Rule = str | Mapping[str, Any] | None
Key = TypeVar("Key", bound=Hashable)

# A bare `gate` is left out: it names a router in some models, and half of an MLP in others.
_ROUTER = re.compile(r"router|gate_inp|shared_expert_gate|moe/gate$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The arguments of `quantize` and `matmul`, checked and with defaults filled in."""

    format: str
    group_size: int
    symmetric: bool
    activations: str | None
    rotate: bool = False

    @classmethod
    def create(
        cls,
        format: str,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str | None = None,
        rotate: bool = False,
    ) -> "Scheme":
        codec = get_format(format)
        check_symmetric(codec, symmetric)
        check_activations(activations, codec)
        group_size = codec.resolve_group_size(group_size)
        return cls(format, group_size, bool(symmetric), activations, bool(rotate))

    @property
    def weights_only(self) -> "Scheme":
        return dataclasses.replace(self, activations=None)

    @property
    def plain(self) -> "Scheme":
        """Without what is done to the inputs. It is all that a table inherits."""
        return dataclasses.replace(self, activations=None, rotate=False)

    def __str__(self) -> str:
        groups = "" if self.group_size == PER_CHANNEL else f"/{self.group_size}"
        zeros = "" if self.symmetric else " with zeros"
        activations = "" if self.activations is None else f", {self.activations} activations"
        return self.format + groups + zeros + ", rotated" * self.rotate + activations


def parse_rule(rule: Rule, default: Scheme, name: str) -> Scheme | None:
    """A rule inherits the activations and the rotation, and the rest only with the same format."""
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
    inherited = fields if same_format else {key: fields[key] for key in ("activations", "rotate")}
    try:
        return Scheme.create(**{**inherited, **options})
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Weight(NamedTuple):
    """What the rules need to know of a matrix."""

    paths: Sequence[str]  # Every path that leads to it.
    is_embedding: bool = False
    tie: Hashable = None  # If given, equal for the layers that share one array.
    float_because: str | None = None  # Why it stays in float, unless a rule matches it.


class Choice(NamedTuple):
    scheme: Scheme | None  # None for float.
    pattern: str | None  # That of the rule that decided, if one did.


class Policy:
    """A default scheme, and the exceptions to it. Making one checks the arguments."""

    def __init__(
        self,
        default: Scheme,
        rules: Mapping[str, Rule] | None,
        embeddings: Rule,
        label: str = "rules[{!r}]",  # Names a pattern's rule in errors.
    ) -> None:
        rules = {} if rules is None else rules
        if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
            raise TypeError(
                "rules must map path patterns to formats, as in {'*/down': 'int8'}; "
                f"got {rules!r}"
            )
        # The activations that a rule inherits depend on the layer, and are checked with it.
        for pattern, rule in rules.items():
            parse_rule(rule, default.weights_only, label.format(pattern))
        self.default, self.rules, self._label = default, rules, label
        self.embeddings = parse_rule(embeddings, default.plain, "embeddings")

    def is_default(self, scheme: Scheme) -> bool:
        """Whether one that `choose` gave is the default itself, and not a rule's equal one."""
        return scheme is self.default

    def choose(self, weights: Mapping[Key, Weight], kind: str) -> dict[Key, Choice]:
        """For all of a model's weights. A rule that matches none is an error that names `kind`."""
        paths = [path for weight in weights.values() for path in weight.paths]
        patterns = Patterns(self.rules, paths, kind, self._label)
        sharers = collections.defaultdict(list)
        for weight in weights.values():
            sharers[weight.tie].append(weight)
        return {
            key: self._choose(one, [one] if one.tie is None else sharers[one.tie], patterns)
            for key, one in weights.items()
        }

    def _choose(self, weight: Weight, tied: Sequence[Weight], patterns: Patterns) -> Choice:
        is_embedding = any(other.is_embedding for other in tied)
        # A tied head quantizes its input only if its rule names the activations.
        inherited = self.default.plain if is_embedding else self.default
        # Without a rule of its own a layer follows those that share its kernel, to keep one copy.
        for paths in (weight.paths, [path for other in tied for path in other.paths]):
            if (pattern := patterns.first_match(paths)) is not None:
                scheme = parse_rule(self.rules[pattern], inherited, self._label.format(pattern))
                return Choice(scheme, pattern)
        if weight.float_because is not None:
            return Choice(None, None)
        return Choice(self.embeddings if is_embedding else self.default, None)


def is_router(path: str) -> bool:
    """Whether its name says that a matrix chooses experts, a choice that rounding would change."""
    return _ROUTER.search(layer_of(path)) is not None
