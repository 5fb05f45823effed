"""`calibrate_model`: presents an NNX model to calibration as a function of its arrays."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxq._src.accelerate.plan import Pack
from jaxq._src.array.qarray import QArray
from jaxq._src.calibrate.leaves import Target, calibrate_leaves
from jaxq._src.calibrate.tracing import read_batches
from jaxq._src.flax.nnx.survey import Site, find_sites


def calibrate_model(
    model: Any, steps: Mapping[Site, Pack], batches: Iterable[Any]
) -> dict[Hashable, QArray]:
    """The weights of the layers, by `(site.tie, step)`, except for those left to rounding."""
    inputs = read_batches(batches)
    if not callable(model):
        raise TypeError(
            f"calibration calls the model, but {type(model).__name__} has no __call__; wrap it in "
            "a module whose __call__ runs it"
        )
    model = nnx.clone(model, graph=True)
    layers = {site.paths[0]: site.layer for site in find_sites(model)}
    # Layers that share a kernel but not a plan get a Variable each, whose value says which it is.
    variables: dict[Hashable, nnx.Variable[Any]] = {}
    first_sites: dict[Hashable, Site] = {}
    for site, step in steps.items():
        key, layer = (site.tie, step), layers[site.paths[0]]
        if key not in variables:
            first_sites[key], variables[key] = site, nnx.clone(site.weights, graph=True)
            variables[key].set_raw_value(_Place(key))
        setattr(layer, site.attribute, variables[key])
        object.__setattr__(layer, "__class__", _float_class(layer.__class__, site.kind))

    graph, state = nnx.split(model, graph=True)
    leaves, structure = jax.tree.flatten(state)
    targets = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, _Place):
            site = first_sites[leaf.key]
            leaves[index], step = site.kernel, steps[site]
            targets[leaf.key] = Target(
                site.name, site.description, step, site.is_embedding, [index]
            )

    def call(leaves: list[Any], *batch: Any) -> Any:
        return nnx.merge(graph, jax.tree.unflatten(structure, leaves))(*batch)

    return calibrate_leaves(call, leaves, targets, inputs)


class _Place:
    def __init__(self, key: Hashable) -> None:
        self.key = key


@functools.cache
def _float_class(cls: type, kind: type) -> type:
    """With Flax's own methods, since those of a trainable layer would round its kernel."""
    names = [name for name in ("__call__", "attend") if hasattr(kind, name)]
    if all(getattr(cls, name) is getattr(kind, name) for name in names):
        return cls
    metaclass: Any = type(cls)
    plain: type = metaclass(cls.__name__, (cls,), {name: getattr(kind, name) for name in names})
    return plain
