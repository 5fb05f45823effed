"""Chooses how a layer's experts run when nothing is differentiated or calibrated."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.array.qarray import QArray
from jaxq._src.lm.model.config import Config
from jaxq._src.lm.model.experts import RunExperts, blockwise_ragged_dot, by_ragged_dots, up_roles
from jaxq._src.lm.model.layout import Weights
from jaxq._src.lm.model.placement import weight_shards
from jaxq._src.ops.experts.api import expert_mlp

# `expert_mlp`'s names for a config's activations.
_GATES = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_GATES |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh")


def fastest_experts(config: Config, w: Weights, mesh: Mesh | None) -> RunExperts | None:
    """None leaves them to `accelerate`, as ragged dots."""
    experts, roles = config.experts, (*up_roles(w), "experts_down")
    assert experts is not None
    if mesh is None and all(isinstance(w[role], jax.Array) for role in roles):
        return functools.partial(by_ragged_dots, config, blockwise_ragged_dot)
    stacks = [stack for role in roles if (stack := _as_stack(w[role])) is not None]
    gate = "silu" if experts.swiglu else _GATES.get(config.activation)
    # Unless they are split by expert, matrices may lie in ways that `expert_mlp` would gather.
    if len(stacks) < len(roles) or gate is None or experts.total % weight_shards(mesh):
        return None
    *ups, down = stacks
    *up_biases, down_bias = (w.get(f"{role}_bias") for role in roles)
    is_one = len(ups) == 1

    # It holds the packed weights itself, since `accelerate` gives the decoder floats for them.
    def run(_: Weights, tokens: jax.Array, chosen: jax.Array, shares: jax.Array) -> jax.Array:
        return expert_mlp(
            tokens,
            chosen,
            shares,
            ups[0] if is_one else ups,
            down,
            gate=gate,
            clamp=experts.swiglu,
            interleaved=is_one and config.architecture.has_gpt_oss_experts,
            gate_up_bias=up_biases[0] if is_one else up_biases,
            down_bias=down_bias,
        )

    return run


def _as_stack(weight: Any) -> QArray | None:
    """The matrices [E, K, N], if they are packed just so and have no adapter."""
    if not isinstance(weight, PackedKernel):
        return weight if isinstance(weight, QArray) else None
    folding = weight.folding
    is_plain = folding.split is None and folding.inputs == (len(folding.shape) - 2,)
    return weight.matrix if is_plain and weight.matrix.shape == weight.shape else None
