"""Cuts a flat jaxpr at its marked matmuls, into steps that can be run one at a time."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxq._src.calibrate.marker import marked_p
from jaxq._src.calibrate.segments import Compiled, Compiler, is_index
from jaxq._src.runtime.jaxprs import variables

# These leave every element as it is, and in its row-major place.
_TRANSPARENT = (
    *("reshape", "squeeze", "broadcast_in_dim", "convert_element_type"),
    *("sharding_constraint", "reshard", "name"),
)


class Residual(NamedTuple):
    """What a matmul's result is added to, where that is its only use."""

    var: Var
    # The transposes between the two, each as its result's shape and its permutation.
    transposes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """A marked matmul."""

    x: Var
    numbers: Var
    y: Var
    is_ragged: bool
    residual: Residual | None

    @property
    def reads(self) -> set[Var]:
        return {self.x, self.numbers, self.residual.var if self.residual else self.x}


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
        reads = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
        local = set(defined)
        inputs = [var for var in reads if var not in local]
        outputs = [var for var in defined if var in wanted]
        steps.append(Step(compiler.compile(inputs, eqns, outputs), inputs, outputs, call, live))
        live = (wanted - local) | set(inputs)
    return steps[::-1]


def count_uses(jaxpr: Any, stacks: Mapping[Any, int]) -> collections.Counter[int]:
    """How many matrices of each stack the calls read, at most, summed over the calls.

    `stacks` has a key for the stack of each input that holds matrices' numbers.
    """
    # How many different numbers of each stack a value can hold.
    bounds = {var: {key: var.aval.size} for var, key in stacks.items()}
    uses: collections.Counter[int] = collections.Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive is marked_p:
            uses.update(bounds.get(eqn.invars[1]))
        elif found := [bounds[var] for var in variables(eqn.invars) if var in bounds]:
            total = sum(map(collections.Counter, found), collections.Counter())
            for var in filter(is_index, eqn.outvars):
                bounds[var] = {key: min(count, var.aval.size) for key, count in total.items()}
    return uses


def _schedule(jaxpr: Any) -> list[tuple[list[JaxprEqn], Call]]:
    """Every call, with the equations to run just before it.

    Code that reads a call's result runs early, to free that. Other code, such as the slicing of
    weights, runs late, since each batch holds its own copy of the results.
    """
    users = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for var in variables(eqn.invars):
            users[var].append(eqn)
    for var in variables(jaxpr.outvars):
        users[var].append(None)

    schedule = []
    known = {*jaxpr.constvars, *jaxpr.invars}
    activations: set[Var] = set()
    pending: list[JaxprEqn] = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is marked_p:
            (x, numbers, _), (y,) = eqn.invars, eqn.outvars
            call = Call(x, numbers, y, eqn.params["is_ragged"], _find_residual(y, users, known))
            results = {var for other in pending for var in other.outvars} & activations
            eqns = _needed(pending, call.reads | results)
            schedule.append((eqns, call))
            done = set(map(id, eqns))
            pending = [other for other in pending if id(other) not in done]
        else:
            pending.append(eqn)
        if eqn.primitive is marked_p or not activations.isdisjoint(variables(eqn.invars)):
            activations.update(eqn.outvars)
        known.update(eqn.outvars)
    return schedule


def _find_residual(y: Any, users: dict[Var, list[Any]], known: set[Var]) -> Residual | None:
    """A `known` value that is added to y before anything else reads it."""
    size = y.aval.size
    transposes: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
    while len(users[y]) == 1 and (eqn := users[y][0]) and eqn.outvars[0].aval.size == size:
        if eqn.primitive.name == "add":
            for other in variables(eqn.invars):
                if other is not y and other in known and other.aval.size == size:
                    return Residual(other, tuple(transposes))
        elif eqn.primitive.name == "transpose":
            transposes.append((eqn.outvars[0].aval.shape, eqn.params["permutation"]))
        elif eqn.primitive.name not in _TRANSPARENT or _reorders(eqn):
            break
        y = eqn.outvars[0]
    return None


def _reorders(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None


def _needed(eqns: list[JaxprEqn], wanted: set[Var]) -> list[JaxprEqn]:
    wanted, needed = set(wanted), []
    for eqn in reversed(eqns):
        if eqn.effects or not wanted.isdisjoint(eqn.outvars):
            needed.append(eqn)
            wanted.update(variables(eqn.invars))
    return needed[::-1]
