"""Opens the small jitted functions of a jaxpr, such as `jax.nn.silu`, which would hide patterns."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxq._src.accelerate.fusion.graph import ARITHMETIC, RELAYOUTS
from jaxq._src.accelerate.steps.arranging import REARRANGEMENTS
from jaxq._src.ops.matmul.primitive import MATMUL
from jaxq._src.runtime.jaxprs import open_jaxpr, per_jaxpr

_PATTERNS = {*ARITHMETIC, *RELAYOUTS, *REARRANGEMENTS, "reduce_sum", "dot_general", MATMUL}
# A larger function, such as a whole layer, is fused within itself, once for all its calls.
_MOST_EQUATIONS = 64


def inline_small_calls(eqns: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for eqn in eqns:
        if _is_plain_call(eqn):
            yield from inline_small_calls(_body(eqn))
        else:
            yield eqn


def _is_plain_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or not _is_small(eqn.params["jaxpr"]):
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    has_options = any(params["donated_invars"]) or params["compiler_options_kvs"]
    is_placed = any(isinstance(one, jax.sharding.Sharding) for one in shardings)
    return not (has_options or is_placed or eqn.ctx.xla_metadata)


@per_jaxpr
def _is_small(closed: Any) -> bool:
    jaxpr, constants = open_jaxpr(closed)
    if constants or len(jaxpr.eqns) > _MOST_EQUATIONS:
        return False
    # Each result must be a variable of its own, since it takes the name of the call's.
    made = {id(var) for eqn in jaxpr.eqns for var in eqn.outvars}
    return len(made & set(map(id, jaxpr.outvars))) == len(jaxpr.outvars) and all(
        eqn.primitive.name in _PATTERNS or _is_plain_call(eqn) for eqn in jaxpr.eqns
    )


def _body(call: JaxprEqn) -> Iterator[JaxprEqn]:
    jaxpr, _ = open_jaxpr(call.params["jaxpr"])
    names = dict(zip([*jaxpr.invars, *jaxpr.outvars], [*call.invars, *call.outvars], strict=True))
    for eqn in jaxpr.eqns:
        invars = [atom if isinstance(atom, Literal) else names[atom] for atom in eqn.invars]
        outvars = [names.setdefault(var, Var(var.aval)) for var in eqn.outvars]
        scope = call.source_info.name_stack + eqn.source_info.name_stack
        source = call.source_info.replace(name_stack=scope)
        yield eqn.replace(invars=invars, outvars=outvars, source_info=source)
