"""What the layers compute, from a kernel that is packed or trainable."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq._src.accelerate.adapters import Adapter
from jaxq._src.accelerate.kernels import Kernel, PackedKernel, TrainableKernel
from jaxq._src.array.codes import dequantize_channels
from jaxq._src.array.rescaled import Rescaled
from jaxq._src.ops.contraction import Axes, Folding, contract, contract_einsum
from jaxq._src.quantize.fake import fake_quantize_activations
from jaxq._src.runtime.meshes import with_auto_axes


class Operands(NamedTuple):
    x: jax.Array
    kernel: Kernel
    bias: jax.Array | None
    out_dtype: DTypeLike
    precision: jax.lax.PrecisionLike  # Only for the products of floats.
    adapter: Adapter | None
    out_sharding: Any = None  # What a float product over a sharded K needs in an Explicit mesh.


def gather_operands(
    layer: Any,
    promote: Callable[..., Any],
    x: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None = None,
    adapter: Adapter | None = None,
) -> Operands:
    """Promotes dtypes as the float `layer` would, given `promote(arrays, dtype=...)`."""
    x, _, bias = promote((x, jnp.zeros((), kernel.dtype), bias), dtype=layer.dtype)
    preferred = getattr(layer, "preferred_element_type", None)
    dtype = x.dtype if preferred is None else preferred
    dtype = dtype if bias is None else jnp.promote_types(dtype, bias.dtype)
    return Operands(x, kernel, bias, dtype, getattr(layer, "precision", None), adapter)


def dense(operands: Operands, axes: Axes = (-1,)) -> jax.Array:
    """Contracts `axes` of x, whose leading axes pair with the kernel's batch axes."""
    x, kernel, bias, dtype, _, adapter, _ = operands
    folding = kernel.folding
    # Flax pairs the kernel's axes with the input's in ascending order, however they are listed.
    axes = tuple(sorted(axes, key=lambda axis: axis + x.ndim if axis < 0 else axis))
    if isinstance(kernel, TrainableKernel):
        return _rounded_einsum(operands, kernel, _as_equation(x, axes, folding))
    y = contract(x, kernel.matrix, bias, folding, axes, folding.batch, dtype, kernel.activations)
    return y if adapter is None else _adapt(y, operands, adapter, _as_equation(x, axes, folding))


def einsum(operands: Operands, equation: str) -> jax.Array:
    """For an equation that has the kernel's folding."""
    x, kernel, bias, dtype, _, adapter, _ = operands
    equation = equation.replace(" ", "")
    if isinstance(kernel, TrainableKernel):
        return _rounded_einsum(operands, kernel, equation)
    y = contract_einsum(x, kernel.matrix, bias, kernel.folding, equation, dtype, kernel.activations)
    return y if adapter is None else _adapt(y, operands, adapter, equation)


def look_up(
    table: Kernel, ids: jax.Array, dtype: DTypeLike | None, adapter: Adapter | None = None
) -> jax.Array:
    """As in Flax's Embed: negative ids count from the end, and ids out of range give NaN."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"Input type must be an integer or unsigned integer: {ids.dtype}")
    rows: jax.Array = _look_up(table, ids, adapter)
    return rows.astype(dtype or table.dtype)


@jax.jit
def _look_up(table: Kernel, ids: jax.Array, adapter: Adapter | None) -> jax.Array:
    count = table.shape[0]
    if count == 1:  # Flax ignores the ids.
        ids = jnp.zeros_like(ids)
    if ids.dtype.itemsize < 4:
        ids = ids.astype(jnp.int32)
    ids = jnp.where(ids < 0, ids + count, ids)
    spec = jax.typeof(ids).sharding.spec
    if isinstance(table, PackedKernel) and isinstance(rescaled := table.matrix, Rescaled):
        rows = rescaled.rows(ids)
    elif isinstance(table, PackedKernel):
        rows = dequantize_channels(table.matrix, ids)
    else:
        rows = with_auto_axes(_take_rows, spec, table.dequantize(), ids)
    if adapter is not None:
        rows += adapter.scale * with_auto_axes(_take_rows, spec, adapter.b.T, ids) @ adapter.a.T
    in_range = (ids >= 0) & (ids < count)
    return jnp.where(in_range[..., None], rows, jnp.nan)


def _take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def _rounded_einsum(operands: Operands, kernel: TrainableKernel, equation: str) -> jax.Array:
    x, folding, scheme = operands.x, kernel.folding, kernel.scheme
    x_term, kernel_term, result = _terms(equation)
    if scheme.activations is not None:
        axes = [_find_axis(x_term, kernel_term[axis]) for axis in folding.inputs]
        last = range(-len(axes), 0)
        moved = jnp.moveaxis(x, axes, last)
        rows = jax.lax.collapse(moved, moved.ndim - len(axes))
        rows = fake_quantize_activations(rows, scheme.activations, scheme.group_size)
        x = jnp.moveaxis(rows.reshape(moved.shape), last, axes)
    weights = kernel.dequantize().astype(x.dtype)
    y = jnp.einsum(
        equation,
        x,
        weights,
        precision=operands.precision,
        preferred_element_type=jnp.float32,
        out_sharding=operands.out_sharding,
    )
    if operands.bias is not None:
        shape = [1] * y.ndim
        for label, size in zip(kernel_term, folding.shape, strict=True):
            if label in result:
                shape[_find_axis(result, label)] = size
        y += operands.bias.astype(jnp.float32).reshape(shape)
    return y.astype(operands.out_dtype)


def _adapt(y: jax.Array, operands: Operands, adapter: Adapter, equation: str) -> jax.Array:
    x, folding = operands.x, operands.kernel.folding
    x_term, kernel_term, result = _terms(equation)
    batch, inputs, outputs = (
        "".join(kernel_term[axis] for axis in axes)
        for axes in (folding.batch, folding.inputs, folding.outputs)
    )
    rank = next(letter for letter in string.ascii_letters if letter not in equation)
    a = adapter.a.reshape(*folding.sizes(folding.batch + folding.inputs), -1)
    b = adapter.b.reshape(*folding.sizes(folding.batch), -1, *folding.sizes(folding.outputs))
    update = jnp.einsum(
        f"{x_term},{batch}{inputs}{rank},{batch}{rank}{outputs}->{result}",
        x,
        a.astype(x.dtype),
        (adapter.scale * b).astype(x.dtype),
        optimize=[(0, 1), (0, 1)],  # Never `a @ b`, which is as large as the float kernel.
        precision=operands.precision,
    )
    return y + update.astype(y.dtype)


def _as_equation(x: jax.Array, axes: Axes, folding: Folding) -> str:
    kernel = string.ascii_uppercase[: len(folding.shape)]
    labels = list(string.ascii_lowercase[: x.ndim])
    for x_axis, axis in zip(folding.batch + axes, folding.batch + folding.inputs, strict=True):
        if not -x.ndim <= x_axis < x.ndim or x.shape[x_axis] != folding.shape[axis]:
            raise ValueError(
                f"the input has shape {x.shape}, but this layer, with a kernel of shape "
                f"{folding.shape}, needs size {folding.shape[axis]} on the input's axis {x_axis}"
            )
        labels[x_axis] = kernel[axis]
    batch, outputs = ([kernel[axis] for axis in part] for part in (folding.batch, folding.outputs))
    result = batch + [label for label in labels if label not in kernel] + outputs
    return f"{''.join(labels)},{kernel}->{''.join(result)}"


def _terms(equation: str) -> list[str]:
    return equation.replace("->", ",").split(",")


def _find_axis(term: str, label: str) -> int:
    """Counted from the end where the label follows an ellipsis."""
    index = term.index(label)
    return index - len(term) if "." in term[:index] else index
