"""Finds a Linen model's layers by tracing it: params alone do not say which axes are which."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax.core import DenyList

from jaxq._src.accelerate.plan import Layer
from jaxq._src.array.qarray import QArray
from jaxq._src.flax.linen import layers
from jaxq._src.flax.linen.boxes import float_weights, is_parameter, unbox
from jaxq._src.flax.linen.calls import KINDS, find_folding, stored_kernel
from jaxq._src.ops.contraction import Folding
from jaxq._src.quantize.patterns import path_of


@dataclasses.dataclass(eq=False)
class Site(Layer):
    """A layer of a Linen model."""

    keys: tuple[str, ...]  # Of its kernel, in the params.
    parameter: Any  # As it is stored there: boxed or not, and stacked under nn.scan or nn.vmap.
    foldings: set[Folding | None] = dataclasses.field(default_factory=set)  # One for each call.
    problem: str | None = None

    def __post_init__(self) -> None:
        self.paths = ["/".join(self.keys[:-1])]

    @property
    def is_embedding(self) -> bool:
        return self.keys[-1] == "embedding"

    @property
    def kernel(self) -> Any:
        return float_weights(self.parameter)

    @property
    def tie(self) -> Hashable:
        return self.keys

    def obstacle(self) -> str | None:
        if self.problem is not None:
            return self.problem
        if isinstance(self.kernel, QArray):
            return f"its kernel is already {self.kernel!r}"
        if len(self.foldings) > 1:
            return "its calls contract different axes"
        if (folding := self.folding()) is None:
            return None
        if self.kernel.shape[-len(folding.shape) :] != folding.shape:
            return (
                f"its {self.attribute} has shape {self.kernel.shape}, not [..., *{folding.shape}]"
            )
        return self._check_kernel(folding.shape)

    def folding(self) -> Folding | None:
        return next(iter(self.foldings), None)


def find_sites(
    model: nn.Module, variables: Mapping[str, Any], inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Site], dict[str, Any]]:
    """The layers that `model.apply(variables, *inputs, **kwargs)` reaches. Nothing is computed.

    Also gives the params, by path, that neither they nor a convolution holds.
    """
    known: set[str] = set()
    sites: dict[tuple[str, ...], Site] = {}
    callers: list[nn.Module] = []

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, is_embedding = context.module, isinstance(context.module, nn.Embed)
        is_use = is_embedding or context.method_name == "__call__"
        if isinstance(layer, KINDS) and is_use and stored_kernel(layer) is not None:
            keys = (*layer.path, "embedding" if is_embedding else "kernel")
            if (parameter := _look_up(variables["params"], keys)) is not None:
                site = sites.setdefault(keys, Site(keys, parameter))
                site.problem = site.problem or _find_problem(layer, callers)
                if site.problem is None:
                    call = ((), {}) if is_embedding else (args, kwargs)
                    site.foldings.add(find_folding(layer, *call[0], **call[1]))
        if isinstance(layer, (*KINDS, nn.Conv, nn.ConvLocal, nn.ConvTranspose)):
            known.add("/".join(layer.path))
        callers.append(layer)
        try:
            return method(*args, **kwargs)
        finally:
            callers.pop()

    # Anything but an array stays as it is, such as a flag that the model branches on.
    leaves, structure = jax.tree.flatten((tuple(inputs), dict(kwargs)))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}

    def run(variables: Any, arrays: dict[int, Any]) -> None:
        traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        inputs, kwargs = jax.tree.unflatten(structure, traced)
        key = jax.random.key(0)
        defaults = {"rngs": {"params": key, "dropout": key}, "mutable": DenyList("params")}
        # nn.jit would skip a module that it has traced before.
        with jax.disable_jit(), nn.intercept_methods(record):
            model.apply(variables, *inputs, **defaults | kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", layers.FLOAT_KERNEL_WARNING)
        jax.eval_shape(run, variables, arrays)
    flat = jax.tree.leaves_with_path(variables["params"], is_parameter)
    others = {path_of(keys): unbox(leaf) for keys, leaf in flat if path_of(keys[:-1]) not in known}
    return list(sites.values()), others


def _find_problem(layer: nn.Module, callers: list[nn.Module]) -> str | None:
    known = (*KINDS, layers.Dense, layers.DenseGeneral)
    for name in ("__call__", "attend", "setup") if isinstance(layer, nn.Embed) else ("__call__",):
        originals = [inspect.unwrap(getattr(cls, name)) for cls in known if isinstance(layer, cls)]
        if inspect.unwrap(getattr(type(layer), name)) not in originals:
            return f"{type(layer).__name__} overrides {name}"
    if (hook := layers.find_custom_hook(layer)) is not None:
        return f"custom {hook}"
    if any(isinstance(caller, nn.WeightNorm | nn.SpectralNorm) for caller in callers):
        return "a norm rewrites its kernel"
    # Its function would be given the packed leaves. Flax names each transformation in this path.
    if layer.scope is not None and "map_variables(" in layer.scope.path_text:
        return "nn.map_variables may rewrite its kernel"
    return None


def _look_up(tree: Any, keys: tuple[str, ...]) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree
