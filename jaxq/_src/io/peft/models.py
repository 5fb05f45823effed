"""The part of `load_lora` and `save_lora` that needs Flax."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxq._src.flax.nnx.adapters import Adaptable, attach_adapter, find_adapter
from jaxq._src.flax.nnx.survey import Site, clone_with_sites
from jaxq._src.io.peft.holders import Holder


def open_model(model: Any) -> tuple[list[Holder], Callable[[], Any]]:
    """As `open_tree`. Variables that `pack` has filled are leaves, as they are to `accelerate`."""
    model, sites = clone_with_sites(model)
    sites = [site for site in sites if _is_known(site)]
    holders: list[Holder | None] = [
        Holder(
            site.paths,
            site.kernel,
            site.kernel.folding if site.is_packed else site.folding(),
            find_adapter(site.layer),
            site.is_embedding,
            functools.partial(_store, site),
        )
        for site in sites
    ]
    in_layers = {site.tie for site in sites}
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Variable) and id(node) not in in_layers:
            name = "/".join(map(str, path))
            holders.append(Holder.of_leaf(name, node.get_raw_value(), node.set_raw_value))
    return list(filter(None, holders)), lambda: model


def _is_known(site: Site) -> bool:
    return isinstance(site.layer, Adaptable) if site.is_packed else site.obstacle() is None


def _store(site: Site, holder: Holder) -> None:
    if holder.weights is not site.kernel:
        variable = nnx.clone(site.weights, graph=True)  # A tied layer keeps its own weights.
        variable.set_raw_value(holder.weights)
        setattr(site.layer, site.attribute, variable)
    if holder.adapter is not None:
        attach_adapter(site.layer, holder.adapter)
