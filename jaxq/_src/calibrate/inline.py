"""Brings every marked matmul to the top level of a jaxpr, out of calls, scans and branches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jaxq._src.calibrate.marker import NO_MATRIX, marked_p

# Primitives that only call a jaxpr when nothing is differentiated, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def inline(closed: Any, args: Sequence[Any], taken: jax.Array | None = None) -> list[Any]:
    """Evaluates a jaxpr, under a trace. `taken` says whether the branch around it is."""
    jaxpr, consts = open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    for eqn in jaxpr.eqns:
        results = _inline_equation(eqn, read(values, eqn.invars), taken)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(values, jaxpr.outvars)


def open_jaxpr(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before jax 0.11, only a ClosedJaxpr has any."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def read(values: dict[Var, Any], atoms: Sequence[Var | Literal]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _inline_equation(eqn: JaxprEqn, args: list[Any], taken: jax.Array | None) -> list[Any]:
    name = eqn.primitive.name
    if eqn.primitive is marked_p and taken is not None:
        x, w, numbers = args
        return bind(eqn, [x, w, jnp.where(taken, numbers, NO_MATRIX)])
    if _is_marked(eqn):
        if name in CALLS:
            return inline(eqn.params[CALLS[name]], args, taken)
        if name == "scan" and eqn.params["length"]:
            return _unroll(eqn.params, args, taken)
        if name == "cond":
            return _run_all_branches(eqn.params["branches"], args, taken)
    return bind(eqn, args)


def _is_marked(eqn: JaxprEqn) -> bool:
    inner = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return eqn.primitive is marked_p or any(map(_is_marked, inner))


def _unroll(params: dict[str, Any], args: list[Any], taken: jax.Array | None) -> list[Any]:
    if "ft_in" in params:  # From jax 0.11 on.
        shared, carried, _ = map(len, params["ft_in"].unpack())
    else:
        shared, carried = params["num_consts"], params["num_carry"]
    consts, carry, stacks = args[:shared], args[shared : shared + carried], args[shared + carried :]
    direction = -1 if params["reverse"] else 1
    # A traced counter makes all the steps the same code, which is compiled once.
    step = jax.lax.full((), params["length"] if params["reverse"] else -1, jnp.int32)
    outputs = []
    for _ in range(params["length"]):
        step += direction
        rows = [jax.lax.dynamic_index_in_dim(stack, step, keepdims=False) for stack in stacks]
        results = inline(params["jaxpr"], [*consts, *carry, *rows], taken)
        carry = results[:carried]
        outputs.append(results[carried:])
    return [*carry, *map(jnp.stack, zip(*outputs[::direction], strict=True))]


def _run_all_branches(
    branches: Sequence[Any], args: list[Any], taken: jax.Array | None
) -> list[Any]:
    choice, *operands = args
    results = []
    for index, branch in enumerate(branches):
        chosen = jnp.equal(choice, index)
        results.append(inline(branch, operands, chosen if taken is None else chosen & taken))
    return [jax.lax.select_n(choice, *cases) for cases in zip(*results, strict=True)]
