"""The part of `save` and `load` that needs Flax."""

from typing import Any, Protocol

from flax import nnx

from jaxq._src.accelerate.adapters import Adapter
from jaxq._src.flax.nnx.adapters import attach_adapter
from jaxq._src.flax.nnx.install import install
from jaxq._src.flax.nnx.survey import Site, find_sites
from jaxq._src.flax.nnx.weights import in_place_of
from jaxq._src.io.own.nest import KeyPath, StoredKernel, join
from jaxq._src.io.own.walk import LORA_SCALE
from jaxq._src.ops.contraction import Folding


class Restorer(Protocol):
    """What a model needs of the walk that meets it in a tree."""

    def find(self, path: KeyPath) -> Any: ...
    def restore(self, like: Any, path: KeyPath) -> Any: ...
    def is_bare_qarray(self, path: KeyPath) -> bool: ...
    def as_kernel(self, path: KeyPath, folding: Folding, dtype: Any) -> None: ...
    def mismatch(self, cause: str) -> ValueError: ...


def model_variables(model: Any) -> dict[Any, Any]:
    """The model's state as nested dicts. A tied Variable is under each module that holds it."""
    flat: dict[Any, Any] = dict(nnx.to_flat_state(nnx.state(model, graph=True)))
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Module):
            for name in ("kernel", "embedding"):
                if isinstance(variable := vars(node).get(name), nnx.Variable):
                    flat.setdefault((*path, name), variable)
    nested: dict[Any, Any] = nnx.traversals.unflatten_mapping(flat)
    return nested


def restore_model(restorer: Restorer, like: Any, root: KeyPath) -> Any:
    model = nnx.clone(like, graph=True)
    # Quantizing can untie layers: an embedding and a head pack one table in different ways.
    sharers: dict[int, list[Site]] = {}
    for site in find_sites(model):
        sharers.setdefault(id(site.weights), []).append(site)
    packed = [variable for tied in sharers.values() for variable in _pack(restorer, tied, root)]
    for site in find_sites(model):
        _add_adapter(restorer, site, root)
    done = set(map(id, packed))
    state = nnx.state(model, lambda _, variable: id(variable) not in done, graph=True)
    nnx.update(model, restorer.restore(state, root))
    return model


def _pack(restorer: Restorer, tied: list[Site], root: KeyPath) -> list[Any]:
    """Quantizes those of the layers whose weights are packed in the file. They share a Variable."""
    paths = [_find_weights(restorer, site, root) for site in tied]
    fallback = next(filter(None, paths), None)  # An nnx.State names a tied Variable once.
    variables: dict[StoredKernel, Any] = {}
    for site, own_path in zip(tied, paths, strict=True):
        path = own_path or fallback
        if path is not None and restorer.is_bare_qarray(path):  # As `jaxq quantize` leaves one.
            restorer.as_kernel(path, _plain_folding(restorer, site, path), site.kernel.dtype)
        if path is None or not isinstance(leaf := restorer.find(path), StoredKernel):
            continue
        if not site.is_packed and (obstacle := site.obstacle()) is not None:
            raise restorer.mismatch(f"{join(path)!r} cannot be quantized: {obstacle}")
        if leaf not in variables:
            variables[leaf] = in_place_of(site.weights, restorer.restore(site.kernel, path))
        if leaf.folding != (site.kernel.folding if site.is_packed else site.folding()):
            raise restorer.mismatch(f"{join(path)!r} was packed along other axes")
        install(site, variables[leaf])
    return list(variables.values())


def _plain_folding(restorer: Restorer, site: Site, path: KeyPath) -> Folding:
    """The layer's, if its kernel is [..., K, N] as a QArray is."""
    folding: Folding | None = site.kernel.folding if site.is_packed else site.folding()
    if folding is not None and len(folding.shape) > 1:
        *batch, inputs, _ = range(len(folding.shape))
        if folding == Folding(folding.shape, (inputs,), tuple(batch)):
            return folding
    raise restorer.mismatch(
        f"{join(path)!r} was packed as a matrix [K, N], but its {site.kind.__name__} contracts "
        "other axes; leave it in float, or quantize the model with jaxq.nnx.quantize_model"
    )


def _add_adapter(restorer: Restorer, site: Site, root: KeyPath) -> None:
    """Gives a layer the file's adapter, if it has none to fill."""
    if not site.is_packed or "lora_b" in vars(site.layer):
        return
    for path in site.paths:
        layer = (*root, *filter(None, path.split("/")))
        if (scale := restorer.find((*layer, LORA_SCALE))) is not None:
            paths = (*layer, "lora_a"), (*layer, "lora_b")
            a, b = (restorer.restore(restorer.find(factor), factor) for factor in paths)
            attach_adapter(site.layer, Adapter(a, b, scale))


def _find_weights(restorer: Restorer, site: Site, root: KeyPath) -> KeyPath | None:
    paths = ((*root, *filter(None, path.split("/")), site.attribute) for path in site.paths)
    return next((path for path in paths if restorer.find(path) is not None), None)
