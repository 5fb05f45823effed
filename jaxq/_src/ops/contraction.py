"""Shape logic that turns a layer's `dot_general` or einsum into one `matmul`."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxq._src.array.qarray import QArray
from jaxq._src.ops.matmul.api import matmul
from jaxq._src.runtime.meshes import MeshAxes, mesh_axes

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Folding:
    """How a kernel of `shape` becomes matrices [*batch, K, N]. Leading axes stay a stack."""

    shape: tuple[int, ...]
    inputs: Axes  # The contracted axes, which merge into K.
    batch: Axes = ()
    # `shape` with some axes split, as [E * F, D] into [E, F, D]. If given, all axes refer to it.
    split: tuple[int, ...] | None = None
    first_output: int | None = None  # Leads N, so that its shards are runs of channels.

    @property
    def split_shape(self) -> tuple[int, ...]:
        return self.split or self.shape

    @property
    def outputs(self) -> Axes:
        others = _other_axes(len(self.split_shape), self.batch + self.inputs)
        return tuple(sorted(others, key=lambda axis: axis != self.first_output))

    @property
    def is_table(self) -> bool:
        """Whether the kernel is [N, K], as embeddings and Equinox's weights are."""
        return self == Folding(self.shape, (1,)) and len(self.shape) == 2

    def sizes(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.split_shape[axis] for axis in axes)

    @property
    def folded_shape(self) -> tuple[int, ...]:
        """[*batch, K, N]."""
        k, n = math.prod(self.sizes(self.inputs)), math.prod(self.sizes(self.outputs))
        return (*self.sizes(self.batch), k, n)

    def fold(self, kernel: jax.Array) -> jax.Array:
        """[*stack, *shape] -> [*stack, *batch, K, N]."""
        stack = kernel.shape[: -len(self.shape)]
        kernel = kernel.reshape(stack + self.split_shape)
        kernel = jnp.moveaxis(kernel, self._order, range(-len(self._order), 0))
        return kernel.reshape(stack + self.folded_shape)

    def unfold(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `fold`."""
        kernel = matrices.reshape(*matrices.shape[:-2], *self.sizes(self.inputs + self.outputs))
        kernel = jnp.moveaxis(kernel, range(-len(self._order), 0), self._order)
        return kernel.reshape(kernel.shape[: -len(self._order)] + self.shape)

    def fold_spec(self, spec: jax.P, rank: int | None = None) -> jax.P:
        """A PartitionSpec of a kernel with `rank` axes, stack included -> one of its matrices."""
        axes = mesh_axes(spec, rank or len(self.shape))
        stack, own = axes[: -len(self.shape)], self.split_spec(axes[-len(self.shape) :])
        k, n = (sum((own[axis] for axis in merged), ()) for merged in (self.inputs, self.outputs))
        return jax.P(*stack, *(own[axis] for axis in self.batch), k, n)

    def split_spec(self, axes: Sequence[MeshAxes]) -> list[MeshAxes]:
        """The mesh axes of each axis of `shape` go to the first of the axes that it splits into."""
        sizes, found = iter(self.split_shape), []
        for size, names in zip(self.shape, axes, strict=True):
            found.append(names)
            covered = next(sizes)
            while covered < size:
                found.append(())
                covered *= next(sizes)
        return found + [() for _ in sizes]

    @property
    def _order(self) -> Axes:
        """Counted from the end, so that it holds under any stack."""
        order = self.batch + self.inputs + self.outputs
        return tuple(axis - len(order) for axis in order)


def contract(
    x: jax.Array,
    qw: QArray,
    bias: jax.Array | None,
    folding: Folding,
    x_inputs: Axes,
    x_batch: Axes,
    out_dtype: DTypeLike,
    activations: str | None,
) -> jax.Array:
    """`dot_general` of `x` and the kernel folded into `qw`, plus a bias [*batch, *outputs].

    Returns:
        [*batch, *the other axes of x, *outputs].
    """
    features = folding.sizes(folding.inputs)
    in_range = all(-x.ndim <= axis < x.ndim for axis in x_batch + x_inputs)
    if not in_range or tuple(x.shape[axis] for axis in x_inputs) != features:
        raise ValueError(
            f"the input has shape {x.shape}, but this layer, with a kernel of shape "
            f"{folding.shape}, needs sizes {features} on the input's axes {x_inputs}"
        )
    x_inputs, x_batch = (tuple(axis % x.ndim for axis in axes) for axes in (x_inputs, x_batch))
    x_tokens = _other_axes(x.ndim, x_batch + x_inputs)
    tokens = [x.shape[axis] for axis in x_tokens]
    x = x.transpose(x_batch + x_tokens + x_inputs)
    # Where it can, this keeps the tokens' axes apart, so that each may be sharded.
    rows = [math.prod(tokens)] if qw.ndim > 2 else tokens
    x = x.reshape(*x.shape[: len(x_batch)], *rows, qw.shape[-2])
    if bias is not None:
        bias = bias.reshape(*qw.shape[:-2], qw.shape[-1])
    y = matmul(x, qw, bias, activations, out_dtype=out_dtype)
    return y.reshape(*y.shape[: -1 - len(rows)], *tokens, *folding.sizes(folding.outputs))


def einsum_folding(equation: str, shape: tuple[int, ...]) -> Folding | None:
    """The folding under which `einsum(equation, x, kernel)` is a matmul, if there is one."""
    x, kernel, result = terms = _split_equation(equation)
    if "." in kernel or len(kernel) != len(shape) or any(len(set(t)) < len(t) for t in terms):
        return None
    if any(sum(label in term for term in terms) < 2 for label in x + kernel + result):
        return None
    folding = Folding(
        shape,
        inputs=tuple(axis for axis, label in enumerate(kernel) if label not in result),
        batch=tuple(axis for axis, label in enumerate(kernel) if label in x and label in result),
    )
    return folding if folding.inputs and folding.outputs else None


def contract_einsum(
    x: jax.Array,
    qw: QArray,
    bias: jax.Array | None,
    folding: Folding,
    equation: str,
    out_dtype: DTypeLike,
    activations: str | None,
) -> jax.Array:
    """`contract` for an equation of this `folding`. The bias has the result's order of axes."""
    x_term, kernel, result_term = _split_equation(equation)
    ellipsis = [f".{index}" for index in range(x.ndim - len(x_term) + 1)]
    x_labels, result = _expand(x_term, ellipsis), _expand(result_term, ellipsis)
    if len(x_labels) != x.ndim:
        raise ValueError(f"the input has shape {x.shape}, which does not fit {equation!r}")
    batch, inputs, outputs = (
        [kernel[axis] for axis in axes] for axes in (folding.batch, folding.inputs, folding.outputs)
    )
    if bias is not None:
        labels = [label for label in result if label in kernel]
        bias = bias.reshape(folding.sizes(_find(labels, kernel)))
        bias = bias.transpose(_find(batch + outputs, labels))
    x_inputs, x_batch = _find(inputs, x_labels), _find(batch, x_labels)
    y = contract(x, qw, bias, folding, x_inputs, x_batch, out_dtype, activations)
    tokens = [label for label in x_labels if label not in kernel]
    return y.transpose(_find(result, batch + tokens + outputs))


def _split_equation(equation: str) -> tuple[str, str, str]:
    """The terms of the input, the kernel and the result, with "." for an ellipsis."""
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow or operands.count(",") != 1:
        raise ValueError(f"einsum_str must have the form 'input,kernel->result', got {equation!r}")
    x, kernel = operands.split(",")
    return x, kernel, result


def _expand(term: str, ellipsis: list[str]) -> list[str]:
    return [label for letter in term for label in (ellipsis if letter == "." else [letter])]


def _find(labels: Iterable[str], term: Sequence[str]) -> Axes:
    return tuple(term.index(label) for label in labels)


def _other_axes(rank: int, axes: Axes) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)
