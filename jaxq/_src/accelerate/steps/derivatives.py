"""`custom_jvp` and `custom_vjp` with weights inside. Their rules are kept, and walked in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxq._src.accelerate.notices import warn_of_floats
from jaxq._src.accelerate.program import Kind
from jaxq._src.accelerate.walk import Outcome, Site
from jaxq._src.runtime.jaxprs import bind, type_of


class _Custom:
    """A call with a rule of its own, as a function of the operands that can be differentiated."""

    def __init__(self, site: Site) -> None:
        scaled = [place for place, view in enumerate(site.views) if view and view.is_scaled]
        site.to_float(scaled, "its scalar factor has no place in the function's derivative")
        adapted = [i for i, v in enumerate(site.views) if v and v.packing and v.packing.has_adapter]
        site.to_float(adapted, "its adapter has no place in the function's derivative")
        self._eqn, self._views, self._walker = site.eqn, site.views, site.scope.walker
        outputs = range(len(site.eqn.outvars))
        self.program, _ = site.enter(site.params["call_jaxpr"], site.views, outputs)
        self._warned = {
            name for use in site.uses if use.kind is Kind.FLOAT for name in use.view.names
        }
        self.places = [
            place
            for place, atom in enumerate(site.inputs)
            if place >= site.params["num_consts"]
            and not site.views[place]
            and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
        ]

    def differentiate(
        self, derivative: Callable[..., Any], operands: Sequence[Any], seeds: Sequence[Any]
    ) -> Any:
        """Runs `derivative(function, primals, seeds)`, with the weights still packed."""

        def with_floats(floats: list[Any], seeds: list[Any]) -> Any:
            def function(*primals: Any) -> list[Any]:
                given = dict(zip(self.places, primals, strict=True))
                return bind(self._eqn, [given.get(place, x) for place, x in enumerate(floats)])

            return derivative(function, [floats[place] for place in self.places], seeds)

        avals = [atom.aval for atom in self._eqn.invars]
        jaxpr, shapes = jax.make_jaxpr(with_floats, return_shape=True)(avals, list(seeds))
        program = self._walker.walk(jaxpr, [*self._views, *[None] * len(seeds)], is_backward=True)
        program = program.with_float_results(range(len(program.results)), "a derivative's rule")
        warn_of_floats(use for use in program.uses if self._warned.isdisjoint(use.view.names))
        return jax.tree.unflatten(jax.tree.structure(shapes), program(*operands, *seeds))


def _custom_jvp(site: Site) -> Outcome:
    custom = _Custom(site)

    def rule(operands: Sequence[Any], tangents: Sequence[Any]) -> Any:
        seeds = [_instantiate(tangents[place], operands[place]) for place in custom.places]
        return custom.differentiate(jax.jvp, operands, seeds)

    function = jax.custom_jvp(custom.program)
    function.defjvp(rule, symbolic_zeros=True)
    return Outcome(function)


def _custom_vjp(site: Site) -> Outcome:
    custom = _Custom(site)
    avals = list(map(type_of, site.eqn.outvars))
    inexact = [place for place, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def pull_back(function: Callable[..., Any], primals: list[Any], seeds: list[Any]) -> Any:
        given = dict(zip(inexact, seeds, strict=True))
        cotangents = [
            given[place] if place in given else np.zeros(aval.shape, jax.dtypes.float0)
            for place, aval in enumerate(avals)
        ]
        return jax.vjp(function, *primals)[1](cotangents)

    def backward(operands: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        found = custom.differentiate(pull_back, operands, [cotangents[place] for place in inexact])
        by_place = dict(zip(custom.places, found, strict=True))
        return tuple(by_place.get(place) for place in range(len(operands)))

    function = jax.custom_vjp(custom.program)
    function.defvjp(lambda *operands: (function(*operands), operands), backward)
    return Outcome(function)


def _instantiate(tangent: Any, primal: Any) -> Any:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


RULES = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
