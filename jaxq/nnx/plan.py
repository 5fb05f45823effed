"""Decides what becomes of each layer, before any weight is touched."""

import collections
import dataclasses
from collections.abc import Mapping

from flax import nnx

from jaxq.contraction import Folding
from jaxq.nnx.survey import Site, find_folding, find_obstacle
from jaxq.rules import Rule, Scheme, check_patterns_match, first_match, parse_rule


@dataclasses.dataclass(frozen=True)
class Pack:
    folding: Folding
    scheme: Scheme


@dataclasses.dataclass(frozen=True)
class Keep:
    reason: str
    unexpected: bool = False  # The caller asked for something else, and should be told.


def plan_layers(
    sites: list[Site], rules: Mapping[str, Rule], default: Scheme, embeddings: Scheme | None
) -> dict[Site, Pack | Keep]:
    check_patterns_match(rules, [path for site in sites for path in site.paths])
    sharers = collections.defaultdict(list)
    for site in sites:
        sharers[id(site.weights)].append(site)

    def choose_scheme(site: Site) -> Scheme | None:
        # Without a rule of its own a layer follows those that share its kernel, to keep one copy.
        tied = sharers[id(site.weights)]
        is_embedding = any(other.kind is nnx.Embed for other in tied)
        # A tied head quantizes its input only if its rule names the activations.
        inherited = default.weights_only if is_embedding else default
        for paths in (site.paths, [path for other in tied for path in other.paths]):
            if (pattern := first_match(rules, paths)) is not None:
                return parse_rule(rules[pattern], inherited, f"rules[{pattern!r}]")
        return embeddings if is_embedding else default

    return {site: _plan_layer(site, choose_scheme(site)) for site in sites}


def _plan_layer(site: Site, scheme: Scheme | None) -> Pack | Keep:
    if site.is_packed:
        present = site.weights.scheme
        return Keep(f"already {present}", unexpected=scheme not in (None, present))
    if scheme is None:
        return Keep("skipped")
    if (obstacle := find_obstacle(site)) is not None:
        return Keep(obstacle, unexpected=True)
    folding = find_folding(site)
    return Keep("not a matmul") if folding is None else Pack(folding, scheme)
