"""Tells what a matrix is for, from where its operands come from and where its results go."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from jaxq._src.runtime.jaxprs import open_jaxpr

_PRODUCTS = ("dot_general", "ragged_dot_general")
_SELECTIONS = ("top_k", "approx_top_k", "argmax", "argmin", "sort")


class _Origin(NamedTuple):
    """What a value depends on. The sets hold the names of leaves."""

    is_data: bool = False  # Whether it depends on the function's other arguments.
    weights: frozenset[str] = frozenset()  # Those that it is made from, unless it is data.
    scores: frozenset[str] = frozenset()  # Those whose product it holds, with none since.
    choices: frozenset[str] = frozenset()  # Those from whose scores the best were selected.


@dataclasses.dataclass
class Flow:
    """Sets of leaves' names."""

    multiplied: set[str] = dataclasses.field(default_factory=set)  # Perhaps after other operations.
    # Those whose best scores decide something about other products, as a router's do.
    routing: set[str] = dataclasses.field(default_factory=set)
    # For each leaf that is indexed by data, the leaves whose choices are among that data.
    indexed: dict[str, set[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )

    def _through(self, closed: Any, origins: Sequence[_Origin]) -> list[_Origin]:
        jaxpr, _ = open_jaxpr(closed)
        # Every primitive hands its last operands to its jaxpr.
        known = dict(zip(reversed(jaxpr.invars), reversed(origins), strict=False))

        def read(atoms: Iterable[Any]) -> list[_Origin]:
            return [_Origin() if isinstance(a, Literal) else known.get(a, _Origin()) for a in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._results(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _results(self, eqn: JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
        inner = [self._through(jaxpr, operands) for jaxpr in jaxprs_in_params(eqn.params)]
        if inner := [results for results in inner if len(results) == len(eqn.outvars)]:
            return [_join(cases) for cases in zip(*inner, strict=True)]
        return [self._result(eqn, operands)] * len(eqn.outvars)

    def _result(self, eqn: JaxprEqn, operands: list[_Origin]) -> _Origin:
        name, joined = eqn.primitive.name, _join(operands)
        weights = frozenset().union(*(operand.weights for operand in operands))
        if name in _SELECTIONS:
            return joined._replace(choices=joined.choices | joined.scores)
        if name in ("gather", "dynamic_slice") and operands[0].weights and joined.is_data:
            for leaf in operands[0].weights:
                self.indexed[leaf] |= joined.choices
            if sum(size > 1 for size in eqn.params["slice_sizes"]) < 2:
                return _Origin(is_data=True)  # A token's embedding, whatever chose the token.
            self.routing |= joined.choices
            return operands[0]
        if joined.scores - joined.choices or (name in _PRODUCTS and weights):
            self.routing |= joined.choices
        if name in _PRODUCTS and joined.is_data:
            self.multiplied |= weights
            return _Origin(True, scores=weights, choices=frozenset() if weights else joined.choices)
        return joined


def trace_flow(jaxpr: Any, names: Sequence[str | None]) -> Flow:
    """`names` has a name for each input that is a parameter, and None for the others."""
    flow = Flow()
    origins = [_Origin(True) if n is None else _Origin(weights=frozenset([n])) for n in names]
    flow._through(jaxpr, origins)
    return flow


def _join(origins: Sequence[_Origin]) -> _Origin:
    if len(origins) < 2:
        return origins[0] if origins else _Origin()
    is_data, *sets = zip(*origins, strict=True)
    weights, scores, choices = (frozenset().union(*group) for group in sets)
    return _Origin(any(is_data), frozenset() if any(is_data) else weights, scores, choices)
