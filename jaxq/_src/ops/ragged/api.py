"""`ragged_dot`: checks its arguments and brings them to the form that the primitive takes."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxq._src.array.qarray import QArray, check_qarray
from jaxq._src.array.transform import InputTransform
from jaxq._src.formats.activations import FLOAT, check_activations
from jaxq._src.ops.matmul.api import broadcast_bias, check_contraction, kernel_dtype
from jaxq._src.ops.override import forced_kernel
from jaxq._src.ops.ragged.groups import as_group_sizes, experts_of_rows
from jaxq._src.ops.ragged.lowering import RaggedOperands, RaggedOptions
from jaxq._src.ops.ragged.primitive import ragged_dot_op
from jaxq._src.runtime.checks import as_float_array
from jaxq._src.runtime.meshes import vary_with, with_auto_axes

Value = TypeVar("Value")


def ragged_dot(
    x: ArrayLike | None = None,
    qw: QArray | None = None,
    group_sizes: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    bias: ArrayLike | None = None,
    activations: str | None = None,
    lhs: ArrayLike | None = None,
    rhs: QArray | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot` with packed experts, of which only those that have rows are read.

    The first `group_sizes[0]` rows of `x` are multiplied by the first expert, the next
    `group_sizes[1]` by the second, and so on. Gradients reach `x` and `bias`, and pass straight
    through the quantization of activations. The weights are frozen.

    Args:
        x: floats [M, K], sorted by expert.
        qw: a stack [E, K, N].
        group_sizes: integers [E]. A negative size counts as 0, groups are cut off at row M, and
            rows after the last group give zeros.
        precision: matters only for a float32 `x` that is not quantized, on a GPU. There, anything
            above the default is served by a far slower loop that multiplies in full float32.
        preferred_element_type: the result's float type; by default that of `x`.
        group_offset: must be None, as in JAX.
        out_sharding: how the result is sharded over a mesh's explicit axes.
        bias: floats [E, N], or [N] for all experts. Rows after the last group get none.
        activations: quantize `x` first, as `matmul` does.
        lhs: JAX's name for `x`.
        rhs: JAX's name for `qw`.

    Returns:
        [M, N].
    """
    x, qw = _one_of(x=x, lhs=lhs), _one_of(qw=qw, rhs=rhs)
    if group_sizes is None:
        raise TypeError("ragged_dot() needs group_sizes")
    check_qarray(qw)
    x = as_float_array(x, "x")
    _check_shapes(x, qw)
    sizes = as_group_sizes(group_sizes, qw.shape[0])
    check_activations(activations, qw.codec)
    if bias is not None:
        bias = broadcast_bias(as_float_array(bias, "bias"), qw)
    if group_offset is not None:
        raise NotImplementedError(
            "group_offset must be None, as in jax.lax.ragged_dot; pass only the rows and the "
            "sizes of the experts in qw"
        )
    out_dtype = x.dtype if preferred_element_type is None else preferred_element_type
    out_dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    if not jnp.issubdtype(out_dtype, jnp.floating):
        raise TypeError(f"preferred_element_type must be a floating-point type, got {out_dtype}")
    full_precision = _is_above_default(precision) and x.dtype.itemsize >= 4 and not activations

    x, bias = vary_with((x.astype(kernel_dtype(x.dtype)), bias), (qw, sizes))
    if qw.transform is not None:
        x = with_auto_axes(_transform_rows, jax.typeof(x).sharding.spec, x, qw.transform, sizes)
        qw = dataclasses.replace(qw, transform=None)
    options = RaggedOptions(
        kernel_dtype(out_dtype), forced_kernel(), full_precision, activations=activations or FLOAT
    )
    y = ragged_dot_op(RaggedOperands(x, qw, sizes, bias), options).astype(out_dtype)
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    return y


def _one_of(**arguments: Value | None) -> Value:
    """An argument that has several names."""
    given = [value for value in arguments.values() if value is not None]
    if len(given) != 1:
        raise TypeError(f"ragged_dot() needs exactly one of {' and '.join(arguments)}")
    return given[0]


def _check_shapes(x: jax.Array, qw: QArray) -> None:
    if qw.ndim != 3 or qw.shape[0] == 0:
        raise ValueError(
            f"qw must be a stack [E, K, N] of one or more experts, got shape {qw.shape}; "
            "jaxq.stack joins matrices, and jax.vmap or a scan maps over further axes"
        )
    if x.ndim != 2:
        raise ValueError(
            f"x must have shape [M, K], got {x.shape}; flatten its tokens, or use jax.vmap"
        )
    check_contraction(x.shape, qw)


def _is_above_default(precision: jax.lax.PrecisionLike) -> bool:
    if precision is None or precision is jax.lax.DotAlgorithmPreset.DEFAULT:
        return False
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        of_x, of_weights = map(jax.lax.Precision, pair)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a jax.lax.Precision or its name, or a pair of those, since "
            f"jaxq's kernels choose their own dot algorithm; got {precision!r}"
        ) from None
    return {of_x, of_weights} != {jax.lax.Precision.DEFAULT}


def _transform_rows(x: jax.Array, transform: InputTransform, sizes: jax.Array) -> jax.Array:
    """Puts each row through its own expert's transform."""
    experts = experts_of_rows(sizes, x.shape[0])
    per_row: InputTransform = jax.tree.map(
        lambda leaf: jnp.take(leaf, experts, axis=0, mode="clip"), transform
    )
    return per_row.apply(x[:, None])[:, 0]
