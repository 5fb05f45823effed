"""Cuts a flat jaxpr at its marked matmuls, into steps that can be run one at a time."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.calibrate.marker import marked_p
from jaxq._src.calibrate.segments import Compiled, Compiler

# These leave every element as it is, and in its row-major place.
_TRANSPARENT = ("reshape", "convert_element_type", "sharding_constraint", "name")


@dataclasses.dataclass(frozen=True)
class Call:
    """A marked matmul."""

    x: Var
    numbers: Var
    y: Var
    residual: Var | None  # What y is added to, if that is its only use.

    @property
    def reads(self) -> set[Var]:
        return {self.x, self.numbers, self.residual or self.x}


@dataclasses.dataclass(frozen=True)
class Step:
    """Ordinary code, and then a call."""

    function: Compiled
    inputs: list[Var]
    outputs: list[Var]
    call: Call
    live: set[Var]  # What later steps read.


def cut_into_steps(jaxpr: Any, compiler: Compiler) -> list[Step]:
    """Code that no call depends on, such as a model's last, is dropped."""
    steps = []
    live: set[Var] = set()
    for pending, call in reversed(_schedule(jaxpr)):
        wanted = (live - {call.y}) | call.reads
        eqns = _needed(pending, wanted)
        defined = [var for eqn in eqns for var in eqn.outvars]
        reads = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars))
        local = set(defined)
        inputs = [var for var in reads if var not in local]
        outputs = [var for var in defined if var in wanted]
        steps.append(Step(compiler.compile(inputs, eqns, outputs), inputs, outputs, call, live))
        live = (wanted - local) | set(inputs)
    return steps[::-1]


def count_uses(jaxpr: Any, numbers: Iterable[Var]) -> collections.Counter[Var]:
    """For inputs that hold matrices' numbers: how many of them the calls read, at most."""
    sources = {var: {var} for var in numbers}
    uses: collections.Counter[Var] = collections.Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive is marked_p:
            read = eqn.invars[2]
            uses.update(dict.fromkeys(sources.get(read, ()), math.prod(read.aval.shape)))
        elif found := {root for var in _variables(eqn.invars) for root in sources.get(var, ())}:
            sources.update(dict.fromkeys(eqn.outvars, found))
    return uses


def _schedule(jaxpr: Any) -> list[tuple[list[JaxprEqn], Call]]:
    """Every call, with the equations to run just before it.

    Code that reads a call's result runs early, to free that. Other code, such as the slicing of
    weights, runs late, since each batch holds its own copy of the results.
    """
    users = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for var in _variables(eqn.invars):
            users[var].append(eqn)
    for var in _variables(jaxpr.outvars):
        users[var].append(None)

    schedule = []
    known = {*jaxpr.constvars, *jaxpr.invars}
    activations: set[Var] = set()
    pending: list[JaxprEqn] = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is marked_p:
            (x, _, numbers), (y,) = eqn.invars, eqn.outvars
            call = Call(x, numbers, y, _find_residual(y, users, known))
            results = {var for other in pending for var in other.outvars} & activations
            eqns = _needed(pending, call.reads | results)
            schedule.append((eqns, call))
            done = set(map(id, eqns))
            pending = [other for other in pending if id(other) not in done]
        else:
            pending.append(eqn)
        if eqn.primitive is marked_p or not activations.isdisjoint(_variables(eqn.invars)):
            activations.update(eqn.outvars)
        known.update(eqn.outvars)
    return schedule


def _find_residual(y: Any, users: dict[Var, list[Any]], known: set[Var]) -> Any:
    """A `known` value that is added to y before anything else reads it, or None."""
    size = y.aval.size
    while len(users[y]) == 1 and (eqn := users[y][0]) and eqn.outvars[0].aval.size == size:
        if eqn.primitive.name == "add":
            for other in _variables(eqn.invars):
                if other is not y and other in known and other.aval.size == size:
                    return other
        elif eqn.primitive.name not in _TRANSPARENT or eqn.params.get("dimensions"):
            break
        y = eqn.outvars[0]
    return None


def _needed(eqns: list[JaxprEqn], wanted: set[Var]) -> list[JaxprEqn]:
    wanted, needed = set(wanted), []
    for eqn in reversed(eqns):
        if eqn.effects or not wanted.isdisjoint(eqn.outvars):
            needed.append(eqn)
            wanted.update(_variables(eqn.invars))
    return needed[::-1]


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
