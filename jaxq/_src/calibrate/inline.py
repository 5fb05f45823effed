"""Brings every marked matmul to the top level of a jaxpr, out of calls, scans and branches."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxq._src.calibrate.marker import NO_MATRIX, marked_p
from jaxq._src.runtime.jaxprs import CALLS, bind, open_jaxpr, read, scan_counts

# These are done once for the same operands, so that layers with one input are seen to have it.
_ARRANGING = ("reshape", "transpose", "convert_element_type", "slice", "squeeze")


class Inliner:
    """Evaluates jaxprs, under one trace."""

    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[Any, list[Any]]] = {}

    def run(self, closed: Any, args: Sequence[Any], taken: jax.Array | None = None) -> list[Any]:
        """`taken` says whether the branch around the jaxpr is."""
        jaxpr, consts = open_jaxpr(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for eqn in jaxpr.eqns:
            results = self._run_equation(eqn, read(values, eqn.invars), taken)
            values.update(zip(eqn.outvars, results, strict=True))
        return read(values, jaxpr.outvars)

    def _run_equation(self, eqn: JaxprEqn, args: list[Any], taken: jax.Array | None) -> list[Any]:
        name = eqn.primitive.name
        if eqn.primitive is marked_p:
            x, numbers, floats = args
            with eqn.ctx.manager:
                reached = numbers if taken is None else jnp.where(taken, numbers, NO_MATRIX)
            # Slices of a fused matrix, such as q, k and v, are one product.
            return self._bind_once(eqn, [x, reached, floats], (x, numbers, taken))
        if name in _ARRANGING:
            return self._bind_once(eqn, args, args)
        # Even one without a matmul: it may hide a choice of experts, or hold weights that it drops.
        if name in CALLS:
            return self.run(eqn.params[CALLS[name]], args, taken)
        if name == "scan" and eqn.params["length"] and _is_marked(eqn):
            return self._unroll(eqn.params, args, taken)
        if name == "cond" and _is_marked(eqn):
            return self._run_all_branches(eqn.params["branches"], args, taken)
        return bind(eqn, args)

    def _bind_once(self, eqn: JaxprEqn, args: list[Any], deciding: Sequence[Any]) -> list[Any]:
        key = eqn.primitive, *eqn.params.items(), eqn.outvars[0].aval, *map(id, deciding)
        if key not in self._done:
            self._done[key] = deciding, bind(eqn, args)  # Holding them keeps their ids unique.
        return self._done[key][1]

    def _unroll(self, params: dict[str, Any], args: list[Any], taken: Any) -> list[Any]:
        shared, carried = scan_counts(params)
        consts, carry = args[:shared], args[shared : shared + carried]
        stacks, direction = args[shared + carried :], -1 if params["reverse"] else 1
        # A traced counter makes all the steps the same code, which is compiled once.
        step = jax.lax.full((), params["length"] if params["reverse"] else -1, jnp.int32)
        outputs = []
        for _ in range(params["length"]):
            step += direction
            rows = [jax.lax.dynamic_index_in_dim(stack, step, keepdims=False) for stack in stacks]
            results = self.run(params["jaxpr"], [*consts, *carry, *rows], taken)
            carry = results[:carried]
            outputs.append(results[carried:])
        return [*carry, *map(jnp.stack, zip(*outputs[::direction], strict=True))]

    def _run_all_branches(self, branches: Sequence[Any], args: list[Any], taken: Any) -> list[Any]:
        choice, *operands = args
        results = []
        for index, branch in enumerate(branches):
            chosen = jnp.equal(choice, index)
            results.append(self.run(branch, operands, chosen if taken is None else chosen & taken))
        return [jax.lax.select_n(choice, *cases) for cases in zip(*results, strict=True)]


def _is_marked(eqn: JaxprEqn) -> bool:
    inner = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return eqn.primitive is marked_p or any(map(_is_marked, inner))
