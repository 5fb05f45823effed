"""Compiles runs of equations, once for all that are the same code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.calibrate.inline import CALLS, bind, open_jaxpr, read

Compiled = Callable[..., list[jax.Array]]


class Compiler:
    def __init__(self) -> None:
        self._functions: dict[Hashable, Compiled] = {}

    def compile(self, inputs: list[Var], eqns: list[JaxprEqn], outputs: list[Var]) -> Compiled:
        def segment(*args: jax.Array) -> list[jax.Array]:
            values = dict(zip(inputs, args, strict=True))
            for eqn in eqns:
                values.update(zip(eqn.outvars, bind(eqn, read(values, eqn.invars)), strict=True))
            return read(values, outputs)

        function = jax.jit(segment) if eqns else segment
        return self._functions.setdefault(_describe(inputs, eqns, outputs), function)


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
