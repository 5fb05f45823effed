"""The pass that replaces products and their neighbours with fused calls."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax.extend.core import Var

from jaxq._src.accelerate.fusion.gates import find_gates
from jaxq._src.accelerate.fusion.graph import Graph, Term
from jaxq._src.accelerate.fusion.launch import Launch
from jaxq._src.accelerate.fusion.norms import Norm, NormFinder
from jaxq._src.accelerate.fusion.projections import Projection, as_projection
from jaxq._src.accelerate.fusion.tracks import Tracker
from jaxq._src.accelerate.program import Step
from jaxq._src.ops.fused.lowering import MOST_PARTS
from jaxq._src.ops.fused.operands import NO_GATE
from jaxq._src.runtime.jaxprs import variables


def fuse(steps: list[Step], outputs: Sequence[Any], constants: Mapping[Var, Any]) -> list[Step]:
    if not (projections := list(filter(None, map(as_projection, steps)))):
        return steps
    graph = Graph(steps, outputs, constants)
    tracker = Tracker(graph, graph.descendants({one.step for one in projections}))
    fused: dict[Step, Step] = {}  # By the step whose place each takes.
    for sharing in _by_input(graph, projections):
        norm = _norm_before(graph, sharing)
        kinds = collections.defaultdict(list)
        for projection in sharing:
            varying = projection.step.outputs[0].aval.manual_axis_type
            kinds[projection.kind, varying].append(projection)
        for alike in kinds.values():
            for found in _launches(tracker, alike):
                if (launch := found._replace(norm=norm)).description:
                    graph.claimed |= launch.steps
                    # One result waits for all its inputs. Several must come before any is read.
                    choose = max if len(launch.results) == 1 else min
                    fused[choose(launch.steps, key=graph.places.__getitem__)] = launch.as_step()
    if not fused:
        return steps
    return _in_order([fused.get(s, s) for s in steps if s in fused or s not in graph.claimed])


def _by_input(graph: Graph, projections: Sequence[Projection]) -> list[list[Projection]]:
    groups = collections.defaultdict(list)
    for one in projections:
        source = graph.origin(Term(one.x), one.precision)
        key = id(source.atom), *source[1:], one.k, one.x.aval.dtype, one.precision
        groups[key if one.reads_rows else one.step].append(one)
    return list(groups.values())


def _norm_before(graph: Graph, sharing: Sequence[Projection]) -> Norm | None:
    """A norm whose result is needed elsewhere is computed anyway, and so is not fused."""
    first = sharing[0]
    normed = graph.origin(Term(first.x), first.precision)
    if not first.reads_rows or not (norm := NormFinder(graph, first).find(normed)):
        return None
    return norm if graph.reaches_only(normed.atom, {one.step for one in sharing}) else None


def _launches(tracker: Tracker, projections: Sequence[Projection]) -> Iterator[Launch]:
    tracks = list(map(tracker.start, projections))
    halves = [half for track in tracks for half in tracker.slices(track) or [track]]
    for gate in find_gates(tracker.graph, halves) if len(halves) > 1 else ():
        result = tracker.follow(gate.result, takes_bias=False)
        yield _with_residual(tracker, Launch(gate.parts, [result], gate.name))
    ready = []
    for track in tracks:
        if track.steps[0] in tracker.graph.claimed:
            continue
        step, x = track.projection.step, track.projection.x
        if any(var is not x and var in tracker.late for var in variables(step.inputs)):
            yield _with_residual(tracker, Launch([track], [track]))
        else:
            ready.append(track)
    for start in range(0, len(ready), MOST_PARTS):
        parts = ready[start : start + MOST_PARTS]
        yield _with_residual(tracker, Launch(parts, parts))


def _with_residual(tracker: Tracker, launch: Launch) -> Launch:
    if len(launch.results) > 1 or (found := tracker.residual(launch.results[0])) is None:
        results = [result.unwidened() for result in launch.results]
        parts = results if launch.gate == NO_GATE else launch.parts
        return launch._replace(parts=parts, results=results)
    step, residual = found
    result = tracker.follow(launch.results[0].after(step), takes_bias=False).unwidened()
    return launch._replace(results=[result], residual=residual)


def _in_order(steps: Sequence[Step]) -> list[Step]:
    """Moves up the steps that prepare the weights and biases of a call with several results."""
    makers = {var: step for step in steps for var in step.outputs}
    ordered: dict[Step, None] = {}
    pending = list(reversed(steps))
    while pending:
        needed = (makers.get(var) for var in variables(pending[-1].inputs))
        if missing := [step for step in needed if step and step not in ordered]:
            pending += missing
        else:
            ordered.setdefault(pending.pop())
    return list(ordered)
