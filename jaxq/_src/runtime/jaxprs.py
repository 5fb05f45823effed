"""Reads and evaluates jaxprs in the same way on every supported JAX."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

# Primitives that only call a jaxpr when nothing is differentiated, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def open_jaxpr(closed: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before jax 0.11, only a ClosedJaxpr has any."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def per_jaxpr(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Remembers the answer for as long as the jaxpr lives."""
    answers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    @functools.wraps(test)
    def remembering(jaxpr: Any) -> bool:
        if jaxpr not in answers:
            answers[jaxpr] = test(jaxpr)
        return answers[jaxpr]

    return remembering


def searching_for(*names: str) -> Callable[[dict[str, Any]], bool]:
    """Tells from an equation's parameters whether such a primitive is anywhere inside it."""

    def is_inside(params: dict[str, Any]) -> bool:
        return any(map(has_one, jaxprs_in_params(params)))

    @per_jaxpr
    def has_one(jaxpr: Any) -> bool:
        return any(eqn.primitive.name in names or is_inside(eqn.params) for eqn in jaxpr.eqns)

    return is_inside


def read(values: dict[Var, Any], atoms: Sequence[Var | Literal]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def type_of(atom: Var | Literal) -> Any:
    """JAX declares it as an abstract value of any kind, which has no shape."""
    return atom.aval


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:  # From jax 0.11 on.
        shared, carried, _ = map(len, params["ft_in"].unpack())
        return shared, carried
    return params["num_consts"], params["num_carry"]
