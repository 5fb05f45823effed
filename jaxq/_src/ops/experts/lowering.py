"""What one device's share of a layer of experts becomes: one call on CUDA, or else ragged dots."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxq._src.formats.activations import FLOAT
from jaxq._src.ops.experts.operands import Operands, Options, Projection
from jaxq._src.ops.experts.routing import mix
from jaxq._src.ops.handlers import call, or_empty
from jaxq._src.ops.matmul.plan import plan_matmul, rounds_in_jax
from jaxq._src.ops.ragged.lowering import RaggedOperands, RaggedOptions
from jaxq._src.ops.ragged.primitive import lower_shard
from jaxq._src.ops.signature import Shard
from jaxq._src.runtime import native
from jaxq._src.runtime.meshes import MeshAxes

# The limits of cc/ffi/experts.cc.
_MOST_EXPERTS, _MOST_CHOICES, _MOST_INPUTS, _WIDTH_STEP = 4096, 256, 2**20, 8


def lower_experts(operands: Operands, options: Options, shard: Shard) -> jax.Array:
    out_dtype = options.out_dtype
    if 0 in operands.choices.shape:
        return jnp.zeros(operands.result_shape, out_dtype)
    if by_expert := shard.split.get("experts"):
        # Other devices' experts are then out of range, and add nothing here.
        first = jax.lax.axis_index(by_expert) * operands.down.qw.shape[0]
        operands = operands._replace(choices=operands.choices - first)
        options = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
    inner = shard.split.get("inner", ())
    if shard.platform == "cuda" and not inner and _is_one_call(operands, options):
        y = _call_handler(operands, options)
    else:
        y = _by_ragged_dots(shard.platform, operands, options, inner)
    return (jax.lax.psum(y, by_expert) if by_expert else y).astype(out_dtype)


def _is_one_call(operands: Operands, options: Options) -> bool:
    def suits(projection: Projection) -> bool:
        experts, k, n = projection.qw.shape
        return (
            isinstance(experts, int)  # It may be symbolic, and so may `top`.
            and experts <= _MOST_EXPERTS
            and k <= _MOST_INPUTS
            and k % _WIDTH_STEP == n % _WIDTH_STEP == 0
            and not rounds_in_jax("cuda", projection.qw, activations, options.kernel)
        )

    top, activations = operands.choices.shape[-1], options.activations or FLOAT
    return (
        options.kernel != "dequantize"
        and isinstance(top, int)
        and top <= _MOST_CHOICES
        and all(map(suits, operands.projections))
        and native.usable("cuda")
    )


def _call_handler(operands: Operands, options: Options) -> jax.Array:
    tokens, gating = math.prod(operands.x.shape[:-1]), options.gating
    arrays = [array.reshape(tokens, array.shape[-1]) for array in operands[:3]]
    schemes: dict[str, Any] = {}
    for index, (qw, bias) in enumerate(operands.projections):
        arrays += [*qw._handler_operands(), or_empty(bias, jnp.float32)]
        schemes |= {f"format{index}": qw.format, f"group_size{index}": np.int64(qw.group_size)}
    slope, limit = gating.clamp or (1, 0)
    (y,) = call(
        "expert_mlp",
        [jax.ShapeDtypeStruct((tokens, operands.result_shape[-1]), options.out_dtype)],
        *arrays,
        workspace_bytes=_workspace_bytes(operands, options),
        **schemes,
        activations=options.activations or FLOAT,
        kernel=options.kernel,
        gate=gating.gate,
        slope=np.float32(slope),
        limit=np.float32(limit),
        interleaved=gating.interleaved,
    )
    return y.reshape(operands.result_shape)


def _workspace_bytes(operands: Operands, options: Options) -> int:
    x, rows = operands.x, math.prod(operands.choices.shape)
    experts, inner, n = operands.down.qw.shape
    per_row, besides = native.module("cpu").plan_expert_mlp(
        experts=experts, k=x.shape[-1], inner=inner, n=n, element_bytes=x.dtype.itemsize
    )
    of_matmuls = 0  # They take turns with it.
    for qw, _ in operands.projections:
        activations = options.activations or FLOAT
        plan = plan_matmul("cuda", rows, x.dtype, qw, activations, options.kernel, ragged=True)
        of_matmuls = jax.core.max_dim(of_matmuls, plan.workspace_bytes)
    return int(per_row) * rows + int(besides) + of_matmuls


def _by_ragged_dots(
    platform: str, operands: Operands, options: Options, inner: MeshAxes
) -> jax.Array:
    """The devices along `inner` each hold a part of the channels of `ups`, and of down's inputs."""
    x, choices, weights, ups, down = operands
    ragged = RaggedOptions(x.dtype, options.kernel, False, activations=options.activations or FLOAT)

    def network(rows: jax.Array, sizes: jax.Array) -> jax.Array:
        def project(rows: jax.Array, by: Projection, k: MeshAxes = ()) -> jax.Array:
            shard = Shard(platform, {"k": k} if k else {}, k)
            return lower_shard(RaggedOperands(rows, by.qw, sizes, by.bias), ragged, shard)

        products = [project(rows, up) for up in ups]
        if not inner or len(ups) == 2 or options.gating.interleaved:
            return project(options.gating(products), down, inner)
        # Side by side, a channel of the gate and its partner lie on different devices.
        hidden = options.gating([jax.lax.all_gather(products[0], inner, axis=1, tiled=True)])
        held = down.qw.shape[1]
        own = jax.lax.dynamic_slice_in_dim(hidden, jax.lax.axis_index(inner) * held, held, axis=1)
        return project(own, down, inner)

    return mix(network, down.qw.shape[0], x, choices, weights)
