"""`expert_mlp`: checks its arguments and brings them to the form that the primitive takes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.formats.activations import check_activations
from jaxq._src.formats.layout import TileFormat
from jaxq._src.ops.experts.checks import as_routing, check_shapes, one_or_two
from jaxq._src.ops.experts.gating import Gating
from jaxq._src.ops.experts.operands import Operands, Options, Projection
from jaxq._src.ops.experts.primitive import expert_mlp_op
from jaxq._src.ops.experts.unfused import unfused
from jaxq._src.ops.matmul.api import broadcast_bias, kernel_dtype
from jaxq._src.ops.override import forced_kernel
from jaxq._src.runtime.checks import as_float_array
from jaxq._src.runtime.meshes import vary_with


def expert_mlp(
    x: ArrayLike,
    choices: ArrayLike,
    weights: ArrayLike,
    gate_up: QArray | Sequence[QArray],
    down: QArray,
    *,
    gate: str = "silu",
    clamp: tuple[float, float] | None = None,
    interleaved: bool = False,
    gate_up_bias: ArrayLike | Sequence[ArrayLike | None] | None = None,
    down_bias: ArrayLike | None = None,
    activations: str | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """A mixture of experts: each token's weighted sum of its chosen experts' gated MLPs.

    Expert e gives `(gate(x @ gate_matrix[e]) * (x @ up_matrix[e])) @ down[e]`. Only the chosen
    experts are read. Gradients reach `x`, `weights` and the biases; the matrices are frozen.

    Args:
        x: floats [..., K]. What passes between the matrices has its type.
        choices: integers [..., top], each token's experts. One outside [0, E) adds nothing.
        weights: floats [..., top], by which the experts' results are multiplied.
        gate_up: a stack [E, K, 2 * H], with the gate's channels first; or a pair (gate, up) of
            stacks [E, K, H].
        down: a stack [E, H, N]. Each matrix may have a format of its own.
        gate: "silu", "gelu" or "gelu_tanh".
        clamp: gpt-oss's (slope, limit). The gate's product a is then at most `limit`, up's product
            b is within it, and they give `a * sigmoid(slope * a) * (b + 1)`.
        interleaved: whether the gate has the even channels of `gate_up`, and up the odd ones.
        gate_up_bias: floats [E, 2 * H], or a pair of [E, H] for a pair of stacks.
        down_bias: floats [E, N].
        activations: quantize the input of each matrix first, as `matmul` does.
        out_dtype: the result's float type; by default that of `x`.

    Returns:
        [..., N].
    """
    x, gating = as_float_array(x, "x"), Gating.create(gate, clamp, interleaved)
    matrices = one_or_two(gate_up, "gate_up")
    for name, qw in (*(("gate_up", qw) for qw in matrices), ("down", down)):
        check_qarray(qw, name)
        check_activations(activations, qw.codec)
    check_shapes(x.shape, [qw.shape for qw in matrices], down.shape, gating.interleaved)
    choices, weights = as_routing(x, choices, weights)
    biases = one_or_two(gate_up_bias, "gate_up_bias")
    if gate_up_bias is None:
        biases *= len(matrices)
    elif len(biases) != len(matrices):
        raise ValueError("gate_up_bias must be a pair (gate, up) if gate_up is, and only then")
    out_dtype = jax.dtypes.canonicalize_dtype(x.dtype if out_dtype is None else out_dtype)
    if not jnp.issubdtype(out_dtype, jnp.floating):
        raise TypeError(f"out_dtype must be a floating-point type, got {out_dtype}")

    x, weights = (array.astype(kernel_dtype(array.dtype)) for array in (x, weights))
    ups = tuple(_with_bias(*pair, "gate_up_bias") for pair in zip(matrices, biases, strict=True))
    last = _with_bias(down, down_bias, "down_bias")
    x, choices, weights = vary_with((x, choices, weights), (ups, last))
    operands = Operands(x, choices, weights, ups, last)
    options = Options(gating, kernel_dtype(out_dtype), forced_kernel(), activations)
    is_plain = all(
        qw.transform is None and isinstance(qw.codec, TileFormat) for qw in (*matrices, down)
    )
    return (expert_mlp_op if is_plain else unfused)(operands, options).astype(out_dtype)


def _with_bias(qw: QArray, bias: ArrayLike | None, name: str) -> Projection:
    return Projection(
        qw, None if bias is None else broadcast_bias(as_float_array(bias, name), qw, name)
    )
