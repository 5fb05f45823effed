"""Finds a model's layers, and works out whether and how each one's kernel can be packed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxq.contraction import Folding, einsum_folding
from jaxq.nnx.weights import Packed

KINDS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Embed)
# Attributes through which a layer can be made to compute something else, and their defaults.
_HOOKS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "einsum_op": jnp.einsum,
    "promote_dtype": promote_dtype,
}


@dataclasses.dataclass(eq=False)
class Site:
    """A layer of a model, with every path that leads to it."""

    layer: Any
    paths: list[str] = dataclasses.field(default_factory=list)
    renormalized: bool = False

    @property
    def name(self) -> str:
        return self.paths[0] or "(model)"

    @property
    def kind(self) -> type:
        return next(kind for kind in KINDS if isinstance(self.layer, kind))

    @property
    def attribute(self) -> str:
        return "embedding" if self.kind is nnx.Embed else "kernel"

    @property
    def weights(self) -> Any:
        return vars(self.layer).get(self.attribute)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.weights, Packed)


def find_sites(model: Any) -> list[Site]:
    sites: dict[int, Site] = {}
    for path, layer, parents in _walk(model, (), ()):
        if isinstance(layer, KINDS):
            site = sites.setdefault(id(layer), Site(layer))
            site.paths.append("/".join(path))
            site.renormalized |= any(
                isinstance(parent, nnx.WeightNorm | nnx.SpectralNorm) for parent in parents
            )
    return list(sites.values())


def find_obstacle(site: Site) -> str | None:
    """Why a packed kernel could change what this float layer computes, if it could."""
    layer, weights = site.layer, site.weights
    for method in ("__call__", "attend"):
        if hasattr(site.kind, method) and getattr(type(layer), method) != getattr(
            site.kind, method
        ):
            return f"{type(layer).__name__} overrides {method}"
    for hook, default in _HOOKS.items():
        if getattr(layer, hook, None) not in (None, default):
            return f"custom {hook}"
    if site.renormalized:
        return "a norm rewrites its kernel"
    if not isinstance(weights, nnx.Variable) or not hasattr(weights.get_value(), "dtype"):
        return f"its {site.attribute} is not a Variable that holds an array"
    if not jnp.issubdtype(weights.dtype, jnp.floating):
        return f"its {site.attribute} is {weights.dtype}"
    if 0 in weights.shape:
        return f"its {site.attribute} is empty"
    declared = _declared_shape(layer)
    if len(weights.shape) != len(declared) and weights.shape[-len(declared) :] != declared:
        return f"its {site.attribute} has shape {weights.shape}, which does not end in {declared}"
    return None


def find_folding(site: Site) -> Folding | None:
    """For a float layer without an obstacle. None if it is not a matmul."""
    layer = site.layer
    shape = site.weights.shape[-len(_declared_shape(layer)) :]
    if isinstance(layer, nnx.Einsum):
        return einsum_folding(layer.einsum_str, shape)
    if isinstance(layer, nnx.LinearGeneral):
        batch, inputs = len(layer.batch_axis), len(layer.in_features)
        return Folding(shape, tuple(range(batch, batch + inputs)), tuple(range(batch)))
    return Folding(shape, inputs=(1,) if isinstance(layer, nnx.Embed) else (0,))


def _declared_shape(layer: Any) -> tuple[int, ...]:
    """The kernel's shape without the leading axes that `nnx.vmap` adds."""
    if isinstance(layer, nnx.Einsum):
        return tuple(layer.kernel_shape)
    if isinstance(layer, nnx.LinearGeneral):
        return (*dict(layer.batch_axis).values(), *layer.in_features, *layer.out_features)
    if isinstance(layer, nnx.Embed):
        return layer.num_embeddings, layer.features
    return layer.in_features, layer.out_features


def _walk(
    tree: Any, path: tuple[str, ...], parents: tuple[Any, ...]
) -> Iterator[tuple[tuple[str, ...], Any, tuple[Any, ...]]]:
    """Unlike `nnx.iter_graph`, visits a shared module once for each of its paths."""
    nodes = jax.tree.leaves_with_path(tree, lambda n: isinstance(n, nnx.Pytree | nnx.Variable))
    for keys, node in nodes:
        if isinstance(node, nnx.Pytree) and not any(node is parent for parent in parents):
            here = (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys))
            yield here, node, parents
            for name, child in vars(node).items():
                yield from _walk(child, (*here, name), (*parents, node))
