"""Compiles runs of equations, once for all that are the same code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.runtime.jaxprs import CALLS, bind, open_jaxpr, read, variables

Arrays = list[jax.Array]
# From the inputs, and the decisions to follow if any, to the outputs and the decisions made.
Compiled = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]

_INDICES = (np.dtype(np.int32), np.dtype(np.int64))


class Compiler:
    def __init__(self) -> None:
        self._functions: dict[Hashable, Compiled] = {}

    def compile(self, inputs: list[Var], eqns: list[JaxprEqn], outputs: list[Var]) -> Compiled:
        decisions = [var for eqn in eqns for var in _decisions(eqn)]

        def segment(args: Arrays, decided: Arrays) -> tuple[Arrays, Arrays]:
            values = dict(zip([*inputs, *decisions], [*args, *decided], strict=False))
            for eqn in eqns:
                results = bind(eqn, read(values, eqn.invars))
                for var, result in zip(eqn.outvars, results, strict=True):
                    values.setdefault(var, result)
            return read(values, outputs), read(values, decisions)

        function = jax.jit(segment) if eqns else segment
        return self._functions.setdefault(_describe(inputs, eqns, outputs), function)


def _decisions(eqn: JaxprEqn) -> list[Any]:
    """The indices that it finds from other things than indices, as `top_k` and `argsort` do."""
    if all(map(is_index, variables(eqn.invars))):
        return []
    return list(filter(is_index, eqn.outvars))


def is_index(var: Any) -> bool:
    return getattr(var.aval, "dtype", None) in _INDICES


def _describe(
    inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: Sequence[Var | Literal]
) -> Hashable:
    """Equal for two pieces of code only if they compute the same."""
    defined = [*inputs, *(var for eqn in eqns for var in eqn.outvars)]
    places = {var: place for place, var in enumerate(defined)}

    def name(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, id(atom.val) if np.ndim(atom.val) else np.asarray(atom.val).tobytes()
        return places[atom]

    def describe_equation(eqn: JaxprEqn) -> Hashable:
        # A call's other parameters are rules for derivatives, which are new with every trace.
        call = CALLS.get(eqn.primitive.name)
        params = eqn.params[call] if call else tuple(eqn.params.items())
        return eqn.primitive, tuple(map(name, eqn.invars)), _describe_parameter(params)

    types = tuple(var.aval for var in defined)
    return types, tuple(map(describe_equation, eqns)), tuple(map(name, outputs))


def _describe_parameter(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        jaxpr, consts = open_jaxpr(value)
        code = _describe([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        return code, tuple(map(id, consts))
    if isinstance(value, tuple | list):
        return tuple(map(_describe_parameter, value))
    return value if isinstance(value, Hashable) else id(value)
