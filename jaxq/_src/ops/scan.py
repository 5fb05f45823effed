"""Lets the CPU's kernels read each layer of a scanned stack where it lies.

A scan hands its body slices, and XLA copies those before a custom call. Only the scan knows where
they came from. So on a CPU, one over packed weights is lowered as a scan over their index, whose
handlers get the whole stack. All other scans are left to JAX.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives
from jax.interpreters import mlir

from jaxq._src.ops.experts.lowering import lower_experts
from jaxq._src.ops.experts.primitive import expert_mlp_op
from jaxq._src.ops.fused.lowering import lower_fused
from jaxq._src.ops.fused.primitive import fused_primitive
from jaxq._src.ops.handlers import Slice, Slices, reading_in_place
from jaxq._src.ops.matmul.lowering import lower_matmul
from jaxq._src.ops.matmul.primitive import MATMUL
from jaxq._src.ops.ragged.primitive import lower_shard, ragged_dot_op
from jaxq._src.ops.signature import Shard
from jaxq._src.runtime import compat
from jaxq._src.runtime.jaxprs import CALLS, bind, open_jaxpr, read, scan_counts, searching_for

_ONE_CPU = Shard("cpu", {}, ())
# Each takes a primitive's operands and options.
_LOWERINGS: dict[str, Callable[[Any, Any], Any]] = {
    MATMUL: functools.partial(lower_matmul, "cpu"),
    ragged_dot_op.primitive.name: functools.partial(lower_shard, shard=_ONE_CPU),
    expert_mlp_op.primitive.name: functools.partial(lower_experts, shard=_ONE_CPU),
    fused_primitive.name: functools.partial(lower_fused, "cpu", 1),
}
_KEEP_THE_BYTES = ("reshape", "squeeze", "name", "stop_gradient")

_multiplies = searching_for(*_LOWERINGS)
_lower_as_jax_does = compat.common_lowering(primitives.scan_p)


def _lower(context: Any, *values: Any, **params: Any) -> Any:
    if not (_multiplies(params) and _is_over_codes(context, params)):
        return _lower_as_jax_does(context, *values, **params)
    return mlir.lower_fun(lambda *args: _scan_by_index(params, args, {}))(context, *values)


def _is_over_codes(context: Any, params: dict[str, Any]) -> bool:
    """On one device, and with nothing that evaluating its body again could disturb."""
    stacks = context.avals_in[sum(scan_counts(params)) :]
    return (
        any(jnp.issubdtype(stack.dtype, jnp.unsignedinteger) for stack in stacks)
        and _is_plain(params)
        and compat.device_count(context) == 1
        and all(stack.sharding.mesh.empty for stack in stacks)
    )


def _is_plain(params: dict[str, Any]) -> bool:
    length = params["length"]
    return isinstance(length, int) and length > 0 and not params["jaxpr"].effects


def _scan_by_index(params: dict[str, Any], args: Sequence[Any], slices: Slices) -> list[Any]:
    shared, carried = scan_counts(params)
    length = params["length"]

    def step(carry: list[Any], index: jax.Array) -> tuple[list[Any], list[Any]]:
        known, xs = dict(slices), []
        indices: dict[int, jax.Array] = {}  # A call has one, so slices of one loop must share it.
        for stack in args[shared + carried :]:
            # XLA drops this if only handlers use it.
            x = lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
            if outer := slices.get(id(stack)):
                flat = indices.setdefault(id(outer.at), outer.at * length + index)
                known[id(x)] = Slice(x, outer.stack, outer.layers * length, flat)
            else:
                known[id(x)] = Slice(x, stack, length, index)
            xs.append(x)
        outputs = _evaluate(params["jaxpr"], [*args[:shared], *carry, *xs], known)
        return outputs[:carried], outputs[carried:]

    steps, options = lax.iota(jnp.int32, length), {k: params[k] for k in ("reverse", "unroll")}
    carry, ys = lax.scan(step, list(args[shared : shared + carried]), steps, **options)
    return [*carry, *ys]


def _evaluate(closed: Any, args: Sequence[Any], slices: Slices) -> list[Any]:
    jaxpr, constants = open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
    for eqn in jaxpr.eqns:
        operands = read(values, eqn.invars)
        has_slices = any(id(operand) in slices for operand in operands)
        results = _follow(eqn, operands, slices) if has_slices else bind(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(values, jaxpr.outvars)


def _follow(eqn: JaxprEqn, operands: Sequence[Any], slices: Slices) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name in _LOWERINGS:
        with reading_in_place(slices):
            call = params["tree"].unflatten(map(jnp.asarray, operands)), params["options"]
            return jax.tree.leaves(_LOWERINGS[name](*call))
    # What a gradient computes again must stay behind its barrier.
    if name in CALLS and not params.get("differentiated"):
        return _evaluate(params[CALLS[name]], operands, slices)
    if name == "scan" and _multiplies(params) and _is_plain(params):
        return _scan_by_index(params, operands, slices)
    results = bind(eqn, operands)
    source = slices.get(id(operands[0]))
    transposes = name == "reshape" and params["dimensions"] is not None
    if source and name in _KEEP_THE_BYTES and not transposes:
        slices[id(results[0])] = source._replace(value=results[0])
    return results


mlir.register_lowering(primitives.scan_p, _lower, platform="cpu")
