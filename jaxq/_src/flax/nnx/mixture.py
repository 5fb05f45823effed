"""A whole mixture of experts, from `Experts` layers."""

import functools
from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from jaxq._src.accelerate.kernels import PackedKernel
from jaxq._src.flax.nnx.adapters import find_adapter
from jaxq._src.flax.nnx.experts import Experts
from jaxq._src.flax.nnx.layers import single_kernel
from jaxq._src.ops.experts import api
from jaxq._src.ops.experts.checks import as_routing, check_shapes, one_or_two
from jaxq._src.ops.experts.gating import Gating
from jaxq._src.ops.experts.routing import mix
from jaxq._src.ops.experts.unfused import split_by_tokens
from jaxq._src.runtime.checks import as_float_array
from jaxq._src.runtime.meshes import in_auto_mesh


def expert_mlp(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    gate_up: Experts | Sequence[Experts],
    down: Experts,
    *,
    gate: str = "silu",
    clamp: tuple[float, float] | None = None,
    interleaved: bool = False,
) -> jax.Array:
    """`jaxq.expert_mlp` with layers, which bring their own biases, `activations` and types.

    Layers that are trainable, have adapters, or differ in their types or `activations` are called
    one by one.
    """
    x, gating = as_float_array(x, "x"), Gating.create(gate, clamp, interleaved)
    layers: tuple[Experts, ...] = (*one_or_two(gate_up, "gate_up"), down)
    for layer in layers:
        if not isinstance(layer, Experts):
            raise TypeError(f"gate_up and down must be Experts, got {type(layer).__name__}")
    kernels = [single_kernel(layer, layer.kernel) for layer in layers]
    inputs, biases = zip(*(layer._promoted(x) for layer in layers), strict=True)
    packed = [
        kernel
        for kernel, layer in zip(kernels, layers, strict=True)
        if isinstance(kernel, PackedKernel) and find_adapter(layer) is None
    ]
    kinds = {(own.dtype, k.scheme.activations) for own, k in zip(inputs, kernels, strict=True)}
    if len(packed) == len(layers) and len(kinds) == 1:
        *ups, last = (kernel.matrix for kernel in packed)
        return api.expert_mlp(
            inputs[0],
            choices,
            weights,
            ups if len(ups) == 2 else ups[0],
            last,
            gate=gate,
            clamp=clamp,
            interleaved=interleaved,
            gate_up_bias=biases[:2] if len(ups) == 2 else biases[0],
            down_bias=biases[-1],
            activations=packed[0].activations,
        )

    *up_shapes, down_shape = (kernel.shape for kernel in kernels)
    check_shapes(x.shape, up_shapes, down_shape, gating.interleaved)
    routing = as_routing(x, choices, weights)

    def network(rows: jax.Array, sizes: jax.Array) -> jax.Array:
        return down(gating([layer(rows, sizes) for layer in layers[:-1]]), sizes)

    mixed = functools.partial(mix, network, down_shape[0])
    y = in_auto_mesh(jax.sharding.get_abstract_mesh(), mixed, split_by_tokens(x), x, *routing)
    return y.astype(inputs[-1].dtype)
