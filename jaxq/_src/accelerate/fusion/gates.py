"""Recognizes SiLU or GELU of one product times another.

Libraries spell these in many ways, so the expression is not matched but evaluated at some points.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Var

from jaxq._src.accelerate.fusion.graph import ARITHMETIC, Graph, evaluate
from jaxq._src.accelerate.fusion.tracks import Track
from jaxq._src.accelerate.program import Step
from jaxq._src.runtime.jaxprs import variables

_SIZES = np.array([1e-3, 0.1, 0.3, 0.6, 1, 1.4, 1.8, 2.2, 2.7, 3.3, 4, 5, 7, 12, 40, 1e3, 6e4])
_POINTS = np.concatenate([_SIZES, -_SIZES])
_MOST_STEPS = 24


class Gate(NamedTuple):
    name: str
    parts: tuple[Track, Track]  # The one that goes through the activation comes first.
    result: Track


class _Value(NamedTuple):
    samples: np.ndarray
    sources: frozenset[int]  # The tracks that it is computed from.
    steps: frozenset[Step]


def find_gates(graph: Graph, tracks: Sequence[Track]) -> Iterator[Gate]:
    """Among products of one x. The caller may claim a gate's steps before it asks for the next."""
    values = {
        track.var: _Value(_points(index), frozenset([index]), frozenset(track.steps))
        for index, track in enumerate(tracks)
    }
    precision = max(track.projection.precision for track in tracks)
    pending = list(values)
    while pending:
        for step in graph.readers[pending.pop()]:
            value = _evaluate(graph, step, values, precision)
            if value is None or (var := step.outputs[0]) in values:
                continue
            if {tracks[index].view.shape for index in value.sources} != {var.aval.shape}:
                continue
            values[var] = value
            if gate := _as_gate(graph, var, value, tracks, precision):
                yield gate
            else:
                pending.append(var)


def _evaluate(
    graph: Graph, step: Step, values: dict[Var, _Value], precision: float
) -> _Value | None:
    if step.eqn.primitive.name not in ARITHMETIC or not graph.is_plain(step, precision):
        return None
    operands: list[Any] = [
        values[atom].samples if isinstance(atom, Var) and atom in values else graph.constant(atom)
        for atom in step.inputs
    ]
    known = [values[var] for var in variables(step.inputs) if var in values]
    sources = frozenset().union(*(value.sources for value in known))
    steps = frozenset([step]).union(*(value.steps for value in known))
    if any(one is None for one in operands) or len(sources) > 2 or len(steps) > _MOST_STEPS:
        return None
    return _Value(evaluate(step.eqn, operands), sources, steps)


def _as_gate(
    graph: Graph, var: Var, value: _Value, tracks: Sequence[Track], precision: float
) -> Gate | None:
    if len(value.sources) < 2 or len({tracks[index].layout for index in value.sources}) > 1:
        return None
    pair = tuple(value.sources)
    # Each gate is x times a share between 0 and 1.
    shares = value.samples / (_points(pair[0]) * _points(pair[1]))
    if not np.isfinite(shares).all():
        return None
    error, name, (gated, other) = min(
        (np.abs(shares - expected).max(), name, order)
        for order in (pair, pair[::-1])
        for name, expected in _shares(order[0]).items()
    )
    # The constants of a formula are rounded to its type.
    if error > max(precision / 8, 1e-6) or not graph.is_closed(value.steps, var):
        return None
    if not graph.claimed.isdisjoint(value.steps):
        return None
    result = tracks[gated]._replace(var=var, steps=tuple(value.steps), before_widening=None)
    return Gate(name, (tracks[gated], tracks[other]), result)


@functools.cache
def _points(index: int) -> np.ndarray:
    """The values that a track is tried with: each has them in an order of its own."""
    return np.random.default_rng(index).permutation(_POINTS)


@functools.cache
def _shares(index: int) -> dict[str, np.ndarray]:
    x = _points(index)
    return {
        "silu": (1 + np.tanh(x / 2)) / 2,
        "gelu": (1 + ARITHMETIC["erf"](x / math.sqrt(2))) / 2,
        "gelu_tanh": (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    }
