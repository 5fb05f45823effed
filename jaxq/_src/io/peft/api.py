"""`load_lora` and `save_lora`."""

import collections
import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxq._src.accelerate.summary import list_some
from jaxq._src.io.errors import PathLike, printable
from jaxq._src.io.own.walk import is_nnx
from jaxq._src.io.peft.folder import Update, find_weights, read_updates, write_updates
from jaxq._src.io.peft.holders import Holder, Index, open_tree
from jaxq._src.io.peft.names import Namer, name_matrix, pair_up, usual_name
from jaxq._src.quantize.rules import Rule

Model = TypeVar("Model")

_Matrix = tuple[Holder, Index]
_CURE = "give names= a function from a layer's path and its index in a stack to the module's name"


def load_lora(
    path_or_name: PathLike,
    model: Model,
    *,
    merge: bool = False,
    format: Rule = None,
    names: Namer | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
) -> Model:
    """A copy of `model` with the LoRA adapter that PEFT saved in a folder.

    Args:
        path_or_name: the folder, or a name on the Hugging Face Hub, with `revision` and `token` as
            in `download`.
        model: an NNX model, whose packed layers get adapters as from `jaxq.nnx.add_lora`, or a tree
            with packed leaves, for `jaxq.accelerate`. Float weights get their update added.
        merge: round the updates into the packed weights, as `jaxq.nnx.merge_lora` does.
        format: that of the merged weights. By default each keeps its own.
        names: gives PEFT's name, or None, for a layer's path and a matrix's index in its stack:
            perhaps "model.layers.3.mlp.up_proj" for "blocks/up" and (3,). It is needed where the
            names differ by more than a prefix.

    Raises:
        BadFileError: the folder is damaged, or holds more than plain LoRA or rsLoRA.
    """
    if format is not None and not merge:
        raise ValueError("format is that of the merged weights, so it needs merge=True")
    holders, finish = _open(model)
    updates, settings = read_updates(find_weights(path_or_name, revision, token))
    repeats = _find_repeats(updates)
    assigned: dict[Holder, dict[Index, tuple[str, Update]]] = collections.defaultdict(dict)
    for module, (holder, index) in _match(updates, holders, names or usual_name, repeats).items():
        assigned[holder][index] = module, updates[module]
    adapted = [holder for holder in holders if holder in assigned]
    for number, holder in enumerate(adapted):
        holder.take(assigned[holder])
        if merge or not holder.is_packed:
            holder.merge(format, jax.random.key(number))
        holder.store(holder)
    if not merge:
        _warn_of_floats([holder.paths[0] for holder in adapted if not holder.is_packed])
    if not merge and not settings.ensure_weight_tying and (table := _lone_table(adapted, holders)):
        warnings.warn(
            f"if the embedding {table.paths[0]!r} is also the model's head, its adapter changes "
            "the head too, which in PEFT it does only once it is merged",
            stacklevel=2,
        )
    result: Model = finish()
    return result


def save_lora(
    folder: PathLike,
    model: Any,
    *,
    rslora: bool = False,
    names: Namer | None = None,
    base_model: str | None = None,
    task_type: str | None = None,
) -> None:
    """Writes a model's adapters as adapter_config.json and adapter_model.safetensors, for PEFT.

    Args:
        folder: it is made if need be. Other files in it stay.
        model: what `jaxq.nnx.add_lora` or `load_lora` gave, perhaps after training.
        rslora: state alpha as rsLoRA counts it. The adapter computes the same either way.
        names: as in `load_lora`. PEFT needs each module's whole name in its own model, where the
            default is the layer's path with dots.
        base_model: that model's name on the Hub, which PEFT's Auto classes need.
        task_type: likewise, such as "CAUSAL_LM".
    """
    holders, _ = _open(model)
    if not (adapted := [holder for holder in holders if holder.adapter is not None]):
        raise ValueError("the model has no adapter to save; add_lora and load_lora make them")
    updates: dict[str, Update] = {}
    for holder in adapted:
        for index, update in holder.updates():
            layer = _describe((holder, index))
            if not (name := name_matrix(names or usual_name, holder.paths[0], index)):
                raise ValueError(f"{layer} has no name for PEFT; {_CURE}")
            if name in updates:
                raise ValueError(f"{layer} is the second matrix to be named {name!r}; {_CURE}")
            if not (np.isfinite(update.a).all() and np.isfinite(update.b).all()):
                raise ValueError(f"the adapter of {layer} holds NaN or Inf")
            updates[name] = update
    write_updates(
        Path(folder),
        updates,
        bool(rslora),
        base_model_name_or_path=base_model,
        task_type=task_type,
        ensure_weight_tying=_lone_table(adapted, holders) is not None,
    )


def _open(model: Any) -> tuple[list[Holder], Callable[[], Any]]:
    abstract = jax.ShapeDtypeStruct, jax.core.Tracer
    if is_nnx(model, "Module"):
        from jaxq._src.io.peft.models import open_model

        holders, finish = open_model(model)
    else:
        holders, finish = open_tree(model)
    if not holders:
        raise TypeError(
            f"model must be an NNX model or a tree with matrices, got {type(model).__name__}"
        )
    if any(isinstance(leaf, abstract) for h in holders for leaf in jax.tree.leaves(h.weights)):
        raise TypeError("adapters need a concrete model, and not an abstract or traced one")
    return holders, finish


def _find_repeats(updates: Mapping[str, Update]) -> set[str]:
    """The heads with an embedding's own adapter, as PEFT's ensure_weight_tying makes them."""
    tables = [update for update in updates.values() if update.is_embedding]
    return {
        name
        for name, update in updates.items()
        for table in tables
        if not update.is_embedding and update.scale == table.scale
        if np.array_equal(update.a, table.a) and np.array_equal(update.b, table.b)
    }


def _match(
    modules: Iterable[str], holders: list[Holder], namer: Namer, optional: set[str]
) -> dict[str, _Matrix]:
    own: dict[str, set[_Matrix]] = {}
    for holder in holders:
        for path in holder.paths:
            for index in np.ndindex(holder.shape[:-2]):
                if name := name_matrix(namer, path, index):
                    own.setdefault(name, set()).add((holder, index))
    owners: dict[_Matrix, str] = {}
    for module, found in pair_up(modules, own).items():
        subject = f"the adapter's '{printable(module)}'"
        if not found and module not in optional:
            nearest = difflib.get_close_matches(module, own, n=3, cutoff=0)
            raise ValueError(
                f"{subject} is none of the model's matrices, such as {nearest}; {_CURE}"
            )
        if len(found) > 1:
            listed = " and ".join(sorted(map(_describe, found))[:3])
            raise ValueError(f"{subject} fits {listed}; {_CURE}")
        for matrix in found:
            if (other := owners.setdefault(matrix, module)) != module:
                both = f"{subject} and '{printable(other)}' both"
                raise ValueError(f"{both} fit {_describe(matrix)}; {_CURE}")
    return {module: matrix for matrix, module in owners.items()}


def _describe(matrix: _Matrix) -> str:
    holder, index = matrix
    return f"{holder.paths[0]!r}{list(index) or ''}"


def _warn_of_floats(paths: list[str]) -> None:
    if paths:
        warnings.warn(
            "only packed weights hold an adapter, so these float ones got their update added, and "
            f"save_lora will not write it: {list_some(paths)}",
            stacklevel=3,
        )


def _lone_table(adapted: list[Holder], holders: list[Holder]) -> Holder | None:
    """An embedding that may be the head too, since no other matrix has its size."""
    sizes = collections.Counter(tuple(sorted(holder.shape)) for holder in holders)
    tables = (holder for holder in adapted if holder.is_embedding)
    return next((table for table in tables if sizes[tuple(sorted(table.shape))] == 1), None)
