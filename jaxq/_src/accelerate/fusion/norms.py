"""Recognizes an RMS norm over a product's inputs, however its factors are ordered and cast."""

import math
from typing import Any, NamedTuple

from jaxq._src.accelerate.fusion.graph import Graph, Term
from jaxq._src.accelerate.fusion.projections import Projection
from jaxq._src.runtime.jaxprs import type_of

_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_DEPTH = 4  # Of products within products. Flax's x * (rsqrt(...) * gain) has 3.


class Norm(NamedTuple):
    x: Any
    gain: Any  # None for ones.
    epsilon: float
    gain_offset: float


class _Factors(NamedTuple):
    coefficient: float
    powers: list[tuple[Term, float]]

    def has(self, coefficient: float) -> bool:
        return math.isclose(self.coefficient, coefficient, rel_tol=1e-6)


class NormFinder:
    def __init__(self, graph: Graph, projection: Projection) -> None:
        self._graph, self._precision = graph, projection.precision
        self._tokens, self._k = projection.tokens, projection.k

    def find(self, normed: Term) -> Norm | None:
        for term, power in self._factors(normed, _DEPTH).powers:
            if power == -0.5 and term.size == self._tokens and (term.size == 1 or term.outer == 1):
                mean, epsilon = self._without_constant(term)
                if (x := self._squared_in(mean)) and (gain := self._gain(normed, x, term)):
                    return Norm(x.atom, gain[0], epsilon, gain[1])
        return None

    def _squared_in(self, mean: Term) -> Term | None:
        """x, if `mean` is that of its squares along each token's K values."""
        factors = self._factors(Term(mean.atom), _DEPTH)
        if [power for _, power in factors.powers] != [1] or not factors.has(1 / self._k):
            return None
        total = factors.powers[0][0]
        eqn = self._graph.maker(total.atom, self._precision)
        if eqn is None or eqn.primitive.name != "reduce_sum" or total.size != self._tokens:
            return None
        shape, axes = type_of(eqn.invars[0]).shape, eqn.params["axes"]
        summed = math.prod(shape[axis] for axis in axes)
        if not summed == self._k == math.prod(shape[min(axes, default=0) :]):
            return None
        square = self._factors(self._graph.origin(Term(eqn.invars[0]), self._precision), 1)
        if not square.has(1) or sum(power for _, power in square.powers) != 2:
            return None
        x = square.powers[0][0]
        return x if all(term == Term(x.atom) for term, _ in square.powers) else None

    def _gain(self, normed: Term, x: Term, mean: Term) -> tuple[Any, float] | None:
        """The gain and its offset, if nothing else is left of `normed` beside x and the root."""
        factors = self._factors(normed, _DEPTH, leaf=x.atom)
        rest = factors.powers
        for expected in ((x, 1), (mean, -0.5)):
            if expected not in rest:
                return None
            rest.remove(expected)
        if not factors.has(1) or len(rest) > 1:
            return None
        if not rest:
            return None, 0.0
        gain, power = rest[0]
        gain, offset = self._without_constant(gain)
        is_per_input = gain.size == self._k and gain.inner == 1
        return (gain.atom, offset) if power == 1 and is_per_input else None

    def _without_constant(self, term: Term) -> tuple[Term, float]:
        """Splits off a constant that was added."""
        eqn = self._graph.maker(term.atom, self._precision)
        for place in (0, 1) if eqn and eqn.primitive.name == "add" else ():
            assert eqn is not None
            constant = self._graph.constant(eqn.invars[1 - place])
            other = self._graph.operand(term, eqn, place, self._precision)
            if constant is not None and other and other.size == term.size:
                return other, constant
        return term, 0.0

    def _factors(self, term: Term, depth: int, leaf: Any = None) -> _Factors:
        if (constant := self._graph.constant(term.atom)) is not None:
            return _Factors(constant, [])
        whole = _Factors(1, [(term, 1)])
        eqn = self._graph.maker(term.atom, self._precision)
        if eqn is None or depth == 0 or term.atom is leaf:
            return whole
        coefficient, powers = 1.0, []
        for place, power in enumerate(exponents := self._exponents(eqn)):
            if (operand := self._graph.operand(term, eqn, place, self._precision)) is None:
                return whole
            # The root of a product need not be the product of the roots.
            inner = self._factors(operand, 0 if power % 1 else depth - 1, leaf)
            if not 1e-30 < inner.coefficient < 1e30:
                return whole
            coefficient *= inner.coefficient**power
            powers += [(factor, power * own) for factor, own in inner.powers]
        return _Factors(coefficient, powers) if exponents else whole

    def _exponents(self, eqn: Any) -> list[float]:
        """Those of the leading operands, if the result is a product of their powers."""
        name = eqn.primitive.name
        if name in ("mul", "div"):
            return [1, 1 if name == "mul" else -1]
        power = self._graph.constant(eqn.invars[1]) if name == "pow" else _POWERS.get(name)
        power = eqn.params["y"] if name == "integer_pow" else power
        return [power] if power is not None and abs(power) <= 2 else []
