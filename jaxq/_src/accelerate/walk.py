"""The one walk over a jaxpr: follows each weight to its uses, and plans a step for each equation.

`pack` walks with views of float leaves, and reads the uses. `accelerate` walks with views of packed
leaves, and runs the steps. Nothing is traced or computed during the walk.
"""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.accelerate.program import Kind, Program, Run, Step, Use
from jaxq._src.accelerate.views import NeedsFloatError, View
from jaxq._src.ops.matmul.primitive import MATMUL
from jaxq._src.runtime.jaxprs import open_jaxpr, searching_for, variables

Views = Sequence[View | None]  # None stands for an ordinary array.

_calls_matmul = searching_for(MATMUL)


class Outcome(NamedTuple):
    run: Run
    results: Views = ()  # Empty if none is a view.


@dataclasses.dataclass(frozen=True, eq=False)
class Walker:
    rules: Mapping[str, Callable[["Site"], Outcome]]  # By the primitive's name.
    # The primitives whose rule also takes a body that has no view, but calls `jaxq.matmul`.
    transparent: Collection[str]
    prepare: Callable[[Iterable[JaxprEqn]], Iterable[JaxprEqn]]
    # Takes a jaxpr's steps, outputs and constants, and gives faster steps.
    improve: Callable[[list[Step], Sequence[Any], Mapping[Var, Any]], list[Step]]
    _programs: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Program, list[str]]]] = (
        dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    )

    def walk(self, closed: Any, views: Views, is_backward: bool = False) -> Program:
        """`is_backward` says that the jaxpr is part of a gradient's backward pass."""
        jaxpr, consts = open_jaxpr(closed)
        known = {var: view for var, view in zip(jaxpr.invars, views, strict=True) if view}
        scope = Scope(self, known, {}, is_backward)
        steps = _drop_dead(list(map(scope.plan, self.prepare(jaxpr.eqns))), jaxpr.outvars)
        constants = dict(zip(jaxpr.constvars, consts, strict=True))
        if not is_backward and (faster := self.improve(steps, jaxpr.outvars, constants)) != steps:
            steps = _drop_dead(faster, jaxpr.outvars)
        results = [scope.view_of(atom) for atom in jaxpr.outvars]
        uses = [use for step in steps for use in step.uses]
        return Program(constants, jaxpr.invars, steps, jaxpr.outvars, results, {}, uses)

    def walk_once(
        self, closed: Any, views: Views, is_backward: bool, floats: tuple[int, ...] = ()
    ) -> tuple[Program, Callable[[View], View]]:
        """Layers that share a jaxpr share a program. The function gives its views their names."""
        names = [name for view in views if view for name in view.names]
        sharing = [view and tuple(map(names.index, view.names)) for view in views]
        key = *views, *sharing, is_backward, floats
        programs = self._programs.setdefault(closed, {})
        if key not in programs:
            program = self.walk(closed, views, is_backward)
            programs[key] = (
                program.with_float_results(floats, "the result of a loop or a call"),
                names,
            )
        program, first_names = programs[key]
        renamed = dict(zip(first_names, names, strict=True))
        return program, lambda view: view.replace(
            names=tuple(renamed.get(n, n) for n in view.names)
        )


class Scope(NamedTuple):
    """The state of the walk over one jaxpr."""

    walker: Walker
    views: dict[Var, View]
    producers: dict[Var, JaxprEqn]
    is_backward: bool

    def view_of(self, atom: Var | Literal) -> View | None:
        return None if isinstance(atom, Literal) else self.views.get(atom)

    def plan(self, eqn: JaxprEqn) -> Step:
        for var in eqn.outvars:
            self.producers[var] = eqn
        name = eqn.primitive.name
        # A product may find its weights behind an operand that is not a view.
        has_weights = name == "dot_general" or any(map(self.view_of, eqn.invars))
        if not has_weights and not (name in self.walker.transparent and _calls_matmul(eqn.params)):
            return Step(eqn, eqn.invars, eqn.outvars)
        site = Site(self, eqn)
        try:
            if name not in self.walker.rules:
                raise NeedsFloatError
            run, results = self.walker.rules[name](site)
        except NeedsFloatError as error:
            site = Site(self, eqn)
            site.to_float(range(len(eqn.invars)), str(error))
            return Step(eqn, eqn.invars, eqn.outvars, None, site.floats, site.uses)
        self.views.update(
            (var, view) for var, view in zip(eqn.outvars, results, strict=False) if view
        )
        return Step(eqn, site.inputs, eqn.outvars, run, site.floats, site.uses)


class Site:
    """An equation that reads a weight, as its rule sees it."""

    def __init__(self, scope: Scope, eqn: JaxprEqn) -> None:
        self.scope, self.eqn, self.params = scope, eqn, eqn.params
        self.uses: list[Use] = []
        self.floats: dict[int, View] = {}
        self.read(eqn.invars)

    def read(self, inputs: Sequence[Any]) -> None:
        """Sets what the step is given."""
        self.inputs = inputs
        self.views = [self.scope.view_of(atom) for atom in inputs]

    @property
    def out(self) -> Any:
        """The type of the first result."""
        return self.eqn.outvars[0].aval

    @property
    def is_backward(self) -> bool:
        return self.scope.is_backward or "transpose(" in str(self.eqn.source_info.name_stack)

    def to_float(self, places: Iterable[int], obstacle: str = "") -> None:
        """Has these inputs dequantized before the step runs."""
        for place in places:
            if (view := self.views[place]) is not None:
                self.floats[place], self.views[place] = view, None
                operation = self.eqn.primitive.name
                self.uses.append(Use.as_float(view, operation, obstacle, self.eqn.source_info))

    def weight(self, place: int = 0) -> View:
        """The view at `place`, for a rule that takes all its other inputs as arrays."""
        if (view := self.views[place]) is None:
            raise NeedsFloatError
        self.to_float(other for other in range(len(self.views)) if other != place)
        return view

    def enter(
        self, closed: Any, views: Views, floats: Iterable[int] = ()
    ) -> tuple[Program, list[View | None]]:
        """Walks an inner jaxpr, whose outputs at `floats` must be arrays. Also gives its views."""
        program, rename = self.scope.walker.walk_once(closed, views, self.is_backward, (*floats,))
        self.uses += [use._replace(view=rename(use.view)) for use in program.uses]
        return program, [view and rename(view) for view in program.results]


def _drop_dead(steps: list[Step], outputs: Sequence[Any]) -> list[Step]:
    """Code that nothing reads must cause no warning. Its products stay, for `pack` to find."""
    live, kept = set(variables(outputs)), []
    for step in reversed(steps):
        is_read = step.eqn.effects or not live.isdisjoint(step.outputs)
        if is_read or any(use.kind is not Kind.FLOAT for use in step.uses):
            step.last_reads = list(set(variables(step.inputs)) - live)
            live.update(step.last_reads)
            kept.append(step)
    return kept[::-1]
