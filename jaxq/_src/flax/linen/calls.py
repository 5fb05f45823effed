"""Runs Flax's own layers from a packed or trainable kernel, in a model that was not edited."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from flax import linen as nn
from flax.core import meta
from flax.linen.dtypes import promote_dtype

from jaxq._src.accelerate.adapters import Adapted, Adapter
from jaxq._src.accelerate.kernels import Kernel
from jaxq._src.flax import apply
from jaxq._src.flax.linen.boxes import unbox
from jaxq._src.ops.contraction import Axes, Folding, einsum_folding

Model = TypeVar("Model", bound=nn.Module)

KINDS = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Embed)


def stored_kernel(layer: nn.Module) -> Any:
    """None if it is not initialized yet."""
    name = "embedding" if isinstance(layer, nn.Embed) else "kernel"
    return None if layer.scope is None else unbox(layer.get_variable("params", name))


def find_folding(layer: Any, inputs: Any = None, einsum_str: str | None = None) -> Folding | None:
    """For a call with these arguments. None if it is not a matmul."""
    if isinstance(layer, nn.Embed):
        return Folding((layer.num_embeddings, layer.features), inputs=(1,))
    if isinstance(layer, nn.Einsum):
        return einsum_folding(_equation(layer, einsum_str), tuple(layer.shape))
    batch = range(len(_as_tuple(getattr(layer, "batch_dims", ()))))
    axes = sorted(axis + inputs.ndim if axis < 0 else axis for axis in _input_axes(layer))
    sizes = tuple(inputs.shape[axis] for axis in (*batch, *axes))
    contracted = tuple(range(len(batch), len(sizes)))
    return Folding(sizes + _as_tuple(layer.features), contracted, tuple(batch))


def call_layer(
    layer: Any, stored: Kernel | Adapted, inputs: Any, einsum_str: str | None = None
) -> jax.Array:
    """`__call__` of one of the KINDS."""
    kernel, adapter = _take_apart(stored)
    _check_kernel(layer, kernel, find_folding(layer, inputs, einsum_str))
    if isinstance(layer, nn.Embed):
        return apply.look_up(kernel, inputs, layer.dtype, adapter)
    bias = meta.unbox(layer.get_variable("params", "bias")) if layer.use_bias else None
    if layer.use_bias and bias is None:
        raise ValueError(f"layer {'/'.join(layer.path)!r} has use_bias=True, but no bias in params")
    operands = apply.gather_operands(layer, _promote, inputs, kernel, bias, adapter)
    if isinstance(layer, nn.Einsum):
        return apply.einsum(operands, _equation(layer, einsum_str))
    return apply.dense(operands, _input_axes(layer))


def with_quantized_layers(model: Model) -> Model:
    """A copy of `model`, of a subclass whose methods accept jaxq's kernels among the params."""
    copy: Model = _build(type(model), _fields(model))
    return copy


def _fields(model: nn.Module) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(model) if field.init]
    return {name: getattr(model, name) for name in names if name != "parent"}


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    return _intercepting_class(cls)(**fields)


@functools.cache
def _intercepting_class(cls: Any) -> Any:
    if vars(cls).get("__module__") == __name__:
        return cls

    def reduce(model: Any) -> tuple[Any, ...]:  # pickle cannot find the new class by its name.
        return _build, (cls, _fields(model))

    # `apply` may be given any function. The others matter where the model is bound or a submodule.
    namespace = {"apply": nn.nowrap(_intercepting(cls.apply))}
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if name == "__call__" or not (name.startswith("_") or hasattr(nn.Module, name)):
            is_plain = inspect.isfunction(inspect.getattr_static(cls, name))
            namespace |= {name: _intercepting(method)} if is_plain else {}
    return type(cls.__name__, (cls,), namespace | {"__reduce__": reduce, "__module__": __name__})


def _intercepting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with nn.intercept_methods(_intercept):
            return method(*args, **kwargs)

    return wrapper


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, name = context.module, context.method_name
    if not isinstance(layer, KINDS) or not isinstance(
        kernel := stored_kernel(layer), Kernel | Adapted
    ):
        return method(*args, **kwargs)
    if name == "__call__":
        return call_layer(layer, kernel, *args, **kwargs)
    if isinstance(layer, nn.Embed) and name == "attend":
        return _attend(layer, kernel, *args, **kwargs)
    if isinstance(layer, nn.Embed) and name == "setup":  # Flax's own would refuse the leaves.
        layer.embedding = kernel
        return None
    return method(*args, **kwargs)


def _take_apart(stored: Kernel | Adapted) -> tuple[Kernel, Adapter | None]:
    return (stored.base, stored.adapter) if isinstance(stored, Adapted) else (stored, None)


def _attend(layer: nn.Embed, stored: Kernel | Adapted, query: jax.Array) -> jax.Array:
    table, adapter = _take_apart(stored)
    _check_kernel(layer, table, find_folding(layer))
    return apply.dense(apply.gather_operands(layer, _promote, query, table, None, adapter))


def _check_kernel(layer: nn.Module, kernel: Kernel, folding: Folding | None) -> None:
    if folding != kernel.folding or kernel.stack_shape:
        needed = "is not a matmul" if folding is None else f"needs {folding.shape}"
        over = "" if folding is None else f" with input axes {folding.inputs}"
        raise ValueError(
            f"layer {'/'.join(layer.path)!r} has a kernel of shape {kernel.shape} with input axes "
            f"{kernel.folding.inputs}, but this call {needed}{over}"
        )


def _promote(arrays: tuple[Any, ...], dtype: Any) -> list[Any]:
    return promote_dtype(*arrays, dtype=dtype)


def _equation(layer: nn.Einsum, einsum_str: str | None) -> str:
    equation: str = nn.merge_param("einsum_str", layer.einsum_str, einsum_str)
    return equation


def _input_axes(layer: Any) -> Axes:
    return _as_tuple(layer.axis) if isinstance(layer, nn.DenseGeneral) else (-1,)


def _as_tuple(value: Any) -> Axes:
    return tuple(value) if isinstance(value, Iterable) else (value,)
