"""Finds a model's layers, and works out whether and how each one's kernel can be packed."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxq._src.accelerate.plan import Layer
from jaxq._src.flax.nnx.experts import Experts
from jaxq._src.flax.nnx.layers import QUANTIZED
from jaxq._src.ops.contraction import Folding, einsum_folding
from jaxq._src.quantize.patterns import path_of

Model = TypeVar("Model")

KINDS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed)
_ALL_KINDS = (*KINDS, Experts)
# Attributes through which a layer can be made to compute something else, and their defaults.
_HOOKS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "einsum_op": jnp.einsum,
    "promote_dtype": promote_dtype,
}


@dataclasses.dataclass(eq=False)
class Site(Layer):
    """A layer of an NNX model."""

    layer: Any
    paths: list[str] = dataclasses.field(default_factory=list)
    renormalized: bool = False

    @property
    def kind(self) -> type:
        return next(kind for kind in _ALL_KINDS if isinstance(self.layer, kind))

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.layer, nnx.Embed)

    @property
    def weights(self) -> Any:
        """The kernel's Variable."""
        return vars(self.layer).get(self.attribute)

    @property
    def kernel(self) -> Any:
        weights = self.weights
        return weights.get_value() if isinstance(weights, nnx.Variable) else weights

    @property
    def tie(self) -> Hashable:
        return id(self.weights)

    def obstacle(self) -> str | None:
        layer, known = self.layer, (self.kind, QUANTIZED.get(self.kind, Experts))
        for method in ("__call__", "attend") if self.is_embedding else ("__call__",):
            if getattr(type(layer), method) not in [getattr(cls, method) for cls in known]:
                return f"{type(layer).__name__} overrides {method}"
        for hook, default in _HOOKS.items():
            if getattr(layer, hook, None) not in (None, default):
                return f"custom {hook}"
        if self.renormalized:
            return "a norm rewrites its kernel"
        if not isinstance(self.weights, nnx.Variable) or not hasattr(self.kernel, "dtype"):
            return f"its {self.attribute} is not a Variable that holds an array"
        return self._check_kernel(_declared_shape(layer))

    def folding(self) -> Folding | None:
        layer = self.layer
        shape = self.kernel.shape[-len(_declared_shape(layer)) :]
        if isinstance(layer, nnx.Einsum):
            return einsum_folding(layer.einsum_str, shape)
        if isinstance(layer, nnx.LinearGeneral):
            batch, inputs = len(layer.batch_axis), len(layer.in_features)
            return Folding(shape, tuple(range(batch, batch + inputs)), tuple(range(batch)))
        if isinstance(layer, Experts):
            return Folding(shape, inputs=(1,), batch=(0,))
        return Folding(shape, inputs=(1,) if self.is_embedding else (0,))


def find_sites(model: Any, kinds: tuple[type, ...] = _ALL_KINDS) -> list[Site]:
    sites: dict[int, Site] = {}
    for path, layer, parents in _walk(model, (), ()):
        if isinstance(layer, kinds):
            site = sites.setdefault(id(layer), Site(layer))
            site.paths.append("/".join(path))
            site.renormalized |= any(
                isinstance(parent, nnx.WeightNorm | nnx.SpectralNorm) for parent in parents
            )
    return list(sites.values())


def find_bare_parameters(model: Any) -> dict[str, Any]:
    """The Params, by path, that are no known layer's, convolution's or adapter's."""
    found: dict[int, tuple[str, Any]] = {}
    known: set[int] = set()
    for path, module, _ in _walk(model, (), ()):
        is_known = isinstance(module, (*_ALL_KINDS, nnx.Conv, nnx.ConvTranspose))
        for keys, node in jax.tree.leaves_with_path(vars(module), _is_flax_node):
            if isinstance(node, nnx.Param) and not isinstance(node, nnx.LoRAParam):
                found.setdefault(id(node), ("/".join((*path, path_of(keys))), node.get_raw_value()))
                known |= {id(node)} if is_known else set()
    return dict(pair for key, pair in found.items() if key not in known)


def clone_with_sites(
    model: Model, kinds: tuple[type, ...] = _ALL_KINDS
) -> tuple[Model, list[Site]]:
    """New modules and Variables around the same arrays, and the layers among them."""
    originals = {id(site.layer) for site in find_sites(model, kinds)}
    if not originals and not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {type(model).__name__}; for arrays use "
            "jaxq.quantize or jaxq.quantize_tree, and for Linen jaxq.linen.quantize_model"
        )
    model = nnx.clone(model, graph=True)
    sites = find_sites(model, kinds)
    for site in sites:
        if id(site.layer) in originals:
            raise ValueError(
                f"layer {site.name!r} is in a static attribute, which Flax does not copy; "
                "hold it in an nnx.List or nnx.Dict, or wrap the attribute in nnx.data"
            )
    return model, sites


def _declared_shape(layer: Any) -> tuple[int, ...]:
    """The kernel's shape without the leading axes that `nnx.vmap` adds."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        return (*dict(layer.batch_axis).values(), *layer.in_features, *layer.out_features)
    if isinstance(layer, nnx.Embed):
        return layer.num_embeddings, layer.features
    if isinstance(layer, Experts):
        return layer.num_experts, layer.in_features, layer.out_features
    return layer.in_features, layer.out_features


def _is_flax_node(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _walk(
    tree: Any, path: tuple[str, ...], parents: tuple[Any, ...]
) -> Iterator[tuple[tuple[str, ...], Any, tuple[Any, ...]]]:
    """Unlike `nnx.iter_graph`, visits a shared module once for each of its paths."""
    nodes = jax.tree.leaves_with_path(tree, _is_flax_node)
    for keys, node in nodes:
        if isinstance(node, nnx.Pytree) and not any(node is parent for parent in parents):
            here = (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
            yield here, node, parents
            for name, child in vars(node).items():
                yield from _walk(child, (*here, name), (*parents, node))
