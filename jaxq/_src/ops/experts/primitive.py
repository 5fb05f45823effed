"""The expert_mlp primitive: how a mesh splits it, and its rules for JAX's transformations."""

import math
from typing import Any

import jax
from jax.interpreters import ad

from jaxq._src.ops.define import MappedAxis, Op, define_op, to_front
from jaxq._src.ops.experts.lowering import lower_experts
from jaxq._src.ops.experts.operands import Operands, Options, Projection
from jaxq._src.ops.experts.unfused import unfused
from jaxq._src.ops.signature import Result, Signature


def _describe(operands: Operands, options: Options) -> Signature:
    def named(projection: Projection, k: str | None, n: str | None) -> Any:
        bias = jax.tree.map(lambda _: jax.P("experts", n), projection.bias)
        return Projection(projection.qw._leaf_specs("experts", k, n), bias)

    ups, down = operands.ups, operands.down
    tokens = jax.P(*(f"tokens{axis}" for axis in range(operands.x.ndim - 1)), None)
    names = *[tokens] * 3, tuple(named(up, None, "inner") for up in ups), named(down, "inner", None)
    result = Result(tokens, operands.result_shape, options.out_dtype)
    inner = math.gcd(down.qw._blocks[0], *(up.qw._blocks[1] for up in ups))
    return Signature(
        operands, Operands._make(names), (result,), "x", "down.qw.codes", {"inner": inner}
    )


def _batch(
    operands: Operands, mapped: Any, new: MappedAxis, options: Options
) -> tuple[jax.Array, int]:
    if not jax.tree.leaves(mapped.projections):  # The mapped axis joins the tokens.
        x, choices, weights = to_front(operands[:3], mapped[:3], new)
        return expert_mlp_op(Operands(x, choices, weights, *operands[3:]), options), 0
    tree: Any
    leaves, tree = jax.tree.flatten(operands)
    axes = tuple(tree.flatten_up_to(mapped))
    return jax.vmap(lambda *each: unfused(tree.unflatten(each), options), axes)(*leaves), 0


def _jvp(operands: Operands, dots: Any, options: Options) -> tuple[jax.Array, Any]:
    # `ragged_dot` drops the tangents of the frozen matrices.
    tree: Any
    leaves, tree = jax.tree.flatten(operands)
    tangents = enumerate(tree.flatten_up_to(dots))
    moving = {place: dot for place, dot in tangents if not isinstance(dot, ad.Zero)}

    def layer(changed: dict[int, jax.Array]) -> jax.Array:
        return unfused(tree.unflatten(changed.get(*pair) for pair in enumerate(leaves)), options)

    y, y_dot = jax.jvp(layer, ({place: leaves[place] for place in moving},), (moving,))
    return y, y_dot


expert_mlp_op: Op[Operands, Options, jax.Array] = define_op(
    "expert_mlp", _describe, lower_experts, batch=_batch, jvp=_jvp
)
